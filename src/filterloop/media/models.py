"""Tells from a model's files whether it takes images and video."""

import json
from pathlib import Path

from filterloop.errors import BadInput

FAMILIES = {"qwen2_vl": "Qwen2-VL", "qwen2_5_vl": "Qwen2.5-VL", "qwen3_vl": "Qwen3-VL (dense)", "smolvlm": "SmolVLM2"}
VERSION = 1
"""Part of the keys of stages and of the media cache: raise it whenever any pixel, fact or token changes."""
LIBRARIES = ("av", "pillow", "torchvision", "num2words")
VISION_TOWER = r"(.*\.)?(visual|vision_model)\.(?!.*merger).*"
VISION_SIDE = r"(.*\.)?(visual|vision_model|connector)\..*"
"""VISION_SIDE adds the merger to the tower. Both patterns match the whole name of a module or a weight."""

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def family_of(model: Path) -> str | None:
    """Return None for a text-only model."""
    try:
        kind = json.loads((model / "config.json").read_bytes()).get("model_type")
    except (OSError, ValueError):
        return None
    return str(kind) if kind in FAMILIES else None


def require_processor_files(model: Path) -> None:
    if not any((model / name).is_file() for name in _PROCESSOR_FILES):
        raise BadInput(
            f"{model} holds a vision-language model, but neither {' nor '.join(_PROCESSOR_FILES)}. Copy the "
            "processor's files there from the model that it was trained from, with any chat_template file."
        )
