"""Our gradients against those of TRL's stock trainers, on the same rollouts."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.rewards import get_soft_overlong_punishment

from common import train_job
from filterloop.errors import BadInput
from filterloop.records.rollouts import Rollout
from filterloop.rollouts.groups import Group, Trajectory
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.learner import GrpoLearner
from filterloop.training.policy import Policy
from trl_gradients import LEARNING_RATE, Recorder, assert_equal_gradients, gradients_of, trl_arguments

pytestmark = pytest.mark.lengthy

END = 0
PROMPTS = {"a": [40, 300, 301, 42, 43], "b": [44, 310], "c": [45, 46, 320]}
COMPLETIONS = [[330, 331, END], [END], [332, 333, 334, 335, 336, 337], [338, 339, 340, END]]
REWARDS = {"a": [0.0, 1.0, 0.25, 0.5], "b": [0.5] * 4, "c": [1.0, 0.0, 0.0, 0.0]}
# False marks what a tool has said.
MASKS = [[True, False, True], [True], [True, False, False, True, True, True], [True] * 4]


def engine_logprobs(model_folder):
    """The model's own, moved so that some tokens and some rollouts pass a cap of 2 and others do not."""
    model, found = AutoModelForCausalLM.from_pretrained(model_folder), {}
    for name, prompt in PROMPTS.items():
        found[name] = []
        for tokens, shift in zip(COMPLETIONS, (0.3, 0.9, 0.05, -0.1), strict=True):
            logp = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            found[name].append((logp[range(len(tokens)), tokens] - shift).tolist())
    return found


def our_gradients(job, logprobs=None, masks=(None,) * 4):
    policy = Policy(job, torch.device("cpu"))
    start = {name: weight.detach().clone() for name, weight in policy.trained.items()}
    learner = GrpoLearner(job, policy, Ranks(job.runtime, job.output))
    learner._require_agreement = lambda *gaps: None  # The given log-probabilities are off on purpose.
    step, found = learner.optimizer.step, []
    learner.optimizer.step = lambda rate: (found.append(gradients_of(policy.model)), step(rate))[1]

    def group(name):
        rollouts = [
            Rollout(
                name,
                "train",
                "train",
                None,
                0,
                "",
                0,
                "",
                "stop" if tokens[-1] == END else "length",
                0,
                len(tokens),
                {},
                reward,
                reward,
                None,
            )
            for tokens, reward in zip(COMPLETIONS, REWARDS[name], strict=True)
        ]
        trajectories = map(Trajectory, COMPLETIONS, logprobs[name] if logprobs else [None] * 4, masks)
        return Group(PROMPTS[name], list(trajectories), rollouts)

    return start, found, learner.learn([group(name) for name in PROMPTS], LEARNING_RATE)


class WithAnEngine(GRPOTrainer):
    """Its loss takes the given rollouts for vLLM's."""

    def _compute_loss(self, model, inputs):
        with patch.object(self, "use_vllm", True):
            return super()._compute_loss(model, inputs)


def given_reward(prompts, **others):
    return [REWARDS[name][index % 4] for index, name in enumerate(prompts)]


def trl_gradients(model_folder, folder, start, settings, lora=None, logprobs=None, masks=None, penalties=()):
    def rollouts(prompts, trainer):
        return {
            "prompt_ids": [PROMPTS[name] for name in prompts],
            "completion_ids": COMPLETIONS * 3,
            "logprobs": logprobs and [logprobs[name][index % 4] for index, name in enumerate(prompts)],
        } | ({"env_mask": [list(map(int, mask)) for mask in masks * 3]} if masks else {})

    trainer = (WithAnEngine if logprobs else GRPOTrainer)(
        AutoModelForCausalLM.from_pretrained(model_folder),
        [given_reward, *penalties],
        GRPOConfig(use_bias_correction_kl=False, **trl_arguments(folder, 2), **settings),
        Dataset.from_dict({"prompt": list(PROMPTS)}),
        processing_class=AutoTokenizer.from_pretrained(model_folder),
        callbacks=[recorder := Recorder()],
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if lora else None,
        rollout_func=rollouts,
    )
    assert not trainer.model.load_state_dict(start, strict=False).unexpected_keys
    trainer.train()
    return recorder.found


