"""The model that is being trained, and the reference that its KL is measured against."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor

from filterloop.data.prompts import PromptCodec
from filterloop.engines.fused_layers import fuse_layers
from filterloop.engines.models import Model, load_base, load_merged
from filterloop.engines.towers import Tower
from filterloop.errors import BadInput
from filterloop.files import flush
from filterloop.media.models import VISION_SIDE, VISION_TOWER, family_of
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import derive_seed
from filterloop.training.logprobs import checkpoint_layers, prepare_for_logprobs

if TYPE_CHECKING:
    from filterloop.media.vision import Vision

_REFERENCE = "reference"


class Policy:
    def __init__(self, job: LearningJob, device: torch.device, vision: "Vision | None" = None) -> None:
        self._job = job
        settings = job.config.train
        self.model = self._with_adapter() if settings.lora else self._whole()
        self.tower = Tower(job, vision, self.model, device) if vision else None
        self.model.to(device)
        _turn_off_dropout(self.model)
        fuse_layers(self.model, job.runtime)
        if settings.gradient_checkpointing is True or (settings.gradient_checkpointing and device.type != "cpu"):
            checkpoint_layers(self.model)
            if family_of(job.checkpoint.model):
                # That also asks for the inputs' gradients, which would take the backward pass through a frozen tower.
                self.model.disable_input_require_grads()
        self.trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self._reference_model: Model | None = None
        self._reference_adapter: dict[str, Tensor] | None = None
        if settings.loss.kl_weight and not settings.lora:
            self._reference_model = load_merged(job, job.reference, job.runtime.dtype).requires_grad_(False)
            prepare_for_logprobs(self._reference_model, settings.temperature)
            if vision:
                Tower(job, vision, self._reference_model, device)
            fuse_layers(self._reference_model.to(device), job.runtime)
        elif settings.loss.kl_weight and job.reference.adapter:
            self._reference_adapter = self._read_adapter(job.reference.adapter)

    def _whole(self) -> Model:
        # Updates of 1e-6 vanish in bfloat16, so trained weights are always kept in float32.
        model = load_merged(self._job, self._job.checkpoint, "float32").requires_grad_()
        if self._job.config.train.freeze_vision:
            for name, weight in model.named_parameters():
                weight.requires_grad_(not re.fullmatch(VISION_TOWER, name))
        prepare_for_logprobs(model, self._job.config.train.temperature)
        return model

    def _with_adapter(self) -> Model:
        job, lora = self._job, self._job.config.train.lora
        assert lora is not None
        model = load_base(job, job.checkpoint, job.runtime.dtype)
        prepare_for_logprobs(model, job.config.train.temperature)
        if job.checkpoint.adapter:
            return PeftModel.from_pretrained(model, job.checkpoint.adapter, is_trainable=True)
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

    def _read_adapter(self, folder: Path) -> dict[str, Tensor]:
        """Another adapter's weights, under the names of the trained ones."""
        self.model.load_adapter(folder, _REFERENCE)
        loaded = dict(self.model.named_parameters())
        weights = {name: loaded[name.replace(".default", f".{_REFERENCE}")].data for name in self.trained}
        self.model.delete_adapter(_REFERENCE)
        for weight in self.trained.values():
            weight.requires_grad_()
        return weights

    @contextmanager
    def reference(self) -> Iterator[Model]:
        """With LoRA the reference shares the frozen weights, and only the adapter is swapped or switched off."""
        if self._reference_model is not None:
            yield self._reference_model
        elif self._reference_adapter is None:
            with self.model.disable_adapter():
                yield self.model
        else:
            self._swap_adapters(self._reference_adapter)
            try:
                yield self.model
            finally:
                self._swap_adapters(self._reference_adapter)

    def _swap_adapters(self, other: dict[str, Tensor]) -> None:
        for name, weight in self.trained.items():
            weight.data, other[name] = other[name], weight.data

    def merged_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights of the equivalent plain model. Adapters are merged into copies, one at a time."""
        plain = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        for name, weight in plain.named_parameters():
            owner, base_layer, kind = name.partition(".base_layer.")
            if ".lora_" in name:
                continue
            layer = plain.get_submodule(owner) if base_layer else None
            if isinstance(layer, LoraLayer) and kind == "weight":
                with torch.no_grad():
                    merged = (weight + layer.get_delta_weight("default")).to(weight.dtype)
                yield f"{owner}.{kind}", merged
            else:
                yield name.replace(".base_layer.", "."), weight.data

    def save(self, folder: Path, codec: PromptCodec) -> None:
        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            self.model.save_pretrained(partial)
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
