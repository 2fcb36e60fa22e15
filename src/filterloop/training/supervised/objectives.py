"""The supervised objectives: SFT, a reward model on preference pairs, and a process reward model on labelled steps."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import softplus

from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.replies import StepCodec, scored_tokens, sft_tokens
from filterloop.kernels.rl.losses import accuracy, preference_losses
from filterloop.models.loading import Model, load_merged
from filterloop.models.logprobs import completion_logprobs
from filterloop.models.score_models import completion_scores, completion_values
from filterloop.records.calibration import Calibration
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.evaluation import StepLayout
from filterloop.records.jobs import FitJob, LearningJob
from filterloop.records.preferences import Example, Pair
from filterloop.records.samples import Prompt, Sample
from filterloop.rollouts.groups import Trajectory
from filterloop.rollouts.micro_batches import MicroBatch
from filterloop.training.passes import Sums
from filterloop.training.policy import Policy, with_seeded_head
from filterloop.training.trained_model import TrainedModel


class Objective(ABC):
    def __init__(self, job: FitJob, codec: PromptCodec) -> None:
        self._job = job
        self._codec = codec

    def prompt(self, sample: Sample) -> Prompt:
        return self._codec.prompt(sample)

    def labels(self, sample: Sample) -> tuple[bool, ...]:
        return ()

    def in_the_loss(self, outputs: Tensor, batch: MicroBatch) -> Tensor:
        """Return the outputs of `read` that enter the loss."""
        return outputs

    @abstractmethod
    def trained_model(self, device: torch.device) -> TrainedModel: ...

    @abstractmethod
    def plain_model(self, dtype: str) -> Model:
        """Return the model that a trained adapter is merged into."""

    @abstractmethod
    def replies(self, sample: Sample) -> list[Trajectory]: ...

    @abstractmethod
    def size(self, sample: Sample, replies: list[Trajectory]) -> int:
        """Return the sample's count of what the loss is a mean over: tokens, pairs or steps."""

    @staticmethod
    @abstractmethod
    def read(model: Model, *arguments: object, **options: object) -> Tensor:
        """Run the model for `Passes.run`, and return the outputs that the loss is made from."""

    @abstractmethod
    def loss(self, outputs: Tensor, batch: MicroBatch) -> tuple[Tensor, Sums]:
        """Return the micro-batch's share of the update's loss and metrics."""

    @abstractmethod
    def conclude(self, held_out: Tensor, folder: Path) -> dict[str, float]:
        """Return the metrics of the held-out rows' outputs. `folder` has the saved model."""


class Sft(Objective):
    read = staticmethod(completion_logprobs)  # type: ignore[assignment]

    def trained_model(self, device: torch.device) -> TrainedModel:
        return Policy(self._job, device, self._codec.vision)

    def plain_model(self, dtype: str) -> Model:
        # A starting adapter is trained on, and so is part of the new one.
        return load_merged(self._job, Checkpoint(model=self._job.checkpoint.model), dtype)

    def replies(self, sample: Sample) -> list[Trajectory]:
        settings = self._job.sft
        chosen_only = settings.replies == "chosen" or sample.set != "train"
        examples = [Example.of(sample)] if settings.data else Pair.of(sample).examples(chosen_only=chosen_only)
        return [Trajectory(sft_tokens(self._codec, sample, example.response)) for example in examples]

    def size(self, sample: Sample, replies: list[Trajectory]) -> int:
        return sum(reply.sampled_tokens for reply in replies)

    def loss(self, outputs: Tensor, batch: MicroBatch) -> tuple[Tensor, Sums]:
        loss = batch.weighted_sum(-outputs)
        return loss, {"loss": float(loss.detach())}

    def conclude(self, held_out: Tensor, folder: Path) -> dict[str, float]:
        return {"loss": -float(held_out.mean())}


