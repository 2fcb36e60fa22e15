"""The warm start, and GRPO with the product's advantages, weights and loss."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from filterloop.config.training import TrainConfig
from filterloop.kernels.rl.advantages import group_advantages, rollout_weights
from filterloop.kernels.rl.policy_losses import LossInputs, ppo_loss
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
    prompts: Tensor
    answers: Tensor
    """[groups, rollouts, tokens]"""
    scores: np.ndarray
    """[groups, rollouts]"""

    @property
    def lengths(self) -> np.ndarray:
        return counted(self.answers.flatten(0, 1)).sum(1).numpy().reshape(self.scores.shape)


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
        self._model, self._task, self._settings = model, task, settings
        self._optimizer = torch.optim.AdamW(model.parameters(), betas=settings.betas, weight_decay=0, fused=True)
        self._random = torch.Generator().manual_seed(seed)

    def sample(self, problems: Problems, rows: np.ndarray, rollouts: int, temperature: float = 1) -> Groups:
        prompts, truths, parts = problems.prompts[rows], problems.answers[rows], []
        for some in prompts.split(_PROMPTS_AT_A_TIME):
            owners = torch.arange(len(some)).repeat_interleave(rollouts)
            # Testing draws nothing, so that how often it is done changes no run.
            uniforms = torch.zeros(len(owners), truths.shape[1], dtype=torch.float64)
            if temperature:
                uniforms.uniform_(generator=self._random)
            parts.append(self._model.generate(some, owners, uniforms, temperature))
        answers = torch.cat(parts).view(len(rows), rollouts, -1)
        scores = self._task.score((answers == truths[:, None]).flatten(0, 1))
        return Groups(prompts, answers, scores.view(len(rows), rollouts).numpy())

    def learn(self, groups: Groups) -> int:
        """One update. Returns the tokens of the groups that had something to teach."""
        loss, lengths = self._settings.loss, groups.lengths
        weights = np.array(rollout_weights(lengths.tolist(), loss.average, groups.answers.shape[-1]))
        options = {"scale": loss.scale_advantages, "epsilon": loss.advantage_epsilon}
        advantages = np.array([group_advantages(scores, **options) for scores in groups.scores.tolist()])
        if len(teaching := np.flatnonzero(advantages.any(1))):
            # Equal answers to one prompt have equal gradients, so each is computed once, with their summed weight.
            owners = torch.from_numpy(teaching).repeat_interleave(lengths.shape[1])
            rows = torch.cat([owners[:, None], groups.answers[teaching].flatten(0, 1)], 1).numpy()
            rows, first, copies = np.unique(rows, axis=0, return_index=True, return_counts=True)
            logp = self._model.logprobs(groups.prompts[rows[:, 0]], torch.from_numpy(rows[:, 1:]))
            advantage, weight = (torch.tensor(x[teaching].ravel()[first, None]).float() for x in (advantages, weights))
            clips = loss.clip_low, loss.clip_high, loss.dual_clip
            losses, _ = ppo_loss(LossInputs(logp, logp.detach(), advantage, [], *clips))
            (losses * weight * torch.from_numpy(copies)[:, None]).sum().backward()
        _step(self._model, self._optimizer, self._settings.learning_rate)
        return int(lengths[teaching].sum())


def _step(model: Transformer, optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.param_groups[0]["lr"] = learning_rate
    optimizer.step()
    # As in the product, a step without a gradient still moves the weights by Adam's momentum.
    optimizer.zero_grad(set_to_none=False)
