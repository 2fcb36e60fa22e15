"""The warm start, and GRPO with the product's advantages, weights and loss."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from filterloop.config.training import TrainConfig
from filterloop.kernels.rl.advantages import group_advantages, rollout_weights
from filterloop.kernels.rl.allocation import subset_factors
from filterloop.kernels.rl.policy_losses import LossInputs, importance_weights, ppo_loss
from filterloop.records.samples import Sample
from toy.model import Transformer, counted, encode
from toy.tasks import Task

_WARM_START_BATCH = 32
_PROMPTS_AT_A_TIME = 500


@dataclass(frozen=True)
class Problems:
    samples: list[Sample]
    """In the order of their ids."""
    prompts: Tensor
    answers: Tensor

    @classmethod
    def of(cls, pairs: list[tuple[str, str]]) -> "Problems":
        samples = [Sample(f"{row:07}", prompt.lstrip("_")) for row, (prompt, _) in enumerate(pairs)]
        return cls(samples, *(encode(list(texts)) for texts in zip(*pairs, strict=True)))


@dataclass(frozen=True)
class Groups:
    rows: np.ndarray
    answers: Tensor
    """[groups, rollouts, tokens]"""
    scores: np.ndarray
    """[groups, rollouts]"""

    @property
    def lengths(self) -> np.ndarray:
        return counted(self.answers.flatten(0, 1)).sum(1).numpy().reshape(self.scores.shape)

    @property
    def are_mixed(self) -> np.ndarray:
        return np.ptp(self.scores, 1) > 0

    @classmethod
    def joined(cls, parts: list["Groups"]) -> "Groups":
        rows, scores = (np.concatenate([getattr(part, name) for part in parts]) for name in ("rows", "scores"))
        return cls(rows, torch.cat([part.answers for part in parts]), scores)

    def __getitem__(self, chosen: np.ndarray) -> "Groups":
        return Groups(self.rows[chosen], self.answers[chosen], self.scores[chosen])


def pool_and_test(task: Task, seed: int, pool_size: int, test_size: int) -> tuple[Problems, Problems]:
    """No problem is there twice."""
    drawn = task.problems(random.Random(f"data {seed}"), 2 * (pool_size + test_size), task.pool_falloff)
    pairs = list(dict.fromkeys(drawn))[: pool_size + test_size]
    random.Random(seed).shuffle(pairs)
    return Problems.of(pairs[:pool_size]), Problems.of(pairs[pool_size:])


def warm_start(task: Task, seed: int) -> Transformer:
    torch.manual_seed(seed)
    model, rng, steps = Transformer(), random.Random(f"warm start {seed}"), task.warm_start_steps
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    for step in range(1, steps + 1):
        batch = Problems.of(task.problems(rng, _WARM_START_BATCH, task.warm_start_falloff))
        loss = -model.logprobs(batch.prompts, batch.answers).sum() / counted(batch.answers).sum()
        loss.backward()
        _step(model, optimizer, 4e-3 * min(step / 30, 1, 2.02 - 2 * step / steps))
    return model


class Learner:
    def __init__(self, model: Transformer, task: Task, settings: TrainConfig, seed: int) -> None:
        self.model, self._task, self._settings = model, task, settings
        self._optimizer = torch.optim.AdamW(model.parameters(), betas=settings.betas, weight_decay=0, fused=True)
        self._random = torch.Generator().manual_seed(seed)
        self._rng = np.random.default_rng(seed)

    def sample(self, problems: Problems, rows: np.ndarray, rollouts: int, temperature: float = 1) -> Groups:
        prompts, truths, parts = problems.prompts[rows], problems.answers[rows], []
        for some in prompts.split(_PROMPTS_AT_A_TIME):
            owners = torch.arange(len(some)).repeat_interleave(rollouts)
            # Testing draws nothing, so that how often it is done changes no run.
            uniforms = torch.zeros(len(owners), truths.shape[1], dtype=torch.float64)
            if temperature:
                uniforms.uniform_(generator=self._random)
            parts.append(self.model.generate(some, owners, uniforms, temperature))
        answers = torch.cat(parts).view(len(rows), rollouts, -1)
        scores = self._task.score((answers == truths[:, None]).flatten(0, 1))
        return Groups(rows, answers, scores.view(len(rows), rollouts).numpy())

    def learn(self, problems: Problems, groups: Groups, sampler: Transformer | None = None) -> int:
        """One update. Returns the tokens of the rollouts that went through it. `sampler` is an older model."""
        loss, lengths = self._settings.loss, groups.lengths
        weights = np.array(rollout_weights(lengths.tolist(), loss.average, groups.answers.shape[-1]))
        advantages, options = (
            np.zeros_like(weights),
            {"scale": loss.scale_advantages, "epsilon": loss.advantage_epsilon},
        )
        for group in np.flatnonzero(groups.are_mixed):
            advantages[group] = group_advantages(groups.scores[group].tolist(), **options)
            if count := self._settings.trained_rollouts:
                weights[group] *= subset_factors(advantages[group], count, self._rng)
        if (is_trained := advantages * weights != 0).any():
            # Equal answers to one prompt have equal gradients, so each is computed once, with their summed weight.
            owners = groups.rows[np.nonzero(is_trained)[0], None]
            rows = np.hstack([owners, groups.answers[torch.from_numpy(is_trained)].numpy()])
            rows, copy_of = np.unique(rows, axis=0, return_inverse=True)
            logp = self.model.logprobs(*(pairs := (problems.prompts[rows[:, 0]], torch.from_numpy(rows[:, 1:]))))
            # In a first pass nothing is clipped, so the weight can go into the advantage.
            weighted = torch.tensor(np.bincount(copy_of.ravel(), (advantages * weights)[is_trained])[:, None]).float()
            clips = loss.clip_low, loss.clip_high, loss.dual_clip
            lengths_with_padding, flat = [logp.shape[1]] * len(logp), logp.flatten()
            inputs = LossInputs(flat, flat.detach(), weighted.expand_as(logp).flatten(), lengths_with_padding, *clips)
            losses = ppo_loss(inputs)[0]
            if sampler and loss.importance_cap:
                sampled = sampler.logprobs(*pairs).flatten()
                losses = losses * importance_weights(inputs, sampled, loss.importance, loss.importance_cap)
            losses.sum().backward()
        _step(self.model, self._optimizer, self._settings.learning_rate)
        return int(lengths[is_trained].sum())


def _step(model: Transformer, optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.param_groups[0]["lr"] = learning_rate
    optimizer.step()
    # As in the product, a step without a gradient still moves the weights by Adam's momentum.
    optimizer.zero_grad(set_to_none=False)
