"""What a model's files say about lengths. This imports no transformers, so the orchestrator can ask too."""

import json
from pathlib import Path
from typing import Any

from filterloop.config.task import PromptConfig
from filterloop.errors import BadInput

_MARKS_OF_REASONING = ("<think>", "<|channel|>analysis")


def context_tokens(model: Path) -> int | None:
    config = text_config(model)
    return config.get("max_position_embeddings") or config.get("n_positions")


def text_config(model: Path) -> dict[str, Any]:
    config = read_json(model / "config.json")
    return config | (config.get("text_config") or {})


def reasons_first(model: Path, prompt: PromptConfig) -> bool:
    """Whether the chat template is that of a reasoning model, and thinking is not turned off."""
    if prompt.chat is False or prompt.chat_template_args.get("enable_thinking") is False:
        return False
    file = model / "chat_template.jinja"
    template = prompt.chat_template or (file.read_text("utf-8", "replace") if file.is_file() else None)
    in_json = (read_json(model / name).get("chat_template") for name in ("chat_template.json", "tokenizer_config.json"))
    text = str(template or next(filter(None, in_json), ""))
    return any(mark in text for mark in _MARKS_OF_REASONING)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise BadInput(f"model: cannot read {path}: {error}") from None
