"""Copies of a model that need nothing of the store, and share no file with it."""

import json
import re
import shutil
from pathlib import Path

from filterloop.files import write_text
from filterloop.store.adapters import ADAPTER_CONFIG, set_base
from filterloop.store.digests import MODEL_SUFFIXES

_MODEL_CONFIGS = ("config.json", "generation_config.json", ADAPTER_CONFIG)
_TRAINER_FILES = re.compile(r"trainer_state\.json|(training_args|optimizer|scheduler).*\.bin")

_WEIGHTS = re.compile(r".*\.(safetensors|bin)(\.index\.json)?")
_LICENCE = re.compile(r"(licen[cs]e|notice)\b.*", re.IGNORECASE)
_HUB_FOLDER = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")


def copy_model(folder: Path, target: Path) -> None:
    _copy(_model_files(folder), folder, target)


def add_tokenizer(folder: Path, target: Path) -> None:
    """Copy the tokenizer, processor and chat templates, all from one folder so that they agree."""
    if not (target / "tokenizer_config.json").exists():
        files = [file for file in _model_files(folder) if not _WEIGHTS.fullmatch(file.name)]
        _copy([file for file in files if file.name not in _MODEL_CONFIGS], folder, target)


def set_chat_template(target: Path, template: str) -> None:
    write_text(target / "chat_template.jinja", template)
    # An older processor's own would win over it.
    (target / "chat_template.json").unlink(missing_ok=True)
    for file in filter(Path.exists, (target / "tokenizer_config.json", target / "processor_config.json")):
        if (settings := json.loads(file.read_bytes())).pop("chat_template", None):
            write_text(file, json.dumps(settings, indent=2))


def name_base(adapter: Path, base: Path) -> str:
    """A model in Hugging Face's cache gets its name on the Hub, which holds on any machine. Return the name."""
    on_hub = _HUB_FOLDER.fullmatch(base.as_posix())
    name = hub_name(base) or str(base)
    set_base(adapter, name, revision=on_hub["commit"] if on_hub else None)
    return name


def hub_name(folder: Path) -> str | None:
    on_hub = _HUB_FOLDER.fullmatch(folder.as_posix())
    return on_hub["name"].replace("--", "/") if on_hub else None


def is_from_the_hub(folder: Path) -> bool:
    return bool(_HUB_FOLDER.fullmatch(folder.as_posix()))


def _model_files(folder: Path) -> list[Path]:
    files = [file for file in (*folder.iterdir(), *folder.glob("additional_chat_templates/*")) if file.is_file()]
    has_safetensors = any(file.suffix == ".safetensors" for file in files)
    return [
        file
        for file in files
        if (file.suffix in MODEL_SUFFIXES or _LICENCE.fullmatch(file.name))
        and not _TRAINER_FILES.fullmatch(file.name)
        and not (has_safetensors and file.name.startswith("pytorch_model"))
    ]


def _copy(files: list[Path], folder: Path, target: Path) -> None:
    for file in files:
        (copy := target / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
