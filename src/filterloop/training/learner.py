"""Learning from one step's groups: what all algorithms share, and GRPO."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from filterloop.engines.transformers.sharing_probe import MOST_NOISE, why_prompts_cannot_be_shared
from filterloop.engines.vllm.agreement import Agreement, gap_beyond_truncation
from filterloop.errors import StageFailed
from filterloop.kernels.rl.advantages import update_denominator, weights_within_group
from filterloop.kernels.rl.allocation import subset_factors
from filterloop.models.loading import autocast
from filterloop.models.logprobs import completion_logprobs, completion_logprobs_and_entropy
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import derive_seed
from filterloop.rewards.advantages import trained_rewards
from filterloop.rollouts.groups import Group
from filterloop.rollouts.micro_batches import Example, MicroBatch, micro_batches
from filterloop.training.distributed.protocol import Forward
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.losses import PolicyLoss
from filterloop.training.optimizer import Optimizer
from filterloop.training.passes import Passes, Sums
from filterloop.training.policy import CriticModel, Policy
from filterloop.training.trained_model import TrainedModel

if TYPE_CHECKING:
    from filterloop.media.vision import Vision


@dataclass
class _EarlyPasses:
    """The passes of a step's first update that have run while its other groups were still being graded.

    The update's denominator was not known then, so their weights, losses and gradients are yet to be divided by it.
    """

    examples_by_group: list[list[Example]] = field(default_factory=list)
    waiting: list[Example] = field(default_factory=list)
    """The examples of a micro-batch that the next group may add to."""
    batches: list[MicroBatch] = field(default_factory=list)
    sums: list[Sums] = field(default_factory=list)


class Learner(ABC):
    critic: CriticModel | None = None
    _token_means: tuple[str, ...] = ("clipped", "kl", "entropy", "engine_gap")
    """The sums that become metrics as means over the tokens in the loss."""
    _update_means: tuple[str, ...] = ("loss",)
    """The sums that become metrics as means over the updates."""

    def __init__(self, job: LearningJob, policy: Policy, ranks: Ranks, vision: "Vision | None" = None) -> None:
        self._job = job
        self._settings = job.config.train
        self._policy = policy
        self._ranks = ranks
        self._passes = Passes(job.runtime, ranks, vision)
        self.max_completion_tokens = job.config.training_completion_tokens
        self._loss = PolicyLoss(self._settings.loss)
        self._is_checked = False
        self.why_not_shared: str | None = "train.share_prompt is off"
        if self._settings.share_prompt:
            self.why_not_shared = self._why_it_cannot_share(policy)
        self.optimizer = Optimizer(policy.strategy, list(policy.trained))
        self._early = _EarlyPasses()
        # Sharded ranks exchange gradients in every pass. The entropy bonus is always divided by the update's tokens.
        # A reward model needs the device, and the memory that gradients would take.
        self.can_start_early = not (
            policy.strategy.is_sharded
            or (self._settings.loss.entropy_weight and self._settings.average != "token-mean")
            or any(part.model for part in job.config.reward)
        )

    def check_sharing(self, groups: Iterable[Group]) -> None:
        """Check once that sharing a prompt leaves the log-probabilities unchanged. All ranks must call it."""
        if self._is_checked:
            return
        # An episode that could not begin has no tokens.
        whole = next((one for one in groups if all(each.sampled_tokens for each in one.trajectories)), None)
        with self._policy.gathered_parameters():
            why = self.why_not_shared or (self._why_sharing_is_wrong(whole) if whole else None)
        self.why_not_shared, self._is_checked = next(filter(None, self._ranks.all_gather([why])), None), True

    def start_early(self, group: Group) -> None:
        """Take this rank's next group of the step, and run the passes that it fills. `learn` then does the rest.

        Which passes these are follows from the groups alone, so no result depends on how long grading took.
        """
        early, size = self._early, self._settings.prompts_per_update
        if size and self._ranks.rank + len(early.examples_by_group) * self._ranks.count >= size:
            return
        early.examples_by_group.append(examples := self._undivided_examples(group))
        if not examples:
            return
        *full, last = self._micro_batches([*early.waiting, *examples], update_tokens=1)
        early.waiting = last.examples
        if full:
            self._note_before_updates([full])
            early.sums += self._passes.accumulate(self._policy, (full, self._policy_loss), ends=False)
            early.batches += full

    def learn(self, groups: list[Group], learning_rate: float, steps_done: int = 0) -> dict[str, float]:
        """Learn from this rank's shard of the step's groups, and return the metrics of the whole step."""
        self.check_sharing(groups)
        updates, skipped = self._plan(groups)
        done, sums, self._early = len(self._early.batches), self._early.sums, _EarlyPasses()
        self._note_before_updates([updates[0][done:], *updates[1:]])
        norms: defaultdict[str, list[float]] = defaultdict(list)
        for number, update in enumerate(updates * self._settings.passes):
            update_sums, update_norms = self._update(update, 0 if number else done, learning_rate, (steps_done, number))
            sums += update_sums
            for name, norm in update_norms.items():
                norms[name].append(norm)
        total: defaultdict[str, float] = defaultdict(float)
        sampled = [trajectory for group in groups for trajectory in group.trajectories]
        sums += [{"surprisal": one.surprisal, "sampled_tokens": one.sampled_tokens} for one in sampled]
        sums.append({"skipped_groups": skipped})
        for share in self._ranks.all_gather([sums]):
            for name, value in (item for part in share for item in part.items()):
                total[name] += value
        # Where the sampler was a step behind, the gap holds that step's update. The probe has checked its weights.
        if "engine_gap" in total and not (self._settings.overlap and steps_done):
            self._require_agreement(total["engine_gap"] / total["tokens"], total["engine_excess"] / total["tokens"])
        return {
            **{name: total[name] / len(norms["grad_norm"]) for name in self._update_means},
            **{name: sum(each) / len(each) for name, each in norms.items()},
            "skipped_groups": total["skipped_groups"],
            "trained_tokens": total["computed_tokens"],
            # This estimate needs no pass, so it covers skipped groups. An entropy bonus replaces it by the exact mean.
            **({"entropy": total["surprisal"] / total["sampled_tokens"]} if total["sampled_tokens"] else {}),
            **{name: total[name] / total["tokens"] for name in self._token_means if name in total},
        }

    @abstractmethod
    def _examples_of(self, group: Group, weights: Sequence[float]) -> list[Example]:
        """Return the rollouts that have a gradient."""

    @abstractmethod
    def _policy_loss(self, model: Forward, batch: MicroBatch) -> tuple[Tensor, Sums]: ...

    @abstractmethod
    def _update(
        self, update: list[MicroBatch], done: int, learning_rate: float, seed_parts: tuple[int, int]
    ) -> tuple[list[Sums], dict[str, float]]:
        """Return the sums, and the gradients' norms. The policy has the gradients of the first `done` micro-batches.

        `seed_parts` counts the steps done, and this step's updates.
        """

    def _require_agreement(self, gap: float, excess: float) -> None:
        """A step that fails here is not kept. Real lengths and media can show what a probe cannot."""
        unexplained = gap_beyond_truncation(gap, excess, self._settings.top_k, self._settings.top_p)
        Agreement.of(self._job).require(unexplained, "on a step's rollouts (engine_gap)", self._settings.temperature)

    def _counted_tokens(self, group: Group) -> list[int]:
        """Return each rollout's tokens in the loss."""
        masks, pairs = self._settings.loss.mask_truncated, zip(group.rollouts, group.trajectories, strict=True)
        return [0 if masks and one.finish_reason == "length" else tokens.sampled_tokens for one, tokens in pairs]

    def _rewards(self, group: Group) -> list[float | None]:
        return trained_rewards(group.rollouts, self._settings.loss, self.max_completion_tokens)

    def _why_it_cannot_share(self, trained: TrainedModel) -> str | None:
        with trained.gathered_parameters(), autocast(self._job.runtime):
            return why_prompts_cannot_be_shared(trained.model, self._longest_sequence, self._ranks.device)

    @property
    def _longest_sequence(self) -> int:
        return self._job.longest_prompt_tokens + self.max_completion_tokens

    @torch.no_grad()
    def _why_sharing_is_wrong(self, group: Group) -> str | None:
        """Real lengths and media can show what the probe at the start cannot."""
        examples = [Example(group.prompt, trajectory, 0, 0, group.media) for trajectory in group.trajectories[-2:]]
        last = MicroBatch(examples[-1:])
        plain = last.masked(self._passes.run(completion_logprobs, self._policy.model, last, shared=False))
        shared = self._logprobs(self._policy.model, MicroBatch(examples))[-len(plain) :]
        gap = float((shared - plain).abs().mean())
        if gap > MOST_NOISE[self._job.runtime.dtype] / min(1, self._settings.temperature):
            return f"on the first batch, packed and plain log-probabilities differ by {gap:.2g}"
        return None

    def _plan(self, groups: list[Group]) -> tuple[list[list[MicroBatch]], int]:
        """Return this rank's micro-batches for each update, and how many of its groups have nothing to teach."""
        lengths = self._ranks.all_gather([self._counted_tokens(group) for group in groups])
        taken = self._early.examples_by_group
        own_examples = [*taken, *map(self._undivided_examples, groups[len(taken) :])]
        by_position = dict(zip(self._ranks.shard(list(range(len(lengths)))), own_examples, strict=True))
        size = self._settings.prompts_per_update or len(lengths)
        updates = []
        for start in range(0, len(lengths), size):
            in_update = lengths[start : start + size]
            tokens = sum(map(sum, in_update))
            denominator = update_denominator(in_update, self._settings.average, self.max_completion_tokens)
            examples = (
                replace(example, weight=example.weight / denominator)
                for position in range(start, start + size)
                for example in by_position.get(position, ())
            )
            early = [
                replace(batch, examples=list(islice(examples, len(batch.examples))), update_tokens=tokens)
                for batch in (() if start else self._divide_early_passes(denominator))
            ]
            updates.append(early + self._micro_batches(examples, tokens))
        return self._passes.with_placeholders(self._policy, updates), own_examples.count([])

    def _undivided_examples(self, group: Group) -> list[Example]:
        """Return the group's examples, whose weights lack the update's denominator."""
        weights = weights_within_group(self._counted_tokens(group), self._settings.average)
        return self._examples_of(group, weights.tolist())

    def _micro_batches(self, examples: Iterable[Example], update_tokens: int) -> list[MicroBatch]:
        batches = micro_batches(examples, self._settings.micro_batch_tokens, shared=not self.why_not_shared)
        return [replace(batch, update_tokens=update_tokens) for batch in batches]

    def _divide_early_passes(self, denominator: int) -> list[MicroBatch]:
        """Divide their gradients and losses, and return their micro-batches."""
        for sums in self._early.sums:
            sums["loss"] /= denominator
        for weight in self._policy.trained.values() if self._early.batches else ():
            if weight.grad is not None:
                weight.grad /= denominator
        return self._early.batches

    @torch.no_grad()
    def _note_before_updates(self, updates: list[list[MicroBatch]]) -> None:
        """Note what later updates compare against, while the weights are still the sampler's."""
        # In a first update that is never repeated, the current log-probabilities are the old ones.
        for update in updates[1 if self._settings.passes == 1 else 0 :]:
            for batch in update:
                batch.old_logp = self._logprobs(self._policy.strategy.forward, batch)
        if self._settings.has_reference:
            with self._policy.reference() as reference:
                for batch in (batch for update in updates for batch in update):
                    batch.reference_logp = self._logprobs(reference, batch)

    def _logprobs(self, model: Forward, batch: MicroBatch) -> Tensor:
        return self._token_outputs(completion_logprobs, model, batch)

    def _logprobs_and_entropy(self, model: Forward, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        if not self._settings.loss.entropy_weight:
            return self._logprobs(model, batch), None
        logp, entropy = self._token_outputs(completion_logprobs_and_entropy, model, batch)
        return logp, entropy

    def _token_outputs(self, read: Callable[..., Tensor], model: Forward, batch: MicroBatch) -> Tensor:
        return batch.masked(self._passes.run(read, model, batch, shared=not self.why_not_shared))


class GrpoLearner(Learner):
    """A rollout's advantage comes from the rewards of its group."""

    def _examples_of(self, group: Group, weights: Sequence[float]) -> list[Example]:
        advantages = self._loss.advantages(self._rewards(group))
        if count := self._settings.trained_rollouts:
            first = group.rollouts[0]
            seed = derive_seed(self._job.config.seed, self._job.round, "subset", first.step, first.sample_id)
            # A rollout that is masked out must not be drawn in place of one that counts.
            factors = subset_factors(advantages * np.sign(weights), count, np.random.default_rng(seed))
            weights = (factors * weights).tolist()
        return [
            Example(group.prompt, trajectory, advantage, weight, group.media)
            for trajectory, advantage, weight in zip(group.trajectories, advantages.tolist(), weights, strict=True)
            if weight and (advantage or not self._loss.skips_zero_advantages)
        ]

    def _update(
        self, update: list[MicroBatch], done: int, learning_rate: float, seed_parts: tuple[int, int]
    ) -> tuple[list[Sums], dict[str, float]]:
        sums = self._passes.accumulate(self._policy, (update[done:], self._policy_loss))
        return sums, {"grad_norm": finite(self.optimizer.step(learning_rate))}

    def _policy_loss(self, model: Forward, batch: MicroBatch) -> tuple[Tensor, Sums]:
        logp, entropy = self._logprobs_and_entropy(model, batch)
        return self._loss.grpo(logp, batch, entropy)


def finite(norm: float, whose: str = "The", setting: str = "train.learning_rate") -> float:
    if not math.isfinite(norm):
        raise StageFailed(f"{whose} gradient is not finite. Lower {setting}, or check the reward's scale.")
    return norm
