"""Loading a checkpoint as a transformers model, and putting it on a device."""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from filterloop.devices import ACCELERATORS
from filterloop.errors import BadInput
from filterloop.media.models import family_of
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import RolloutJob, Runtime

Model = Any
"""A transformers model, or a PEFT model around one."""


def load_base(job: RolloutJob, checkpoint: Checkpoint, dtype: str) -> Model:
    """The checkpoint's model, without its adapter."""
    kind = AutoModelForImageTextToText if family_of(checkpoint.model) else AutoModelForCausalLM
    try:
        model, loading = kind.from_pretrained(
            checkpoint.model,
            dtype=getattr(torch, dtype),
            trust_remote_code=job.config.trust_remote_code,
            output_loading_info=True,
            # Otherwise each switch between training and sampling would replace layers by code from the Hub.
            use_kernels=False,
        )
    except ValueError as error:
        raise BadInput(f"Cannot load {checkpoint.model} as a language model: {error}") from error
    if missing := sorted(loading["missing_keys"]):
        raise BadInput(f"{checkpoint.model} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    return model.eval()


def load_merged(job: RolloutJob, checkpoint: Checkpoint, dtype: str) -> Model:
    """The checkpoint as one plain model."""
    model = load_base(job, checkpoint, dtype)
    if checkpoint.adapter is None:
        return model
    from peft import PeftModel

    return PeftModel.from_pretrained(model, checkpoint.adapter).merge_and_unload()


def autocast(runtime: Runtime) -> AbstractContextManager[object]:
    """Compute in the runtime's type, whatever type the weights are kept in."""
    return torch.autocast(runtime.device, torch.bfloat16, enabled=runtime.dtype == "bfloat16")


def device_of(runtime: Runtime, index: int | None = None) -> torch.device:
    """Call before any other use of the device, which torch may not know yet. One with an index becomes the current."""
    if runtime.device not in ACCELERATORS:
        return torch.device(runtime.device)
    if plugin := ACCELERATORS[runtime.device].torch_plugin:
        try:
            importlib.import_module(plugin)
        except ImportError as error:
            raise BadInput(f"compute.device is {runtime.device}, which needs {plugin}: {error}") from error
    if index is None:
        return torch.device(runtime.device)
    torch.get_device_module(runtime.device).set_device(index)
    return torch.device(runtime.device, index)


def move_buffers(model: Model, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def replace_weights(model: Model, others: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Whole parameters are replaced, and tied ones stay tied."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in others:
                setattr(module, name, others[weight])


@contextmanager
def standing_in(model: Model, values: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """The model has these values for those of its weights, which are not touched.

    Giving a parameter data of another type would silently drop the hook by which DDP exchanges its gradient.
    """
    others = {weight: torch.nn.Parameter(value.detach(), False) for weight, value in values.items()}
    try:
        replace_weights(model, dict(others))
        yield
    finally:
        replace_weights(model, {other: weight for weight, other in others.items()})
