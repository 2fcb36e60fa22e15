"""What the tests of PPO share."""

import torch
from transformers import AutoModelForCausalLM, AutoProcessor

from filterloop.engines.models import language_model_class
from filterloop.engines.score_models import with_new_head
from filterloop.records.checkpoints import Checkpoint, Critic
from support import USER_CODE

PPO = ("train={algorithm: ppo, group_size: 1}", f"reward={USER_CODE}/rewards.py:varied")


def with_critic(model, critic=None, **fields):
    """Without `critic`, it gets a new head on the model."""
    start = Critic(model=critic) if critic else Critic(model=model, is_language_model=True)
    return Checkpoint(model=model, critic=start, **fields)


def save_score_model(model, folder):
    """Its values are about as large as rewards."""
    scorer = with_new_head(language_model_class(model).from_pretrained(model), seed=1)
    scorer.score.weight.data *= 5
    return _saved(scorer, model, folder)


def save_shaken_model(model, folder):
    shaken, generator = AutoModelForCausalLM.from_pretrained(model), torch.Generator().manual_seed(0)
    for weight in shaken.parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    return _saved(shaken, model, folder)


def _saved(model, tokenizer, folder):
    model.save_pretrained(folder)
    AutoProcessor.from_pretrained(tokenizer).save_pretrained(folder)
    return folder
