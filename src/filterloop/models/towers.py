"""A model's media inputs, decoded ahead, and a vision tower that runs once for each medium and caches if frozen."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from filterloop import heartbeat
from filterloop.files.hashing import digest_of
from filterloop.kernels.vision import positions_at
from filterloop.media.cache import Arrays, MediaCache
from filterloop.media.models import VERSION
from filterloop.models.loading import Model, inside_peft
from filterloop.records.jobs import RolloutJob
from filterloop.records.media import Medium, PromptMedium, View
from filterloop.records.samples import Prompt, Sample

if TYPE_CHECKING:
    from filterloop.media.vision import Vision

_LIBRARIES = ("av", "pillow", "torch", "torchvision", "transformers")
# These say how a checkpoint was saved or loaded, and differ between stages that have the same tower.
_INCIDENTAL_SETTINGS = ("dtype", "transformers_version", "_name_or_path")


@dataclass(frozen=True)
class Unread:
    """A placeholder for pixels. The model's Tower reads them during the forward pass, if it needs them at all."""

    media: Sequence[PromptMedium]


class MediaInputs:
    """What a transformers model needs, beside token ids, to see the media of some prompts."""

    def __init__(self, vision: "Vision", prompts: Sequence[Prompt], device: torch.device) -> None:
        self._vision = vision
        self._prompts = prompts
        self._device = device
        self._positions = [vision.positions(prompt.tokens, prompt.media) for prompt in prompts]

    def pixels(self, order: Sequence[int]) -> dict[str, Any]:
        """Return the pixel inputs for a batch that holds the prompts with these numbers, in this order."""
        media = [shown for number in order for shown in self._prompts[number].media]
        if not media:
            return {}
        if self._vision.is_read_by_towers:
            return {"pixel_values": Unread(media)}
        return {name: tensor.to(self._device) for name, tensor in self._vision.tensors(media).items()}

    def positions(self, numbers: Sequence[int], places: Tensor) -> Tensor:
        """Return the position ids for places[row], which count along prompt numbers[row] and into its completion."""
        rows = [
            positions_at(positions, row)
            for number, row in zip(numbers, places.tolist(), strict=True)
            if (positions := self._positions[number]) is not None
        ]
        return torch.from_numpy(np.stack(rows, axis=1)).to(self._device) if rows else places.to(self._device)


