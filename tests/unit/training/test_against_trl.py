"""Our gradients against stock GRPOTrainer's, on the same rollouts."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from common import train_job
from filterloop.records.rollouts import Rollout
from filterloop.rollouts.groups import Group, Trajectory
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.learner import GrpoLearner
from filterloop.training.policy import Policy

END = 0
PROMPTS = {"a": [40, 300, 301, 42, 43], "b": [44, 310], "c": [45, 46, 320]}
COMPLETIONS = [[330, 331, END], [END], [332, 333, 334, 335, 336, 337], [338, 339, 340, END]]
REWARDS = {"a": [0.0, 1.0, 0.25, 0.5], "b": [0.5] * 4, "c": [1.0, 0.0, 0.0, 0.0]}
LEARNING_RATE = 1e-3


def gradients_of(model):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: torch.zeros_like(w) if w.grad is None else w.grad.clone() for name, w in trained.items()}


def our_gradients(job):
    policy = Policy(job, torch.device("cpu"))
    start = {name: weight.detach().clone() for name, weight in policy.trained.items()}
    learner = GrpoLearner(job, policy, Ranks(job.runtime, job.output))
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
        return Group(PROMPTS[name], [Trajectory(tokens) for tokens in COMPLETIONS], rollouts)

    return start, found, learner.learn([group(name) for name in PROMPTS], LEARNING_RATE)


def trl_gradients(model_folder, folder, start, settings, lora):
    found = []

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **others):
            found.append(gradients_of(model))

    def rollouts(prompts, trainer):
        return {"prompt_ids": [PROMPTS[name] for name in prompts], "completion_ids": COMPLETIONS * 3, "logprobs": None}

    def reward(prompts, **others):
        return [REWARDS[name][index % 4] for index, name in enumerate(prompts)]

    arguments = GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=8,
        num_iterations=2,
        max_steps=2,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_bias_correction_kl=False,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(model_folder),
        reward,
        arguments,
        Dataset.from_dict({"prompt": list(PROMPTS)}),
        processing_class=AutoTokenizer.from_pretrained(model_folder),
        callbacks=[Recorder()],
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if lora else None,
        rollout_func=rollouts,
    )
    assert not trainer.model.load_state_dict(start, strict=False).unexpected_keys
    trainer.train()
    return found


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
    ],
    ids=["dapo", "masked-and-cooled", "grpo-with-kl", "dr-grpo-in-micro-batches", "lora-with-kl"],
)
def test_gradients_equal_those_of_grpo_trainer(tiny_model, tmp_path, monkeypatch, ours, theirs):
    """Two passes, so that the second has a ratio to clip and a KL to pay."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    job = train_job(tmp_path, tiny_model, "train.passes=2", "train.max_grad_norm=null", *ours)
    start, found, metrics = our_gradients(job)
    expected = trl_gradients(tiny_model, tmp_path, start, theirs, job.config.train.lora)
    assert metrics["clipped"] > 0
    assert metrics["skipped_groups"] == (0 if "beta" in theirs else 1)
    assert len(found) == 2
    for ours_by_name, theirs_by_name in zip(found, expected, strict=True):
        assert ours_by_name.keys() == theirs_by_name.keys()
        one, other = (
            torch.cat([by_name[name].flatten() for name in ours_by_name]) for by_name in (ours_by_name, theirs_by_name)
        )
        assert (one - other).norm() < 1e-4 * other.norm()
