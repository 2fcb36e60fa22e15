"""Converts a row's conversation and tools to OpenAI's format, with its images and videos in their places."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard, cast, get_args
from urllib.parse import unquote

from filterloop.data.formats.fields import MEDIA_KEYS, Fields, find_key, get_field, has_column, map_leaves
from filterloop.media.models import FAMILIES
from filterloop.records.literals import parsed
from filterloop.records.media import EMBEDDED, Kind, Medium
from filterloop.records.samples import Message

_ROLES = {
    "human": "user",
    "prompter": "user",
    "developer": "system",  # Many templates drop this role in silence, and gpt-oss's makes it from `system`.
    "ai": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value")
_CALL_KEYS = ("tool_calls", "function_call")
_VERDICT_KEYS = ("label", "kto_tag", "correct", "is_correct", "is_solved", "desirable", "accepted")
_GOOD = ("true", "1", "1.0", "good", "yes")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "bad", "no", "undesirable", "rejected", "incorrect", "wrong")

_KINDS: tuple[Kind, ...] = get_args(Kind)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_TEXT_ONLY = f"media can be given only to {', '.join(FAMILIES.values())}"
STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)


def read_prompt(prompt: str | list[Any], row: Fields, *, takes_media: bool) -> tuple[Any, tuple[Medium, ...]]:
    """Return the prompt and its media. A message with media becomes parts, with {"type": KIND} for each medium."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [_message(message, row) for message in turns]
    # <image> is a marker only where the row has a column for it to stand for. In a question on HTML it is text.
    has_own_parts = {part["type"] for message in messages for part in message["content"]}
    has_values = has_column if takes_media else get_field
    marked = [kind for kind in _KINDS if kind not in has_own_parts and has_values(row, MEDIA_KEYS[kind])]
    for message in messages if marked else ():
        message["content"] = [piece for part in message["content"] for piece in _at_markers(part, marked)]
    slots = [part for message in messages for part in message["content"] if part["type"] != "text"]
    if slots and not takes_media:
        raise ValueError(f"a message holds something other than text, and {_TEXT_ONLY}")
    if takes_media:
        for kind in _KINDS:
            _fill(messages, kind, row)
    media = tuple(part["medium"] for message in messages for part in message["content"] if part["type"] != "text")
    if isinstance(prompt, str) and not media:
        return prompt, ()
    return [message | {"content": _stored(message["content"])} for message in messages], media


