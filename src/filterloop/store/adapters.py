"""A LoRA adapter names its base model by absolute path, which is true on one machine until a folder moves."""

import json
from pathlib import Path
from typing import Any

from filterloop.errors import BadInput
from filterloop.files import write_text

ADAPTER_CONFIG = "adapter_config.json"
_BASE = "base_model_name_or_path"


def portable_settings(config_file: Path) -> Any:
    """Return an adapter's config without what differs between equal adapters: base path and module order."""
    settings = json.loads(config_file.read_bytes())
    modules = settings.get("target_modules")
    return settings | {_BASE: None, "target_modules": sorted(modules) if isinstance(modules, list) else modules}


def base_of(folder: Path) -> str | None:
    """Return the adapter's base model, or None if the folder holds no adapter."""
    try:
        return str(json.loads((folder / ADAPTER_CONFIG).read_bytes())[_BASE])
    except (OSError, ValueError, KeyError):
        return None


def named_base(folder: Path) -> tuple[str, str | None]:
    """Return the base model and revision that a user's adapter names."""
    try:
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"model: cannot read {folder / ADAPTER_CONFIG}: {error}") from None
    if not (isinstance(settings, dict) and isinstance(base := settings.get(_BASE), str) and base):
        raise BadInput(f"model: {folder / ADAPTER_CONFIG} names no base model. Put its folder or name in {_BASE}.")
    return base, settings.get("revision")


def set_base(folder: Path, base: Path | str, **others: Any) -> None:
    settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    write_text(folder / ADAPTER_CONFIG, json.dumps(settings | {_BASE: str(base)} | others, indent=2))
