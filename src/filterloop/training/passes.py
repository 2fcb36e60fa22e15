"""Running micro-batches through a model, so that no rank is left waiting for another."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from filterloop import heartbeat
from filterloop.models.loading import autocast
from filterloop.models.towers import MediaInputs
from filterloop.records.jobs import Runtime
from filterloop.rollouts.groups import Trajectory
from filterloop.rollouts.micro_batches import Example, MicroBatch
from filterloop.training.distributed.protocol import Forward
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.trained_model import TrainedModel

if TYPE_CHECKING:
    from filterloop.media.vision import Vision

Sums = dict[str, float]
"""A micro-batch's part of the step's metrics."""
Loss = Callable[[Forward, MicroBatch], tuple[Tensor, Sums]]
"""A micro-batch's share of the update's loss, which is a sum over all micro-batches of all ranks."""

_PLACEHOLDER = Example(prompt=[0], trajectory=Trajectory([0]), advantage=0.0, weight=0.0)


class Passes:
    def __init__(self, runtime: Runtime, ranks: Ranks, vision: "Vision | None") -> None:
        self._runtime = runtime
        self._ranks = ranks
        self._vision = vision

    def run(self, read: Callable[..., Tensor], model: Forward, batch: MicroBatch, *, shared: bool) -> Tensor:
        """`read` is `completion_logprobs`, or one of its like for score models."""
        heartbeat.beat()
        device, media = self._ranks.device, None
        if self._vision and any(example.media for example in batch.examples):
            media = MediaInputs(self._vision, batch.prompts(), device)
        with autocast(self._runtime):
            return read(model, batch.token_groups(), device, shared=shared, media=media)

    def with_placeholders(self, trained: TrainedModel, updates: list[list[MicroBatch]]) -> list[list[MicroBatch]]:
        """Ranks exchange gradients in an update's last pass, or under a sharded strategy in every pass."""
        if trained.strategy.is_sharded:
            counts_by_rank = self._ranks.all_gather([[len(update) for update in updates]])
            wanted = [max(1, *counts) for counts in zip(*counts_by_rank, strict=True)]
        else:
            wanted = [1 if self._ranks.count > 1 else 0] * len(updates)
        return [
            update + [MicroBatch([_PLACEHOLDER]) for _ in range(passes - len(update))]
            for update, passes in zip(updates, wanted, strict=True)
        ]

    def accumulate(self, trained: TrainedModel, *parts: tuple[list[MicroBatch], Loss], ends: bool = True) -> list[Sums]:
        """Accumulate an update's gradients, whose last pass is among these if it `ends`. Each part has its own loss."""
        work = [(batch, loss_of) for batches, loss_of in parts for batch in batches]
        strategy, sums = trained.strategy, []
        with trained.training() as model:
            for done, (batch, loss_of) in enumerate(work, 1):
                with strategy.accumulating(is_last=ends and done == len(work)):
                    loss, batch_sums = loss_of(model, batch)
                    # Gradients are averaged over ranks, but the weights already hold the whole update's denominator.
                    strategy.backward(loss * self._ranks.count)
                if batch.examples[0] is not _PLACEHOLDER:
                    sums.append(batch_sums)
        return sums
