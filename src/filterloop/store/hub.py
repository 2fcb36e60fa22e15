"""Finding a model's files, in a folder or on the Hugging Face Hub."""

from functools import partial
from pathlib import Path

from filterloop.config.schema import Config
from filterloop.data.io.hub import with_hub_retries
from filterloop.errors import BadInput, RetryableError
from filterloop.records.checkpoints import Checkpoint
from filterloop.store.adapters import ADAPTER_CONFIG, named_base
from filterloop.store.gc.freed import require_weights

TINY_MODEL = "generated:tiny"
TINY_VIDEO_MODEL = "generated:tiny-video"
TINY_MODELS = (TINY_MODEL, TINY_VIDEO_MODEL)
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# Subfolders hold other exports of the model, but also further chat templates, such as the one for tools.
_IN_SUBFOLDERS = [f"*/*.{suffix}" for suffix in ("json", "txt", "model", "tiktoken", "py", "safetensors", "bin")]


def find_model(config: Config, *, weights: bool = True) -> Checkpoint:
    """With `weights` off, only what a tokenizer needs is downloaded."""
    find = partial(model_folder, trust_remote_code=config.trust_remote_code, weights=weights)
    folder, adapter = find(config.model, config.revision), None
    if (folder / ADAPTER_CONFIG).is_file():
        folder, adapter = find(*named_base(folder)), folder
    if not (folder / "config.json").is_file():
        raise BadInput(f"model: {folder} holds no config.json, so it is not a transformers model.")
    checkpoint = Checkpoint(model=folder, adapter=adapter)
    if weights:
        require_weights(checkpoint)
    return checkpoint


def model_folder(name: str, revision: str | None, *, trust_remote_code: bool, weights: bool = True) -> Path:
    if Path(name).is_absolute() or Path(name).is_dir():
        if not Path(name).is_dir():
            raise BadInput(f"model: there is no folder {name}.")
        return Path(name).absolute()
    # Imported late, since it takes a third of a second that a model in a folder need not wait.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    download = partial(snapshot_download, name, revision=revision, ignore_patterns=_IN_SUBFOLDERS)
    patterns = [*_SMALL_FILES, *(["*.py"] if trust_remote_code else [])]
    for kind in ("*.safetensors", "*.bin") if weights else (None,):
        try:
            wanted = [*patterns, kind] if kind else patterns
            with disable_progress_bars():
                folder = Path(str(with_hub_retries(name, partial(download, allow_patterns=wanted))))
        except RetryableError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise BadInput(
                f"model: {name!r} is not a folder, and the Hugging Face Hub did not give it ({cause}). "
                "Check the name; a private or gated model needs HF_TOKEN."
            ) from error
        if kind is None or any(folder.glob(kind)):
            return folder
    raise BadInput(f"model: {name} has no weights in safetensors or PyTorch format.")
