"""Loading a checkpoint as a transformers model."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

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
