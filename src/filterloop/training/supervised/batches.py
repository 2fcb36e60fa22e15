"""From a step's samples to this rank's micro-batches, and through the model."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.transformers.sharing_probe import why_prompts_cannot_be_shared
from filterloop.errors import StageFailed
from filterloop.models.loading import autocast
from filterloop.models.towers import expect_samples
from filterloop.records.jobs import FitJob
from filterloop.records.samples import Sample
from filterloop.rollouts.micro_batches import Example, MicroBatch
from filterloop.training.distributed.protocol import Forward
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.loop import TrainingLoop
from filterloop.training.passes import Passes, Sums
from filterloop.training.schedule import EpochSampler
from filterloop.training.supervised.objectives import Objective
from filterloop.training.trained_model import TrainedModel


class Batcher:
    """All ranks must call each method together."""

    def __init__(
        self, job: FitJob, objective: Objective, trained: TrainedModel, codec: PromptCodec, ranks: Ranks
    ) -> None:
        self._settings = job.config.train
        self._objective = objective
        self._trained = trained
        self._codec = codec
        self._ranks = ranks
        self._passes = Passes(job.runtime, ranks, codec.vision)
        self._shared = self._settings.share_prompt
        if self._shared:
            with trained.gathered_parameters(), autocast(job.runtime):
                self._shared = not why_prompts_cannot_be_shared(trained.model, job.longest_prompt_tokens, ranks.device)

    def batches(self, samples: list[Sample], following: Sequence[Sample] = ()) -> list[MicroBatch]:
        """The batches' losses add up, over all ranks, to the mean. A sample's replies stay in one pass."""
        shard = self._ranks.shard(samples)
        if vision := self._codec.vision:
            lots = (shard, self._ranks.shard(list(following)))
            expect_samples(vision, self._trained.tower, {tuple(sample.id for sample in lot): lot for lot in lots})
        replies = list(map(self._objective.replies, shard))
        weight = 1 / sum(self._ranks.all_gather(list(map(self._objective.size, shard, replies))))
        batches: list[MicroBatch] = []
        for sample, own in zip(shard, replies, strict=True):
            prompt, labels = self._objective.prompt(sample), self._objective.labels(sample)
            examples = [Example(prompt.tokens, one, 0.0, weight, prompt.media, labels=labels) for one in own]
            if not batches or _padded_size([*batches[-1].examples, *examples]) > self._settings.micro_batch_tokens:
                batches.append(MicroBatch())
            batches[-1].examples += examples
        return batches

    def accumulate(self, batches: list[MicroBatch]) -> list[Sums]:
        """Leave the update's gradients with the strategy, and return the sums of all ranks."""

        def loss_of(model: Forward, batch: MicroBatch) -> tuple[Tensor, Sums]:
            return self._objective.loss(self._run(model, batch), batch)

        sums = self._passes.accumulate(self._trained, (self._filled(batches), loss_of))
        return [part for share in self._ranks.all_gather([sums]) for part in share]

    @torch.no_grad()
    def outputs(self, samples: list[Sample], following: Sequence[Sample] = ()) -> Tensor:
        """Return the outputs of all ranks, in no particular order of the samples."""
        batches = self.batches(samples, following)
        outputs = [self._run(self._trained.strategy.forward, batch).tolist() for batch in self._filled(batches)]
        shares = self._ranks.all_gather([outputs[: len(batches)]])
        return torch.tensor([value for share in shares for values in share for value in values], dtype=torch.float64)

    def _filled(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        return self._passes.with_placeholders(self._trained, [batches])[0]

    def _run(self, model: Forward, batch: MicroBatch) -> Tensor:
        return self._objective.in_the_loss(
            self._passes.run(self._objective.read, model, batch, shared=self._shared), batch
        )


class SupervisedSteps:
    """The steps that are left, as our own trainer and TRL's both take them."""

    def __init__(self, job: FitJob, samples: list[Sample], loop: TrainingLoop, batcher: Batcher) -> None:
        self._job = job
        self._batcher = batcher
        self._sampler = EpochSampler(job, samples, loop.progress.steps)
        self.loop = loop

    @property
    def left(self) -> int:
        return self.loop.total_steps - self.loop.progress.steps

    def next_batches(self) -> list[MicroBatch]:
        return self._batcher.batches(*self._sampler.choose(self.loop.progress.steps))

    def finite(self, norm: float) -> float:
        if not math.isfinite(norm):
            raise StageFailed(f"The gradient is not finite. Lower {self._job.block}.learning_rate.")
        return norm

    def end(self, sums: list[Sums], norm: float) -> None:
        """Call this once the weights have moved. It raises Preempted if any rank was asked to stop."""
        totals: Counter[str] = Counter()
        for part in sums:
            totals.update(part)
        self.loop.end_step({**totals, "grad_norm": norm, "learning_rate": self.loop.learning_rate()})
        # The last step is kept too, since scoring the held-out rows can take long.
        self.loop.keep_progress_if_due(now=not self.left)
        self.loop.stop_if_preempted()


def _padded_size(examples: list[Example]) -> int:
    return len(examples) * max(len(example.prompt) + len(example.trajectory.token_ids) for example in examples)
