"""The model that is being trained, and the reference that its KL is measured against."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor

from filterloop.data.prompts import PromptCodec
from filterloop.engines.fused_layers import fuse_layers
from filterloop.engines.models import Model, load_base, load_merged, move_buffers, replace_weights, standing_in
from filterloop.engines.towers import Tower
from filterloop.errors import BadInput
from filterloop.files import flush
from filterloop.media.models import VISION_SIDE, VISION_TOWER, family_of
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import derive_seed
from filterloop.training.logprobs import checkpoint_layers, prepare_for_logprobs
from filterloop.training.optimizer import gathered_weights
from filterloop.training.strategies.choice import start_strategy
from filterloop.training.strategies.protocol import Forward
from filterloop.training.strategies.units import recomputes_layers

if TYPE_CHECKING:
    from filterloop.media.vision import Vision

# PEFT's names for the adapters.
_TRAINED, _REFERENCE = "default", "reference"


class Policy:
    """Under a sharded strategy, all ranks must call each method together."""

    def __init__(self, job: LearningJob, device: torch.device, vision: "Vision | None" = None) -> None:
        self._job = job
        self._device = device
        self._vision = vision
        settings = job.config.train
        model = self._trained_model = self._with_adapter() if settings.lora else self._without_adapter()
        # Not the weights: FSDP moves each to the device before it replaces it, and there it would stay, whole.
        self._trained_names = {name for name, weight in model.named_parameters() if weight.requires_grad}
        self.trained_bytes = sum(weight.nbytes for weight in self.trained.values())
        if settings.loss.kl_weight and settings.lora and job.reference.adapter:
            model.load_adapter(job.reference.adapter, _REFERENCE, torch_device="cpu")
            self._mark_trained_weights()
        self.tower = self._prepare(model)
        if recomputes_layers(job):
            checkpoint_layers(model)
            if family_of(job.checkpoint.model):
                # That also asks for the inputs' gradients, which would take the backward pass through a frozen tower.
                model.disable_input_require_grads()
        self.strategy = start_strategy(job, model, device)
        self.model = self._hollow_twin() if self.strategy.divides_weights else model
        """An ordinary model, which a rank can run by itself inside `whole`."""
        self._reference: Forward | None = None
        if settings.loss.kl_weight and not settings.lora:
            reference = self._load(job.reference, job.runtime.dtype).requires_grad_(False)
            self._prepare(reference)
            self._reference = self.strategy.place_frozen(reference)

    @property
    def trained(self) -> dict[str, Tensor]:
        """As the strategy holds them, which may be in part."""
        return {name: weight for name, weight in self._trained_model.named_parameters() if name in self._trained_names}

    def _load(self, checkpoint: Checkpoint, dtype: str) -> Model:
        model = load_merged(self._job, checkpoint, dtype)
        prepare_for_logprobs(model, self._job.config.train.temperature)
        return model

    def _without_adapter(self) -> Model:
        # Updates of 1e-6 vanish in bfloat16, so trained weights are always kept in float32.
        model = self._load(self._job.checkpoint, "float32").requires_grad_()
        if self._job.config.train.freeze_vision:
            for name, weight in model.named_parameters():
                weight.requires_grad_(not re.fullmatch(VISION_TOWER, name))
        return model

    def _with_adapter(self) -> Model:
        job, lora = self._job, self._job.config.train.lora
        assert lora is not None
        model = load_base(job, job.checkpoint, job.runtime.dtype)
        prepare_for_logprobs(model, job.config.train.temperature)
        if job.checkpoint.adapter:
            return PeftModel.from_pretrained(model, job.checkpoint.adapter, is_trainable=True, torch_device="cpu")
        torch.manual_seed(derive_seed(job.config.seed, job.round, "lora"))
        config = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=lora.modules,
            # vLLM applies an adapter to the language model alone.
            exclude_modules=VISION_SIDE if family_of(job.checkpoint.model) else None,
            task_type="CAUSAL_LM",
        )
        try:
            return get_peft_model(model, config)
        except ValueError as error:
            raise BadInput(f"train.lora.modules: {error}") from error

    def _prepare(self, model: Model) -> Tower | None:
        tower = Tower(self._job, self._vision, model, self._device) if self._vision else None
        _turn_off_dropout(model)
        fuse_layers(model, self._job.runtime)
        return tower

    def _hollow_twin(self) -> Model:
        """The model without its weights, and without the hooks by which a strategy would wait for other ranks."""
        job = self._job
        twin = self._with_adapter() if job.config.train.lora else self._load(job.checkpoint, job.runtime.dtype)
        self._prepare(twin.requires_grad_(False))
        replace_weights(twin, {weight: torch.nn.Parameter(weight.to("meta"), False) for weight in twin.parameters()})
        move_buffers(twin, self._device)
        return twin

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Divided weights are gathered once, since ranks decode for different numbers of steps."""
        hollow = self.model.named_parameters() if self.strategy.divides_weights else ()
        with standing_in(self.model, {weight: self.strategy.working_weight(name) for name, weight in hollow}):
            yield

    @contextmanager
    def training(self) -> Iterator[Forward]:
        self._trained_model.train()
        yield self.strategy.forward
        self._trained_model.eval()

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
                afterwards.callback(model.set_adapter, _TRAINED)
                model.set_adapter(_REFERENCE)
            else:
                afterwards.enter_context(model.disable_adapter())
            self._mark_trained_weights()
            yield self.strategy.forward

    def _mark_trained_weights(self) -> None:
        """PEFT changes the marks with the adapter, and FSDP goes by those that it finds in its first pass."""
        for name, weight in self._trained_model.named_parameters():
            weight.requires_grad_(name in self._trained_names)

    def merged_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights of the equivalent plain model. Adapters are merged into copies, one at a time."""
        names = {weight: name for name, weight in self.model.named_parameters()}
        plain = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        for name, weight in list(plain.named_parameters()):
            owner, base_layer, kind = name.partition(".base_layer.")
            if ".lora_" in name:
                continue
            whole = self.strategy.working_weight(names[weight])
            layer = plain.get_submodule(owner) if base_layer else None
            if isinstance(layer, LoraLayer) and kind == "weight":
                adapter = [part for part in layer.parameters() if names[part] in self._trained_names]
                with standing_in(layer, {part: self.strategy.read(names[part], "weight") for part in adapter}):
                    whole = (whole + layer.get_delta_weight(_TRAINED)).to(whole.dtype)
            yield name.replace(".base_layer.", "."), whole

    def weights_to_save(self) -> dict[str, Tensor]:
        """For `save`, on the first rank."""
        weights = dict(self.model.named_parameters())
        if not self._job.config.train.lora:
            return gathered_weights(self.strategy, weights)
        # PEFT saves these two with an adapter that is on them.
        ends = [*self.model.get_input_embeddings().parameters(), *self.model.get_output_embeddings().parameters()]
        names = [
            name
            for name, weight in weights.items()
            if name in self._trained_names or any(weight is end for end in ends)
        ]
        return gathered_weights(self.strategy, names)

    def save(self, weights: dict[str, Tensor], folder: Path, codec: PromptCodec) -> None:
        """One rank does this by itself."""
        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        options = {"selected_adapters": [_TRAINED]} if self._job.config.train.lora else {}
        try:
            with standing_in(self.model, {self.model.get_parameter(name): whole for name, whole in weights.items()}):
                self.model.save_pretrained(partial, **options)
            codec.save(partial)
            for file in filter(Path.is_file, partial.rglob("*")):
                flush(file)
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _turn_off_dropout(model: Model) -> None:
    """With dropout, the policy that is trained would not be the one that was sampled."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)
