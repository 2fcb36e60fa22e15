"""Whether one model reads another's token ids as that one does, told from their files."""

import json
from pathlib import Path
from typing import Any

from filterloop.errors import BadInput
from filterloop.media.models import family_of

_HOW_MEDIA_BECOME_TOKENS = ("image_size", "patch_size", "spatial_merge_size", "temporal_patch_size")


def why_inputs_differ(reader: Path, writer: Path) -> str | None:
    """Say why `reader` cannot take `writer`'s token ids. The reader may know more tokens, such as one for padding."""
    if family_of(reader) != family_of(writer):
        return "it does not take the same images and video"
    ours, theirs = (_read(folder / "config.json").get("vision_config") or {} for folder in (reader, writer))
    if any(ours[name] != theirs[name] for name in _HOW_MEDIA_BECOME_TOKENS if name in ours and name in theirs):
        return "it cuts images into other patches"
    known, written = _vocabulary(reader), _vocabulary(writer)
    if known and written:
        return None if written.items() <= known.items() else "it has another tokenizer"
    files = [folder / "tokenizer.model" for folder in (reader, writer)]
    if all(file.is_file() for file in files):
        return None if files[0].read_bytes() == files[1].read_bytes() else "it has another tokenizer"
    return "its tokenizer cannot be compared with the policy's, since one of them has no tokenizer.json"


def _vocabulary(folder: Path) -> dict[str, int]:
    """Return no tokens if no JSON file holds the vocabulary."""
    if whole := _read(folder / "tokenizer.json"):
        tokens = whole.get("model", {}).get("vocab", {})
        # A unigram model lists its tokens in order, each with a score.
        ids = tokens if isinstance(tokens, dict) else {token: number for number, (token, _) in enumerate(tokens)}
        return ids | {token["content"]: token["id"] for token in whole.get("added_tokens", ())}
    ids = _read(folder / "vocab.json")
    added = _read(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    numbered = {token["content"]: int(number) for number, token in added.items()}
    return ids and ids | numbered | _read(folder / "added_tokens.json")


def _read(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise BadInput(f"{file} is not valid JSON ({error}). Copy the model again.") from None
    if not isinstance(content, dict):
        raise BadInput(f"{file} should hold a JSON object. Copy the model again.")
    return content