@pytest.fixture
def job_with(tiny_model, tmp_path, monkeypatch):
    """Two passes, so that the second has a ratio to clip and a KL to pay."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    return partial(train_job, tmp_path, tiny_model, "train.passes=2", "train.max_grad_norm=null")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["train.loss.clip_high=0.28"], {"loss_type": "dapo", "epsilon_high": 0.28}),
        (
            ["train.loss.mask_truncated=true", "train.temperature=0.7"],
            {"loss_type": "dapo", "mask_truncated_completions": True, "temperature": 0.7},
        ),
        (
            ["train.loss={average: seq-mean-token-mean, kl_weight: 0.5, kl: k3-unclamped}"],
            {"loss_type": "grpo", "beta": 0.5},
        ),
        (
            ["train.loss={average: dr-grpo, scale_advantages: false}", "train.micro_batch_tokens=9"],
            {"loss_type": "dr_grpo", "scale_rewards": "none"},
        ),
        (["train.lora={}", "train.loss={kl_weight: 0.5, kl: k3-unclamped}"], {"loss_type": "dapo", "beta": 0.5}),
        (
            ["train.loss={kind: gspo, average: seq-mean-token-mean}", "train.micro_batch_tokens=9"],
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        ),
        (["train.loss={kind: cispo, clip_high: 0.25}"], {"loss_type": "cispo", "epsilon_high": 1.25}),
        (
            ["train.loss={entropy_weight: 0.5, average: seq-mean-token-mean}", "train.micro_batch_tokens=9"],
            {"loss_type": "grpo", "entropy_coef": 0.5},
        ),
    ],
    ids=[
        "dapo",
        "masked-and-cooled",
        "grpo-with-kl",
        "dr-grpo-in-micro-batches",
        "lora-with-kl",
        "gspo",
        "cispo",
        "entropy",
    ],
)
def test_gradients_equal_those_of_grpo_trainer(tiny_model, tmp_path, job_with, ours, theirs):
    start, found, metrics = our_gradients(job := job_with(*ours))
    assert metrics["clipped"] > 0
    assert metrics["skipped_groups"] == (0 if theirs.keys() & {"beta", "entropy_coef"} else 1)
    assert len(found) == 2
    assert_equal_gradients(found, trl_gradients(tiny_model, tmp_path, start, theirs, job.config.train.lora))


@pytest.mark.parametrize("mode", ["token-cap", "token-mask", "sequence-cap", "sequence-mask"])
def test_the_correction_for_an_engine_equals_trls(tiny_model, tmp_path, job_with, mode):
    logprobs = engine_logprobs(tiny_model)
    start, found, _ = our_gradients(job_with(f"train.loss.importance={mode}"), logprobs)
    theirs = {
        "vllm_importance_sampling_mode": mode.replace("-", "_").replace("cap", "truncate"),
        "vllm_importance_sampling_clip_max": 2.0,
    }
    assert_equal_gradients(found, trl_gradients(tiny_model, tmp_path, start, theirs, logprobs=logprobs))


@pytest.mark.parametrize("shared", ["true", "false"])
def test_tokens_outside_the_mask_are_computed_but_not_learnt(tiny_model, tmp_path, job_with, shared):
    logprobs, loss = engine_logprobs(tiny_model), "{kind: gspo, kl_weight: 0.5, kl: k3-unclamped, entropy_weight: 0.1}"
    job = job_with(f"train.loss={loss}", f"train.share_prompt={shared}")
    start, found, metrics = our_gradients(job, logprobs, MASKS)
    theirs = {"importance_sampling_level": "sequence", "beta": 0.5, "entropy_coef": 0.1}
    theirs |= {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 2.0}
    assert_equal_gradients(found, trl_gradients(tiny_model, tmp_path, start, theirs, logprobs=logprobs, masks=MASKS))
    assert metrics["trained_tokens"] == 2 * len(PROMPTS) * sum(map(len, COMPLETIONS))


def test_overlong_shaping_equals_trls_reward_for_it(tiny_model, tmp_path, job_with):
    start, found, metrics = our_gradients(job_with("train.max_completion_tokens=6", "train.loss.overlong_tokens=4"))
    penalty = get_soft_overlong_punishment(max_completion_len=6, soft_punish_cache=4)
    assert_equal_gradients(found, trl_gradients(tiny_model, tmp_path, start, {}, penalties=[penalty]))
    assert metrics["skipped_groups"] == 0, "lengths tell the equal rewards apart"


def test_rloo_equals_rloo_trainer(tiny_model, tmp_path, job_with):
    """Only in one pass, since that trainer clips the ratio of whole rollouts."""
    _, found, _ = our_gradients(job_with("train.passes=1", "train.loss={advantage: rloo, average: seq-mean-token-sum}"))

    class Given(RLOOTrainer):
        def _generate(self, prompts):
            return [PROMPTS[name] for name in prompts], COMPLETIONS * 3, [""] * 12

    trainer = Given(
        AutoModelForCausalLM.from_pretrained(tiny_model),
        given_reward,
        RLOOConfig(beta=0, **trl_arguments(tmp_path, 1)),
        Dataset.from_dict({"prompt": list(PROMPTS)}),
        processing_class=AutoTokenizer.from_pretrained(tiny_model),
        callbacks=[recorder := Recorder()],
    )
    trainer.train()
    assert_equal_gradients(found, recorder.found)


OWN_OBJECTIVE = """
def reinforce(batch):
    return -batch.advantages * batch.logp

def centered(rewards):
    return rewards - rewards.mean()

def averaged(batch):
    return reinforce(batch).mean()

def standardized(rewards):
    return centered(rewards) / rewards.std()
"""


def test_your_own_loss_and_estimator_are_used(tmp_path, job_with):
    (file := tmp_path / "own.py").write_text(OWN_OBJECTIVE)
    own = f"train.loss={{kind: '{file}:reinforce', advantage: '{file}:centered'}}"
    _, found, metrics = our_gradients(job_with("train.passes=1", own))
    assert_equal_gradients(found, our_gradients(job_with("train.passes=1", "train.loss.scale_advantages=false"))[1])
    assert metrics["skipped_groups"] == 0, "an unknown loss may have a gradient without an advantage"
    with pytest.raises(BadInput, match=r"train\.loss\.kind: .* a loss for each token"):
        our_gradients(job_with(f"train.loss.kind={file}:averaged"))
    with pytest.raises(BadInput, match=r"train\.loss\.advantage: .* a finite number"), np.errstate(invalid="ignore"):
        our_gradients(job_with(f"train.loss.advantage={file}:standardized"))
