"""The language model that is being trained, and the reference that its KL is measured against."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from filterloop.engines.vllm.weights import Weights, checkpoint_weights
from filterloop.models.loading import Model, load_merged
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import LearningJob
from filterloop.training.adapters import require_plain_output_layer, require_sendable
from filterloop.training.distributed.protocol import Forward
from filterloop.training.logprobs import prepare_for_logprobs
from filterloop.training.trained_model import TRAINED_ADAPTER, TrainedModel

if TYPE_CHECKING:
    from filterloop.media.vision import Vision

_REFERENCE = "reference"


class Policy(TrainedModel):
    _peft_task = "CAUSAL_LM"

    def __init__(self, job: LearningJob, device: torch.device, vision: "Vision | None" = None) -> None:
        super().__init__(job, job.checkpoint, device, vision)
        self._reference: Forward | None = None
        if job.config.train.has_reference and not job.config.train.lora:
            reference = self._load(job.reference, job.runtime.dtype).requires_grad_(False)
            self._prepare(reference)
            self._reference = self.strategy.place_frozen(reference)

    def _load(self, checkpoint: Checkpoint, dtype: str) -> Model:
        model = load_merged(self._job, checkpoint, dtype)
        settings = self._job.config.train
        prepare_for_logprobs(model, settings.temperature, with_entropy=bool(settings.loss.entropy_weight))
        return model

    def _add_frozen_adapters(self, model: Model) -> None:
        settings, reference = self._job.config.train, self._job.reference
        require_plain_output_layer(model)
        if settings.has_reference and settings.lora and reference.adapter:
            model.load_adapter(reference.adapter, _REFERENCE, torch_device="cpu")
            self._mark_trained_weights()

    @contextmanager
    def reference(self) -> Iterator[Forward]:
        """With LoRA the reference shares the frozen weights, and only the adapter is swapped or switched off."""
        if self._reference is not None:
            yield self._reference
            return
        model = self._trained_model
        with ExitStack() as afterwards:
            afterwards.callback(self._mark_trained_weights)
            if _REFERENCE in model.peft_config:
                afterwards.callback(model.set_adapter, TRAINED_ADAPTER)
                model.set_adapter(_REFERENCE)
            else:
                afterwards.enter_context(model.disable_adapter())
            self._mark_trained_weights()
            yield self.strategy.forward

    def _mark_trained_weights(self) -> None:
        """PEFT changes the marks with the adapter, and FSDP goes by those that it finds in its first pass."""
        for name, weight in self._trained_model.named_parameters():
            weight.requires_grad_(name in self._trained_names)

    def checkpoint_weights(self, *, text_only: bool = False) -> Weights:
        """Returns the weights for vLLM. Under a sharded strategy every rank must iterate over all of them."""
        require_sendable(self.model)
        names = {weight: name for name, weight in self.model.named_parameters()}

        def gather(weight: Tensor) -> Tensor:
            name = names[weight]
            if self._job.config.train.lora and name in self._trained_names:
                return self.strategy.read(name, "weight")
            return self.strategy.working_weight(name)

        return checkpoint_weights(self.model, gather, self._job.runtime.dtype, text_only=text_only)