def read_message(message: object) -> Message:
    """Convert a message to OpenAI's format, but leave its content as text or parts. Raise ValueError."""
    if not isinstance(message, dict) or not isinstance(role := get_field(message, _ROLE_KEYS), str):
        raise ValueError("a message has no role")
    role, content, calls = role.strip().lower(), get_field(message, _CONTENT_KEYS), get_field(message, _CALL_KEYS)
    if role == "function_call":
        content, calls = "", content
    # In parquet every message has every key, and templates ask whether a key is there.
    known = (*_ROLE_KEYS, *_CONTENT_KEYS, *_CALL_KEYS)
    others = {key: value for key, value in message.items() if value is not None and key.strip().lower() not in known}
    if calls := parsed(calls):
        others["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
        content = content or ""
    role = _ROLES.get(role, role)
    if _are_parts(content):
        content = list(map(_chat_part, content))
    if role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": role, "content": content, **others}


def read_tools(value: Any) -> list[Fields] | None:
    """Return None unless the value lists functions. A cooking recipe's `tools`, for example, does not."""
    listed = parsed(value)
    tools = [parsed(tool) for tool in (listed if isinstance(listed, list) else [listed])]
    functions = [parsed(tool.get("function") or tool) if isinstance(tool, dict) else None for tool in tools]
    named = [one for one in functions if isinstance(one, dict) and isinstance(one.get("name"), str)]
    if not named or len(named) < len(functions):
        return None
    named = [one | {"parameters": parsed(one.get("parameters"))} for one in named]
    return [{"type": "function", "function": _without_padding(one)} for one in named]


def as_conversation(prompt: Any, row: Fields) -> Any:
    """Parse messages that were saved as JSON text, and prepend the row's `history`."""
    if isinstance(prompt, str) and STARTS_AS_MESSAGES.match(prompt):
        prompt = parsed(prompt)
    history = parsed(get_field(row, ("history",)))
    if not (isinstance(prompt, str) and history and isinstance(history, list) and all(map(_is_an_exchange, history))):
        return prompt
    texts = [*(text for exchange in history for text in exchange), prompt]
    return [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]


def has_media_columns(row: Fields) -> bool:
    return any(get_field(row, names) for names in MEDIA_KEYS.values())


def without_media(row: Fields, media: Sequence[Medium]) -> Fields:
    """Blank the row's file bytes, which are stored apart, and its media URLs, which may hold secrets."""
    urls = {medium.location for medium in media if medium.is_url}

    def kept(value: Any) -> Any:
        is_a_medium = media and isinstance(value, str) and (value.strip() in urls or _DATA_URL.match(value))
        return None if is_a_medium or isinstance(value, bytes) else value

    return {key: map_leaves(value, kept) for key, value in row.items()}


def verdict_column(row: Fields) -> str | None:
    """The column that says whether the row's reply is a good one, as KTO's `label` does."""
    return next((name for name in _VERDICT_KEYS if _written(get_field(row, (name,))) in (*_GOOD, *_BAD)), None)


def is_labelled_bad(row: Fields, reply: Any = None) -> bool:
    """Whether a label marks the reply as bad, or its weight is 0, as in OpenAI's fine-tuning files."""
    is_unweighted = isinstance(reply, dict) and 0 in (reply.get("weight"), reply.get("loss_weight"))
    return is_unweighted or any(_written(get_field(row, (name,))) in _BAD for name in _VERDICT_KEYS)


def _are_parts(content: Any) -> TypeGuard[list[Fields]]:
    return isinstance(content, list) and bool(content) and all(isinstance(p, dict) and "type" in p for p in content)


def _chat_part(part: Fields) -> Fields:
    """LLaMA-Factory has a part's text or path under `value`."""
    return part if part.get("value") is None else part | {str(part["type"]): part["value"]}


def _call(call: Any) -> Fields:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call names no function")
    # OpenAI has the arguments as JSON text, and chat templates want a mapping.
    arguments = parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments are not a JSON object")
    if not isinstance(function.get("arguments"), str):
        arguments = _without_padding(arguments)
    own_id = {"id": call["id"]} if call.get("id") else {}
    return own_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _without_padding(value: Any) -> Any:
    """Drop the null keys with which parquet pads each mapping to a common schema."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value


def _written(value: Any) -> str:
    return str(value).strip().lower() if isinstance(value, str | int | float) else ""


def _is_an_exchange(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _message(message: object, row: Fields) -> Message:
    read = read_message(message)
    if not isinstance(content := read["content"], str | list):
        raise ValueError("a message has no text")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else [_part(part, row) for part in content]
    return read | {"content": parts}


def _part(part: object, row: Fields) -> Message:
    if isinstance(part, dict):
        kind = str(part.get("type")).removesuffix("_url")
        # In parquet every part has every key, and an empty text does not make one a text.
        if kind in _KINDS and not part.get("text"):
            is_named = any(part.get(key) for key in _location_keys(kind))
            return {"type": kind, "medium": _medium(kind, part, row) if is_named else None}
        if isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
    raise ValueError("a message holds something other than text, images and videos")


def _at_markers(part: Message, kinds: list[Kind]) -> Iterator[Message]:
    if part["type"] != "text":
        yield part
        return
    for index, piece in enumerate(re.split(f"<({'|'.join(kinds)})>", part["text"])):
        yield {"type": piece, "medium": None} if index % 2 else {"type": "text", "text": piece}


def _fill(messages: list[Message], kind: Kind, row: Fields) -> None:
    """Give each marker the column's next medium. With no markers, all media open the first user message."""
    slots = [part for message in messages for part in message["content"] if part["type"] == kind]
    empty = [slot for slot in slots if slot["medium"] is None]
    if slots and not empty:
        return
    column = get_field(row, MEDIA_KEYS[kind]) or []
    values = [value for value in (column if isinstance(column, list) else [column]) if value is not None]
    first = next((message for message in messages if message["role"] == "user"), None)
    if not slots and first:
        empty = [{"type": kind} for _ in values]
        first["content"][:0] = empty
    if len(empty) != len(values):
        raise ValueError(f"its <{kind}> markers ({len(empty)}) and its {kind}s ({len(values)}) differ in number")
    for slot, value in zip(empty, values, strict=True):
        slot["medium"] = _medium(kind, value, row)


def _location_keys(kind: str) -> tuple[str, ...]:
    return ("bytes", kind, f"{kind}_url", "url", "path")


def _medium(kind: str, value: Any, row: Fields) -> Medium:
    crop = row
    while isinstance(value, dict):
        crop = value if find_key(value, ("video_start", "video_end")) else crop
        value = get_field(value, _location_keys(kind))
    start, end = _crop(crop) if kind == "video" else (None, None)
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(";base64,")[2])
        except ValueError:
            raise ValueError(f"its {kind} is a data: URL that is not base64") from None
    if isinstance(value, bytes):
        return Medium(cast(Kind, kind), EMBEDDED + hashlib.sha256(value).hexdigest(), start, end, content=value)
    if not isinstance(value, str) or not value.strip() or value.startswith(EMBEDDED):
        raise ValueError(f"its {kind} is neither a path, a URL nor a file's bytes")
    location = value.strip()
    path = unquote(location.removeprefix("file://")) if location.startswith("file://") else location
    return Medium(cast(Kind, kind), path, start, end)


def _crop(fields: Fields) -> tuple[float | None, float | None]:
    try:
        given = [get_field(fields, (name,)) for name in ("video_start", "video_end")]
        bounds = [math.nan if value in (None, "") else float(value) for value in given]
    except (TypeError, ValueError, OverflowError):
        raise ValueError("its crop is not a start and an end in seconds") from None
    # pandas writes a missing number as NaN.
    start, end = (None if math.isnan(bound) else bound for bound in bounds)
    if math.inf in bounds or not 0 <= (start or 0) < (math.inf if end is None else end):
        raise ValueError("its crop has no length, or lies outside any video")
    return start, end


def _stored(parts: list[Message]) -> str | list[Message]:
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    kept = (part for part in parts if part["type"] != "text" or part["text"])
    return [part if part["type"] == "text" else {"type": part["type"]} for part in kept]
