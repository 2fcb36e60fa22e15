"""A model that is being trained: its adapters, its strategy, and saving it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor

from filterloop.config.strategies import strategy_of
from filterloop.data.prompts.codec import PromptCodec
from filterloop.errors import BadInput
from filterloop.media.models import VISION_SIDE, VISION_TOWER, family_of
from filterloop.models.dense_layers import use_dense_layers
from filterloop.models.fused_layers import fuse_layers, speed_up_matmuls
from filterloop.models.loading import (
    TRAINED_ADAPTER,
    Model,
    load_adapter,
    move_buffers,
    replace_weights,
    save_model,
    standing_in,
)
from filterloop.models.logprobs import checkpoint_layers
from filterloop.models.towers import Tower
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import derive_seed
from filterloop.training.distributed.choice import start_strategy
from filterloop.training.distributed.protocol import Forward
from filterloop.training.distributed.units import recomputes_layers
from filterloop.training.optimizer import gathered_weights

if TYPE_CHECKING:
    from filterloop.media.vision import Vision


class TrainedModel(ABC):
    """Under a sharded strategy, all ranks must call each method together."""

    _peft_task: str

    def __init__(self, job: LearningJob, start: Checkpoint, device: torch.device, vision: "Vision | None") -> None:
        self._job = job
        self._start = start
        self._device = device
        self._vision = vision
        model = self._trained_model = self._with_adapter() if job.config.train.lora else self._without_adapter()
        # Only names are kept: FSDP moves each weight to the device before replacing it, and there it would stay, whole.
        self._trained_names = {name for name, weight in model.named_parameters() if weight.requires_grad}
        self.trained_bytes = sum(weight.nbytes for weight in self.trained.values())
        self._add_frozen_adapters(model)
        if recomputes_layers(job):
            checkpoint_layers(model)
            if family_of(start.model):
                # That also asks for the inputs' gradients, which would take the backward pass through a frozen tower.
                model.disable_input_require_grads()
        self.tower = self._prepare(model)
        self.strategy = start_strategy(job, model, device)
        self.model = self._hollow_twin() if self.strategy.shards_parameters else model
        """An ordinary model, which a rank can run by itself inside `gathered_parameters`."""

    @abstractmethod
    def _load(self, checkpoint: Checkpoint, dtype: str) -> Model:
        """Load the checkpoint as one plain model, with any adapter merged."""

    def _add_frozen_adapters(self, model: Model) -> None:  # noqa: B027
        """Add any frozen adapters. This is the last moment before the strategy takes the weights."""

    @property
    def trained(self) -> dict[str, Tensor]:
        """The trained weights as the strategy holds them, which may be in shards."""
        return {name: weight for name, weight in self._trained_model.named_parameters() if name in self._trained_names}

    def _without_adapter(self) -> Model:
        # Updates of 1e-6 vanish in bfloat16, so trained weights are always kept in float32.
        model = self._load(self._start, "float32").requires_grad_()
        if self._job.config.train.freeze_vision:
            for name, weight in model.named_parameters():
                weight.requires_grad_(not re.fullmatch(VISION_TOWER, name))
        return model

    def _with_adapter(self) -> Model:
        job, start, lora = self._job, self._start, self._job.config.train.lora
        assert lora is not None
        model = self._load(Checkpoint(model=start.model), job.runtime.dtype)
        if start.adapter:
            return load_adapter(model, start.adapter, is_trainable=True)
        torch.manual_seed(derive_seed(job.config.seed, job.round, "lora"))
        config = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=lora.modules,
            # vLLM applies an adapter to the language model alone.
            exclude_modules=VISION_SIDE if family_of(start.model) else None,
            task_type=self._peft_task,
        )
        try:
            return get_peft_model(model, config)
        except ValueError as error:
            raise BadInput(f"train.lora.modules: {error}") from error

    def _prepare(self, model: Model) -> Tower | None:
        tower = Tower(self._job, self._vision, model, self._device) if self._vision else None
        _turn_off_dropout(model)
        fuse_layers(model, self._job.runtime)
        speed_up_matmuls(model, self._job.runtime)
        settings, strategy = self._job.config.train, strategy_of(self._job.config.compute)
        # ZeRO-3 gathers weights in the hooks of a layer's parts. ZeRO-2's ranks exchange gradients as they arrive.
        if settings.share_prompt and not settings.lora and strategy != "zero3":
            use_dense_layers(model, self._job.runtime, self._device, in_order=strategy == "zero2")
        return tower

    def _hollow_twin(self) -> Model:
        """Return the model without its weights, and without the hooks by which a strategy waits for other ranks."""
        job = self._job
        twin = self._with_adapter() if job.config.train.lora else self._load(self._start, job.runtime.dtype)
        self._prepare(twin.requires_grad_(False))
        replace_weights(twin, {weight: torch.nn.Parameter(weight.to("meta"), False) for weight in twin.parameters()})
        move_buffers(twin, self._device)
        return twin

    @contextmanager
    def gathered_parameters(self) -> Iterator[None]:
        """Gather sharded parameters for the block. That is done once, since ranks decode different numbers of steps."""
        hollow = self.model.named_parameters() if self.strategy.shards_parameters else ()
        with standing_in(self.model, {weight: self.strategy.working_weight(name) for name, weight in hollow}):
            yield

    @contextmanager
    def training(self) -> Iterator[Forward]:
        self._trained_model.train()
        yield self.strategy.forward
        self._trained_model.eval()

    def weights_to_save(self) -> dict[str, Tensor]:
        """Gather the weights that `save` takes on the main rank. All ranks must call this."""
        weights = dict(self.model.named_parameters())
        if not self._job.config.train.lora:
            return gathered_weights(self.strategy, weights)
        # PEFT saves these two with an adapter that is on them.
        layers = filter(None, (self.model.get_input_embeddings(), self.model.get_output_embeddings()))
        ends = [weight for layer in layers for weight in layer.parameters()]
        names = [
            name
            for name, weight in weights.items()
            if name in self._trained_names or any(weight is end for end in ends)
        ]
        return gathered_weights(self.strategy, names)

    def save(self, weights: dict[str, Tensor], folder: Path, codec: PromptCodec) -> None:
        """Write the model. Unlike the other methods, one rank calls this by itself."""
        options = {"selected_adapters": [TRAINED_ADAPTER]} if self._job.config.train.lora else {}
        with standing_in(self.model, {self.model.get_parameter(name): whole for name, whole in weights.items()}):
            save_model(self.model, codec, folder, **options)


def _turn_off_dropout(model: Model) -> None:
    """With dropout, the policy that is trained would not be the one that was sampled."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)