class Tower:
    """A medium's features are the inputs of the mergers, which may be trained while the tower is not.

    Media go through it one at a time, so that a medium's features do not depend on its batch.
    """

    def __init__(self, job: RolloutJob, vision: "Vision", model: Model, device: torch.device) -> None:
        """Take over the model's media inputs. Which of the model's weights are trained must be settled by now."""
        backbone = inside_peft(model).base_model
        self._vision = vision
        self._backbone = backbone
        self._device = device
        self._dtype = getattr(torch, job.runtime.dtype)
        self._module = backbone.get_submodule(vision.tower_name)
        self._cache = MediaCache(None)
        self._digest: str | None = None
        with self._without_mergers():
            self._is_trained = any(weight.requires_grad for weight in self._module.parameters())
            if (job.config.train.lora or job.config.train.freeze_vision) and not self._is_trained:
                self._cache = MediaCache.of(job.config, job.media)
                self._digest = digest_of(self._description())
        backbone.register_forward_pre_hook(self._replace_unread_media, with_kwargs=True)
        vision.is_read_by_towers = True

    def has_seen(self, medium: Medium, view: View) -> bool:
        """Whether the medium's features are cached, so that its pixels are not needed."""
        return self._cache.holds(self._key(medium, view))

    def _replace_unread_media(self, backbone: Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(unread := kwargs.get("pixel_values"), Unread):
            return None
        return args, kwargs | {"pixel_values": None, "mm_encoder_outputs": self._encode(unread.media)}

    def _encode(self, media: Sequence[PromptMedium]) -> dict[str, Any]:
        keys = [self._key(shown.medium, shown.view) for shown in media]
        mergers = self._mergers().values()
        merged = {
            key: [merger(part) for merger, part in zip(mergers, self._features(shown), strict=True)]
            for key, shown in dict(zip(keys, media, strict=True)).items()
        }
        return self._vision.encoder_outputs(media, [merged[key] for key in keys])

    def _features(self, shown: PromptMedium) -> Sequence[Tensor]:
        """Return one tensor for each merger."""
        heartbeat.beat()
        if self._digest is None:
            return self._run(shown)

        def as_bytes() -> Arrays:
            # NumPy has no bfloat16.
            return {"features": torch.stack(self._run(shown)).view(torch.uint8).cpu().numpy()}

        stored = self._cache.arrays(self._key(shown.medium, shown.view), as_bytes)["features"]
        # It is copied on a CPU too: NumPy's arrays are aligned by chance, which could move a matmul's last bits.
        return torch.from_numpy(stored).to(self._device, copy=True).view(self._dtype).unbind()

    def _run(self, shown: PromptMedium) -> list[Tensor]:
        pixels, *sizes = (tensor.to(self._device) for tensor in self._vision.tower_arguments(shown))
        with self._without_mergers():
            if self._is_trained:
                return self._vision.merger_inputs(self._module(pixels.to(self._module.dtype), *sizes))
            # It all runs in the compute dtype, so that a trainer, whose weights are float32, gets what inference does.
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                casts = {name: weight.to(self._dtype) for name, weight in self._module.named_parameters()}
                output = torch.func.functional_call(self._module, casts, (pixels.to(self._dtype), *sizes))
                return self._vision.merger_inputs(output)

    def _mergers(self) -> dict[str, Module]:
        return {name: self._backbone.get_submodule(name) for name in self._vision.merger_names}

    @contextmanager
    def _without_mergers(self) -> Iterator[None]:
        """Qwen's mergers are inside its tower, which then gives their inputs in place of their outputs."""
        mergers = self._mergers()
        try:
            for name in mergers:
                self._backbone.set_submodule(name, self._vision.merger_stand_in())
            yield
        finally:
            for name, merger in mergers.items():
                self._backbone.set_submodule(name, merger)

    def _key(self, medium: Medium, view: View) -> tuple[object, ...]:
        facts = medium.known
        return self._digest, medium.kind, facts.digest, facts.first_frame, view.height, view.width, view.indices

    def _description(self) -> list[object]:
        """Return all that decides the features, beside the medium."""
        config, processor = self._module.config, self._vision.processor
        weights = dict(self._module.named_parameters())
        with ThreadPoolExecutor(torch.get_num_threads()) as hashers:
            digests = dict(zip(weights, hashers.map(self._weight_digest, weights.values()), strict=True))
        return [
            VERSION,
            {name: version(name) for name in _LIBRARIES},
            _hardware(self._device),
            str(self._dtype),
            [processor.image_processor.to_json_string(), processor.video_processor.to_json_string()],
            {name: value for name, value in config.to_dict().items() if name not in _INCIDENTAL_SETTINGS},
            config._attn_implementation,
            digests,
        ]

    def _weight_digest(self, weight: Tensor) -> str:
        as_bytes = weight.detach().to("cpu", self._dtype).flatten().view(torch.uint8)
        return hashlib.sha256(as_bytes.numpy().data).hexdigest()


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability()
    return str(torch.get_device_module(device).get_device_name(device))


def expect_samples(vision: "Vision", tower: Tower | None, lots: Mapping[Hashable, Iterable[Sample]]) -> None:
    """Start decoding the samples' media. `tower` is None for an engine that runs its own, and so needs all pixels."""

    def wanted(samples: Iterable[Sample]) -> Iterator[tuple[Medium, View]]:
        for sample in samples:
            for medium, view in zip(sample.media, vision.budget.views(sample.media), strict=True):
                if not (tower and tower.has_seen(medium, view)):
                    yield medium, view

    vision.library.ahead.expect({name: wanted(samples) for name, samples in lots.items()})
