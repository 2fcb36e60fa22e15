"""The worker that rewrites weights for `export`: it folds an adapter into its base model, or changes their type."""

from collections.abc import Iterable

import torch
from safetensors.torch import load_file, save_file

from filterloop.errors import BadInput
from filterloop.models.loading import Model, is_quantized, load_merged, save_weights
from filterloop.records.jobs import JobFolder, MergeJob

_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def run(job: MergeJob, folder: JobFolder) -> None:
    if job.checkpoint.adapter and not job.merges:
        _cast_adapter(job)
        return
    if job.dtype and is_quantized(job.checkpoint.model):
        raise BadInput("--dtype: the model is quantized, so its weights keep their type. Leave the option out.")
    # A merge in bfloat16 would round the change to each weight, and then the sum.
    model = load_merged(job, job.checkpoint, job.dtype if job.dtype and not job.checkpoint.adapter else "float32")
    if job.dtype:
        _cast(model, getattr(torch, job.dtype))
        _require_finite(model.parameters(), job.dtype)
    save_weights(model, job.output)


def _cast(model: Model, dtype: torch.dtype) -> None:
    """Change the type as loading would. An architecture may keep some weights in float32, such as a router's bias."""
    kept = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if weight.is_floating_point() and not any(part in name for part in kept):
            weight.data = weight.data.to(dtype)
    # Loaders read each part's type from that part's config.
    for config in (model.config, *filter(None, (getattr(model.config, name) for name in model.config.sub_configs))):
        config.dtype = dtype


def _cast_adapter(job: MergeJob) -> None:
    """The adapter's files have been copied to the output."""
    assert job.dtype
    if not (file := job.output / _ADAPTER_WEIGHTS).exists():
        raise BadInput(f"--dtype: the adapter has no {_ADAPTER_WEIGHTS}. Add --merge, or leave the option out.")
    dtype = getattr(torch, job.dtype)
    weights = {name: one.to(dtype) if one.is_floating_point() else one for name, one in load_file(file).items()}
    _require_finite(weights.values(), job.dtype)
    save_file(weights, cast := file.with_suffix(".cast"), metadata={"format": "pt"})
    cast.replace(file)


def _require_finite(weights: Iterable[torch.Tensor], dtype: str) -> None:
    if dtype == "float16" and any(weight.isinf().any() for weight in weights):
        raise BadInput("--dtype: some weights are too large for float16. Use bfloat16.")
