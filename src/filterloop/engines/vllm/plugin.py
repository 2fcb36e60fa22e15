"""What runs inside vLLM's workers, which are processes of their own under tensor parallelism."""

import copy
from typing import Any

from torch.nn import Module
from vllm.model_executor.model_loader import BaseModelLoader, get_model_loader, register_model_loader

_LOAD_FORMAT = "filterloop"


def loading_weights_from(folder: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Change the arguments of `LLM` so that its weights come from this folder, and all else from its `model`."""
    own = {"load_format": arguments.get("load_format", "auto"), "extra": arguments.get("model_loader_extra_config", {})}
    return arguments | {"load_format": _LOAD_FORMAT, "model_loader_extra_config": own | {"folder": folder}}


@register_model_loader(_LOAD_FORMAT)
class _FolderLoader(BaseModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        given, inner = load_config.model_loader_extra_config, copy.copy(load_config)
        inner.load_format, inner.model_loader_extra_config = given["load_format"], given["extra"]
        self._folder = given["folder"]
        self._loader = get_model_loader(inner)

    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: Module, model_config: Any) -> None:
        redirected = copy.copy(model_config)
        redirected.model = self._folder
        self._loader.load_weights(model, redirected)


class WorkerExtension:
    """vLLM mixes this into each worker. Importing it there also registers the loader."""

    model_runner: Any

    def unused_adapter_modules(self, adapter_id: int) -> list[str]:
        """Return the adapter's modules that match no layer of the model, which vLLM silently skips."""
        manager = self.model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(adapter_id)
        used = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        return [name for name, weights in adapter.loras.items() if id(weights) not in used]
