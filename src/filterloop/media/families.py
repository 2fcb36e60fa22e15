"""Loads the processor and the `Vision` for a vision-language model."""

from pathlib import Path

from transformers import AutoConfig, AutoProcessor

from filterloop.config.schema import RolloutSpec
from filterloop.errors import BadInput
from filterloop.media.cache import MediaCache
from filterloop.media.library import MediaLibrary
from filterloop.media.models import require_processor_files
from filterloop.media.qwen import Qwen2, Qwen3, Qwen25
from filterloop.media.smolvlm import SmolVlm
from filterloop.media.vision import Vision
from filterloop.records.media import MediaAccess

_VISIONS: dict[str, type[Vision]] = {"qwen2_vl": Qwen2, "qwen2_5_vl": Qwen25, "qwen3_vl": Qwen3, "smolvlm": SmolVlm}


def load_vision(model: Path, config: RolloutSpec, access: MediaAccess) -> Vision:
    require_processor_files(model)
    try:
        processor = AutoProcessor.from_pretrained(model, trust_remote_code=config.trust_remote_code)
        model_config = AutoConfig.from_pretrained(model, trust_remote_code=config.trust_remote_code)
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"Cannot load the processor in {model}: {error}") from error
    if not hasattr(processor, "image_processor"):
        raise BadInput(f"The processor files in {model} describe no image processor.")
    library = MediaLibrary(config.data.media_folders(), access.bundle, MediaCache.of(config, access))
    return _VISIONS[model_config.model_type](processor, model_config.to_dict(), config.media, library)
