"""From a row of a file to a sample."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from filterloop import plugins
from filterloop.errors import BadInput, did_you_mean
from filterloop.files import canonical_json
from filterloop.records.samples import Message, Sample

Fields = dict[str, Any]
Format = Callable[[Fields], Fields]
"""Rewrites a row as a chat row. Raises ValueError, with the reason, for a row to be set aside."""

_PROMPT_KEYS = ("messages", "prompt", "question")
_ANSWER_KEYS = ("answer", "ground_truth", "solution")
_ID_KEYS = ("id", "qid")
_SOURCE_KEYS = ("data_source", "source")


def _find(row: Fields, names: tuple[str, ...]) -> str | None:
    """The first of these keys that has a value, whatever its case and padding."""
    spelled = {key.strip().lower(): key for key, value in row.items() if value is not None}
    return next((spelled[name] for name in names if name in spelled), None)


def get_field(row: Fields, names: tuple[str, ...]) -> Any:
    key = _find(row, names)
    return None if key is None else row[key]


def _is_gsm8k(row: Fields) -> bool:
    answer = get_field(row, ("answer",))
    return _find(row, ("question",)) is not None and isinstance(answer, str) and "####" in answer


def _gsm8k(row: Fields) -> Fields:
    if not _is_gsm8k(row):
        raise ValueError("not a GSM8K row, which has a question and an answer that ends in #### and a number")
    key = str(_find(row, ("answer",)))
    return {"solution": row[key]} | row | {key: row[key].rpartition("####")[2].strip().replace(",", "")}


_FORMATS: dict[str, Format] = {
    "auto": lambda row: _gsm8k(row) if _is_gsm8k(row) else row,
    "chat": lambda row: row,
    "gsm8k": _gsm8k,
}


def load_format(name: str) -> Format:
    if name in _FORMATS:
        return _FORMATS[name]
    if not plugins.is_reference(name):
        raise BadInput(f"data.format: there is no format {name!r}. {did_you_mean(name, _FORMATS)}")
    function = plugins.load(name)

    def convert(row: Fields) -> Fields:
        try:
            return dict(json.loads(json.dumps(function(row))))
        except Exception as error:
            raise ValueError(f"data.format failed ({type(error).__name__}: {error})") from error

    return convert


def has_own_id(row: Fields) -> bool:
    return get_field(row, _ID_KEYS) not in (None, "")


def to_sample(row: Fields, set_name: str) -> Sample:
    """Raises ValueError, with the reason, for a row that cannot be used."""
    prompt_key = _find(row, _PROMPT_KEYS)
    if prompt_key is None:
        raise ValueError(f"no messages, prompt or question (its keys: {', '.join(row) or 'none'})")
    prompt, answer = row[prompt_key], get_field(row, _ANSWER_KEYS)
    if isinstance(prompt, list):
        prompt = [_message(message) for message in prompt]
        if prompt and prompt[-1]["role"] == "assistant":
            reply = prompt.pop()["content"]
            answer = reply if answer is None else answer
    elif not isinstance(prompt, str):
        raise ValueError(f"{prompt_key} is neither text nor a list of messages")
    said = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt if turn["role"] == "user"]
    if not any(text.strip() for text in said):
        raise ValueError("the prompt has no text from the user")
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a Unicode surrogate pair") from None
    content_id = hashlib.sha256(canonical_json([prompt, answer]).encode()).hexdigest()[:16]
    source = get_field(row, _SOURCE_KEYS)
    return Sample(
        id=str(get_field(row, _ID_KEYS)) if has_own_id(row) else content_id,
        prompt=prompt,
        answer=answer,
        set=set_name,
        source=None if source is None else str(source),
        columns={key: value for key, value in row.items() if key not in ("prompt", "messages")},
    )


def _message(message: object) -> Message:
    role, content = (get_field(message, (key,)) if isinstance(message, dict) else None for key in ("role", "content"))
    if not isinstance(message, dict) or not isinstance(role, str):
        raise ValueError("a message has no role")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("a message holds something other than text")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError("a message has no text")
    others = {key: value for key, value in message.items() if key.strip().lower() not in ("role", "content")}
    return {"role": role.strip().lower(), "content": content, **others}
