"""A model's weights as vLLM takes them: under the checkpoint's names, with any adapter merged."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers.core_model_loading import revert_weight_conversion

from filterloop import heartbeat
from filterloop.kernels.layers.rounding import round_stochastically
from filterloop.models.loading import Model, inside_peft, standing_in

Weights = Iterable[tuple[str, Tensor]]
Gather = Callable[[Parameter], Tensor]
"""A gather function returns a parameter's unsharded value, on the device that is to merge it."""

_BYTES_IN_A_FILE = 2 << 30
_NUMBERED_LAYER = re.compile(r".*?\.\d+\.|.*")


def checkpoint_weights(
    model: Model, gather: Gather, dtype: str, *, text_only: bool = False, merges: bool = True
) -> Weights:
    """One layer at a time is in memory. With `text_only`, a multimodal model's towers are left out.

    An adapter is merged in, or without `merges` left out.

    transformers renames, stacks and splits weights as it loads them. That is undone here, as `save_pretrained` does.
    """
    plain = inside_peft(model)
    parts = [plain]
    if text_only and plain.config.get_text_config() is not plain.config:
        parts = [plain.get_decoder(), plain.get_output_embeddings()]
    wanted = {module for part in parts for module in part.modules()}
    merged = _merged_weights(plain, wanted, gather, dtype, merges=merges)
    for _, layer in groupby(merged, key=lambda weight: _NUMBERED_LAYER.findall(weight[0])[0]):
        heartbeat.beat()
        yield from revert_weight_conversion(plain, dict(layer)).items()


def _merged_weights(model: Model, wanted: set[Module], gather: Gather, dtype: str, *, merges: bool) -> Weights:
    compute_type: torch.dtype = getattr(torch, dtype)
    seen: set[Tensor] = set()

    def walk(module: Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
        if not merges and hasattr(module, "get_base_layer"):
            module = cast(Model, module).get_base_layer()
        is_adapted = hasattr(module, "get_base_layer")
        if is_adapted and module in wanted:
            yield from _merge(module, prefix, gather, compute_type)
        elif module in wanted:
            for name, weight in module.named_parameters(recurse=False):
                if weight not in seen:  # A checkpoint holds tied weights once.
                    seen.add(weight)
                    yield prefix + name, gather(weight).to(compute_type)
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:
                    yield prefix + name, buffer
        for name, child in () if is_adapted else module.named_children():
            yield from walk(child, f"{prefix}{name}.")

    return walk(model, "")


@torch.no_grad()
def _merge(layer: Model, prefix: str, gather: Gather, dtype: torch.dtype) -> Weights:
    """PEFT merges into float32 copies. It wraps stacked experts once for each of their weights."""
    wrappers = [module for module in layer.modules() if hasattr(module, "get_base_layer")]
    with standing_in(layer, {weight: gather(weight).to(torch.float32, copy=True) for weight in layer.parameters()}):
        for wrapper in wrappers:
            wrapper.merge()
            wrapper.merged_adapters.clear()
        merged = {name: weight.data for name, weight in layer.get_base_layer().state_dict(prefix=prefix).items()}
    if dtype == torch.float32:
        return merged.items()
    # A young adapter moves a weight by less than half a bit of bfloat16, so rounding to the nearest would undo it.
    return [(name, round_stochastically(weight, zlib.crc32(name.encode()))) for name, weight in merged.items()]


def write_weights(weights: Weights, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    held: dict[str, Tensor] = {}
    held_bytes = files = 0
    for name, weight in weights:
        if held_bytes >= _BYTES_IN_A_FILE:
            save_file(held, folder / f"{files:05d}.safetensors")
            held, held_bytes, files = {}, 0, files + 1
        held[name] = weight.detach().to("cpu", copy=True).contiguous()
        held_bytes += weight.nbytes
    save_file(held, folder / f"{files:05d}.safetensors")


class UnreadWeights(TorchDispatchMode):
    """Finds the weights that a loader never reads. vLLM silently skips some names that it does not know.

    Inside this context, hand the loader `watch(weights)`. Afterwards `names` holds the unread weights.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()
        self._owners: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()

    def watch(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        source = iter(weights)
        while True:
            # Gathering and merging are not the loader's doing.
            with _disable_current_modes():
                if not (following := next(source, None)):
                    return
                # The weight is copied, since the experts of a stack are views of one storage.
                name, weight = following[0], following[1].clone()
            self.names.add(name)
            self._owners[weight.untyped_storage()] = name
            yield name, weight

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in () if func.is_view else tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and (name := self._owners.get(tensor.untyped_storage())):
                self.names.discard(name)
        return func(*args, **(kwargs or {}))
