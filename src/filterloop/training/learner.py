"""Learning from one step's groups."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from filterloop import heartbeat
from filterloop.engines.media_inputs import MediaInputs
from filterloop.engines.models import Model, autocast
from filterloop.engines.protocol import Completion
from filterloop.engines.rollouts import Group
from filterloop.engines.sharing import why_prompts_cannot_be_shared
from filterloop.errors import StageFailed
from filterloop.kernels.advantages import rollout_weights
from filterloop.records.jobs import LearningJob
from filterloop.training.grpo import counted_tokens, examples_of, grpo_loss
from filterloop.training.logprobs import completion_logprobs
from filterloop.training.micro_batches import Example, MicroBatch, micro_batches
from filterloop.training.optimizer import Optimizer
from filterloop.training.policy import Policy
from filterloop.training.ranks import Ranks

if TYPE_CHECKING:
    from filterloop.media.vision import Vision

_PLACEHOLDER = Example(prompt=[0], completion=Completion([0]), advantage=0.0, weight=0.0)
_MOST_NOISE = {"float32": 1e-3, "bfloat16": 0.3}


class Learner:
    def __init__(self, job: LearningJob, policy: Policy, ranks: Ranks, vision: "Vision | None" = None) -> None:
        self._job = job
        self._vision = vision
        self._settings = job.config.train
        self._policy = policy
        self._ranks = ranks
        self.max_completion_tokens = self._settings.max_completion_tokens or job.config.prompt.max_completion_tokens
        self._is_checked = False
        self.why_not_shared: str | None = "train.share_prompt is off"
        if self._settings.share_prompt:
            with policy.whole(), autocast(job.runtime):
                longest = job.longest_prompt_tokens + self.max_completion_tokens
                self.why_not_shared = why_prompts_cannot_be_shared(policy.model, longest, ranks.device)
        self.optimizer = Optimizer(policy.strategy, list(policy.trained))

    def learn(self, groups: list[Group], learning_rate: float) -> dict[str, float]:
        """`groups` is this rank's share of the step. Returns the metrics of the whole step."""
        if not self._is_checked:
            with self._policy.whole():
                mine = self.why_not_shared or (self._why_sharing_is_wrong(groups[0]) if groups else None)
            self.why_not_shared, self._is_checked = next(filter(None, self._ranks.together([mine])), None), True
        updates, skipped = self._plan(groups)
        self._fix_logprobs(updates)
        sums: list[dict[str, float]] = []
        norms = []
        for update in updates * self._settings.passes:
            sums += self.accumulate_gradients(update)
            norms.append(self.optimizer.step(learning_rate))
            if not math.isfinite(norms[-1]):
                raise StageFailed("The gradient is not finite. Lower train.learning_rate, or check the reward's scale.")
        total: defaultdict[str, float] = defaultdict(float)
        sums.append({"skipped_groups": skipped})
        for share in self._ranks.together([sums]):
            for name, value in (item for part in share for item in part.items()):
                total[name] += value
        return {
            "loss": total["loss"] / len(norms),
            "grad_norm": sum(norms) / len(norms),
            "skipped_groups": total["skipped_groups"],
            "trained_tokens": total["tokens"],
            **{name: total[name] / total["tokens"] for name in ("clipped", "kl", "engine_gap") if name in total},
        }

    @torch.no_grad()
    def _why_sharing_is_wrong(self, group: Group) -> str | None:
        """Real lengths and media can show what the probe at the start cannot."""
        examples = [Example(group.prompt, completion, 0, 0, group.media) for completion in group.completions[-2:]]
        plain = self._logprobs(self._policy.model, MicroBatch(examples[-1:]), shared=False)
        shared = self._logprobs(self._policy.model, MicroBatch(examples))[-len(plain) :]
        gap = float((shared - plain).abs().mean())
        if gap > _MOST_NOISE[self._job.runtime.dtype] / min(1, self._settings.temperature):
            return f"on the first batch, packed and plain log-probabilities differ by {gap:.2g}"
        return None

    def _plan(self, groups: list[Group]) -> tuple[list[list[MicroBatch]], int]:
        """This rank's micro-batches for each update, and how many of its groups have nothing to teach."""
        settings = self._settings
        lengths = self._ranks.together([counted_tokens(group, settings.loss) for group in groups])
        mine = dict(zip(self._ranks.mine(list(range(len(lengths)))), groups, strict=True))
        size = settings.prompts_per_update or len(lengths)
        updates, skipped = [], 0
        for start in range(0, len(lengths), size):
            weights = rollout_weights(lengths[start : start + size], settings.loss.average, self.max_completion_tokens)
            lessons = [
                examples_of(mine[position], group_weights.tolist(), settings.loss)
                for position, group_weights in enumerate(weights, start)
                if position in mine
            ]
            skipped += lessons.count([])
            examples = (example for lesson in lessons for example in lesson)
            updates.append(micro_batches(examples, settings.micro_batch_tokens, shared=not self.why_not_shared))
        return self._with_placeholders(updates), skipped

    def _with_placeholders(self, updates: list[list[MicroBatch]]) -> list[list[MicroBatch]]:
        """Ranks exchange gradients in an update's last pass, or under a sharded strategy in every pass."""
        if self._policy.strategy.is_sharded:
            everyones = self._ranks.together([[len(update) for update in updates]])
            wanted = [max(1, *counts) for counts in zip(*everyones, strict=True)]
        else:
            wanted = [1 if self._ranks.count > 1 else 0] * len(updates)
        return [
            update + [MicroBatch([_PLACEHOLDER]) for _ in range(passes - len(update))]
            for update, passes in zip(updates, wanted, strict=True)
        ]

    @torch.no_grad()
    def _fix_logprobs(self, updates: list[list[MicroBatch]]) -> None:
        """Note the log-probabilities that later updates compare against, while the weights are still the sampler's."""
        # In a first update that is never repeated, the current log-probabilities are the old ones.
        for update in updates[1 if self._settings.passes == 1 else 0 :]:
            for batch in update:
                batch.old_logp = self._logprobs(self._policy.strategy.forward, batch)
        if self._settings.loss.kl_weight:
            with self._policy.reference() as reference:
                for batch in (batch for update in updates for batch in update):
                    batch.reference_logp = self._logprobs(reference, batch)

    def accumulate_gradients(self, update: list[MicroBatch]) -> list[dict[str, float]]:
        strategy, sums = self._policy.strategy, []
        with self._policy.training() as model:
            for batch in update:
                with strategy.accumulating(is_last=batch is update[-1]):
                    loss, batch_sums = grpo_loss(self._logprobs(model, batch), batch, self._settings.loss)
                    # Gradients are averaged over ranks, but the weights already hold the whole update's denominator.
                    strategy.backward(loss * self._ranks.count)
                if batch.examples[0] is not _PLACEHOLDER:
                    sums.append(batch_sums)
        return sums

    def _logprobs(self, model: Model, batch: MicroBatch, *, shared: bool = True) -> Tensor:
        heartbeat.beat()
        device, media = self._ranks.device, None
        if self._vision and any(example.media for example in batch.examples):
            media = MediaInputs(self._vision, batch.prompts(), device)
        with autocast(self._job.runtime):
            shared = shared and not self.why_not_shared
            return completion_logprobs(model, batch.token_groups(), device, shared=shared, media=media)
