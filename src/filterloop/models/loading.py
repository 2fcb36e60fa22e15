"""Loading a checkpoint as a transformers model, putting it on a device, and saving it."""

import importlib
import json
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import accelerate.utils.other
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from filterloop.data.prompts.codec import PromptCodec
from filterloop.devices import ACCELERATORS
from filterloop.errors import BadInput
from filterloop.files import flush
from filterloop.media.models import family_of
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import MergeJob, RolloutJob, Runtime

T = TypeVar("T")
Model = Any
"""A transformers model, or a PEFT model around one."""
TRAINED_ADAPTER = "default"
"""PEFT's name for the adapter that training changes."""


def load_base(job: RolloutJob | MergeJob, checkpoint: Checkpoint, dtype: str) -> Model:
    """Load the checkpoint's model without its adapter."""
    folder = checkpoint.model
    model, missing = load_weights(language_model_class(folder), folder, dtype, job.config.trust_remote_code)
    require_weights(folder, missing)
    return model


def language_model_class(folder: Path) -> Any:
    return AutoModelForImageTextToText if family_of(folder) else AutoModelForCausalLM


def model_type_of(folder: Path) -> str:
    return str(json.loads((folder / "config.json").read_bytes()).get("model_type"))


def is_quantized(folder: Path) -> bool:
    return bool(json.loads((folder / "config.json").read_bytes()).get("quantization_config"))


def load_weights(
    kind: Any, folder: Path, dtype: str, trust_remote_code: bool, **options: Any
) -> tuple[Model, set[str]]:
    """Return the model, and the names of the weights that the folder lacks, which are random."""
    try:
        model, loading = kind.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            # Otherwise each switch between training and sampling would replace layers by code from the Hub.
            use_kernels=False,
            **options,
        )
    except (ValueError, ImportError) as error:  # a quantized model needs its method's library
        raise BadInput(f"Cannot load {folder} as a language model: {error}") from error
    return model.eval(), set(loading["missing_keys"])


def require_weights(folder: Path, missing: set[str]) -> None:
    if missing:
        raise BadInput(f"{folder} lacks {len(missing)} of its model's weights, such as {min(missing)}.")


def name_backbone(model: Model) -> None:
    """Make `base_model` the model without its output layer. Llama 4's text model names a part that it lacks."""
    if model.base_model is not model:
        return
    embeddings = model.get_input_embeddings()
    for name, part in model.named_children():
        if part is not embeddings and embeddings in part.modules():
            model.base_model_prefix = name
            return
    raise BadInput(f"{type(model).__name__} cannot be trained: it has no backbone that runs without its output layer.")


def load_merged(job: RolloutJob | MergeJob, checkpoint: Checkpoint, dtype: str) -> Model:
    """Load the checkpoint as one plain model, with any adapter merged."""
    return with_adapter(load_base(job, checkpoint, dtype), checkpoint.adapter, merges=True)


def with_adapter(model: Model, adapter: Path | None, *, merges: bool = False) -> Model:
    """Apply an adapter. Without `merges`, it is not merged into bfloat16 or quantized weights, which would lose it."""
    if adapter is None:
        return model
    is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    adapted = load_adapter(model, adapter)
    if not (is_exact or merges):
        return adapted.get_base_model()
    if adapts_tied_ends(model):
        # Merged into the tensor that they share, the change to one end would reach the other.
        for layer in model.get_output_embeddings().modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


def load_adapter(model: Model, adapter: Path, *, is_trainable: bool = False) -> Model:
    """Return the PEFT model. By itself, PEFT skips weights that match no layer, and leaves their layers unadapted."""
    from peft import PeftModel

    renames = dict(getattr(model, "_checkpoint_conversion_mapping", None) or {})
    if not hasattr(model.base_model, "language_model"):
        # The adapter may have been trained on the whole of a multimodal model, of which this is the language model.
        renames[r"^model\.language_model\."] = "model."
    options = {"is_trainable": is_trainable, "torch_device": "cpu", "key_mapping": renames}
    adapted = PeftModel.from_pretrained(model, adapter, **options)
    if adapted.active_peft_config.is_prompt_learning:
        raise BadInput(f"{adapter} holds a learnt prompt. Only adapters that change weights, such as LoRA, work.")
    # Only this call tells which weights were skipped.
    loading = adapted.load_adapter(adapter, adapted.active_adapter, **options)
    if unused := loading.unexpected_keys:
        raise BadInput(
            f"{len(unused)} weights of the adapter {adapter} match no layer of {type(model).__name__}, such as "
            f"{min(unused)}. Merge it into the model that it was trained on, and name the result in `model`."
        )
    return adapted


def adapts_tied_ends(model: Model) -> bool:
    """Whether an adapter wraps the embeddings or the output layer, which the plain model has as one tensor."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    is_tied = any(getattr(one, "tie_word_embeddings", False) for one in (model.config, model.config.get_text_config()))
    return (
        is_tied and ends[1] is not None and any(isinstance(end, BaseTunerLayer | ModulesToSaveWrapper) for end in ends)
    )


def inside_peft(model: Model) -> Model:
    """Return the transformers model inside a PEFT model, with the adapter's layers still in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def autocast(runtime: Runtime, *, keeps_casts: bool = True) -> AbstractContextManager[object]:
    """Compute in the runtime's dtype, whatever the weights' is. Cached casts take as much memory as a model's copy."""
    enabled = runtime.dtype == "bfloat16"
    return torch.autocast(runtime.device, torch.bfloat16, enabled, cache_enabled=None if keeps_casts else False)


def device_of(runtime: Runtime, index: int | None = None) -> torch.device:
    """Call this before any other use of the device, which torch may not know yet. An `index` makes it current."""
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


def release_cached_memory(runtime: Runtime) -> None:
    """torch keeps the device memory that it has freed, and vLLM allocates past torch."""
    if runtime.device != "cpu":
        torch.get_device_module(runtime.device).empty_cache()


def move_buffers(model: Model, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def replace_weights(model: Model, others: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Replace parameter objects by those in `others`. Tied parameters stay tied."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in others:
                setattr(module, name, others[weight])


@contextmanager
def standing_in(model: Model, values: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """Let these values stand in for some of the model's weights during the block. The weights are not touched.

    Giving a parameter data of another type would silently drop the hook by which DDP exchanges its gradient.
    """
    others = {weight: torch.nn.Parameter(value.detach(), False) for weight, value in values.items()}
    try:
        replace_weights(model, dict(others))
        yield
    finally:
        replace_weights(model, {other: weight for weight, other in others.items()})


def save_weights(model: Model, folder: Path, **options: object) -> None:
    """`options` are for `save_pretrained`."""
    # accelerate would import all of DeepSpeed to ask whether the model is its engine. Unless it is loaded, none exists.
    accelerate.utils.other.is_deepspeed_available = lambda: "deepspeed" in sys.modules
    model.save_pretrained(folder, **options)


def save_model(model: Model, codec: PromptCodec, folder: Path, **options: object) -> None:
    """Save the model and its tokenizer atomically. `options` are for `save_pretrained`."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        save_weights(model, partial, **options)
        codec.save(partial)
        for file in filter(Path.is_file, partial.rglob("*")):
            flush(file)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def all_gather_object(value: T) -> list[T]:
    """Gather a value from every rank, for code that has no `Ranks`. The process group must have been started."""
    gathered = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, value)
    return gathered