class ScoreObjective(Objective):
    def trained_model(self, device: torch.device) -> TrainedModel:
        return _NewRewardModel(self._job, Checkpoint(model=self._job.checkpoint.model), device, self._codec.vision)

    def plain_model(self, dtype: str) -> Model:
        return _with_head(self._job, dtype)


class Preference(ScoreObjective):
    read = staticmethod(completion_scores)  # type: ignore[assignment]

    def replies(self, sample: Sample) -> list[Trajectory]:
        pair = Pair.of(sample)
        return [Trajectory(scored_tokens(self._codec, sample, reply)) for reply in (pair.chosen, pair.rejected)]

    def size(self, sample: Sample, replies: list[Trajectory]) -> int:
        return 1

    def loss(self, outputs: Tensor, batch: MicroBatch) -> tuple[Tensor, Sums]:
        # A placeholder has one score, and no weight.
        chosen, rejected = outputs[::2], outputs[1::2] if len(outputs) > 1 else outputs
        weight = batch.examples[0].weight
        loss = weight * preference_losses(chosen, rejected, self._job.regularization).sum()
        return loss, {"loss": float(loss.detach()), "accuracy": weight * len(chosen) * accuracy(chosen, rejected)}

    def conclude(self, held_out: Tensor, folder: Path) -> dict[str, float]:
        Calibration.fit(held_out.tolist()).write_beside(folder)
        chosen, rejected = held_out[::2], held_out[1::2]
        loss = preference_losses(chosen, rejected, self._job.regularization).mean()
        return {"loss": float(loss), "accuracy": accuracy(chosen, rejected)}


class Steps(ScoreObjective):
    """A process reward model's objective. Its outputs are margins: a step's logit, negated if the step is bad."""

    read = staticmethod(completion_values)  # type: ignore[assignment]

    def __init__(self, job: FitJob, codec: PromptCodec) -> None:
        super().__init__(job, codec)
        assert job.separator
        self._layout = StepLayout(separator=job.separator, marker=job.separator, chat=codec.uses_template)
        self._steps = StepCodec(job.tokenizer, self._layout, job.config)

    def prompt(self, sample: Sample) -> Prompt:
        return Prompt(self._steps.prompt(sample))

    def replies(self, sample: Sample) -> list[Trajectory]:
        # A value is that of the text before its token, so the last step needs a token after it.
        tokens, ends = self._steps.steps(sample.columns["completions"])
        return [Trajectory([*tokens, 0], mask=[place - 1 in ends for place in range(len(tokens) + 1)])]

    def labels(self, sample: Sample) -> tuple[bool, ...]:
        return tuple(map(bool, sample.columns["labels"]))

    def size(self, sample: Sample, replies: list[Trajectory]) -> int:
        return len(sample.columns["labels"])

    def in_the_loss(self, outputs: Tensor, batch: MicroBatch) -> Tensor:
        signs = [1 if is_good else -1 for example in batch.examples for is_good in example.labels]
        # A placeholder has a token, but no label.
        return batch.masked(outputs)[: len(signs)] * outputs.new_tensor(signs)

    def loss(self, outputs: Tensor, batch: MicroBatch) -> tuple[Tensor, Sums]:
        weight = batch.examples[0].weight
        loss = weight * softplus(-outputs).sum()
        return loss, {"loss": float(loss.detach()), "accuracy": weight * int((outputs > 0).sum())}

    def conclude(self, held_out: Tensor, folder: Path) -> dict[str, float]:
        self._layout.write_beside(folder)
        return {"loss": float(softplus(-held_out).mean()), "accuracy": float((held_out > 0).double().mean())}


class _NewRewardModel(TrainedModel):
    _peft_task = "SEQ_CLS"

    def _load(self, checkpoint: Checkpoint, dtype: str) -> Model:
        return _with_head(self._job, dtype)


def _with_head(job: LearningJob, dtype: str) -> Model:
    return with_seeded_head(load_merged(job, job.checkpoint, dtype), job.config.seed)
