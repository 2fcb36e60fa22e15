"""From a row of a file to a sample."""

import base64
import hashlib
import json
from collections.abc import Callable
from typing import Any

from filterloop import plugins
from filterloop.data.fields import Fields, find_key, get_field
from filterloop.data.messages import is_media_column, read_prompt, without_media
from filterloop.data.time_r1 import is_time_r1, time_r1_row
from filterloop.errors import BadInput, did_you_mean
from filterloop.files import canonical_json
from filterloop.records.samples import Sample

Format = Callable[[Fields], Fields]
"""Rewrites a row as a chat row. Raises ValueError, with the reason, for a row to be set aside."""

_PROMPT_KEYS = ("messages", "prompt", "question")
_ANSWER_KEYS = ("answer", "ground_truth", "solution")
_ID_KEYS = ("id", "qid")
_SOURCE_KEYS = ("data_source", "source")


def _is_gsm8k(row: Fields) -> bool:
    answer = get_field(row, ("answer",))
    return find_key(row, ("question",)) is not None and isinstance(answer, str) and "####" in answer


def _gsm8k(row: Fields) -> Fields:
    if not _is_gsm8k(row):
        raise ValueError("not a GSM8K row, which has a question and an answer that ends in #### and a number")
    key = str(find_key(row, ("answer",)))
    return {"solution": row[key]} | row | {key: row[key].rpartition("####")[2].strip().replace(",", "")}


def _has_verl_truth(row: Fields) -> bool:
    reward_model = get_field(row, ("reward_model",))
    return isinstance(reward_model, dict) and "ground_truth" in reward_model


def _is_verl(row: Fields) -> bool:
    return _has_verl_truth(row) and find_key(row, ("prompt",)) is not None and not find_key(row, ("answer",))


def _verl(row: Fields) -> Fields:
    if not _has_verl_truth(row):
        raise ValueError("not a verl row, which has a prompt and a reward_model with a ground_truth")
    return row | {find_key(row, ("answer",)) or "answer": get_field(row, ("reward_model",))["ground_truth"]}


def format_of(row: Fields) -> str:
    signs = {"time-r1": is_time_r1, "verl": _is_verl, "gsm8k": _is_gsm8k}
    return next((name for name, fits in signs.items() if fits(row)), "chat")


_FORMATS: dict[str, Format] = {
    "auto": lambda row: _FORMATS[format_of(row)](row),
    "chat": lambda row: row,
    "gsm8k": _gsm8k,
    "time-r1": time_r1_row,
    "verl": _verl,
}


def load_format(name: str) -> Format:
    if name in _FORMATS:
        return _FORMATS[name]
    if not plugins.is_reference(name):
        raise BadInput(f"data.format: there is no format {name!r}. {did_you_mean(name, _FORMATS)}")
    function = plugins.load(name)

    def convert(row: Fields) -> Fields:
        try:
            return dict(json.loads(json.dumps(function(row), default=_data_url)))
        except Exception as error:
            raise ValueError(f"data.format failed ({type(error).__name__}: {error})") from error

    return convert


def _data_url(value: object) -> str:
    if not isinstance(value, bytes):
        raise TypeError(f"a value of type {type(value).__name__} is neither JSON nor bytes")
    return f"data:;base64,{base64.b64encode(value).decode()}"


def has_own_id(row: Fields) -> bool:
    return get_field(row, _ID_KEYS) not in (None, "")


def to_sample(row: Fields, set_name: str, *, takes_media: bool = False) -> Sample:
    """Raises ValueError, with the reason, for a row that cannot be used."""
    prompt_key = find_key(row, _PROMPT_KEYS)
    if prompt_key is None:
        raise ValueError(f"no messages, prompt or question (its keys: {', '.join(row) or 'none'})")
    if not isinstance(row[prompt_key], str | list):
        raise ValueError(f"{prompt_key} is neither text nor a list of messages")
    prompt, media = read_prompt(row[prompt_key], row, takes_media=takes_media)
    columns = {key: _without_bytes(value) for key, value in row.items() if key not in ("prompt", "messages")}
    if media:
        columns |= {key: without_media(columns[key]) for key in columns if is_media_column(key) or key == prompt_key}
    answer = get_field(columns, _ANSWER_KEYS)
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        if not isinstance(reply := prompt.pop()["content"], str):
            raise ValueError("its closing assistant message holds an image or a video")
        answer = reply if answer is None else answer
    said = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt if turn["role"] == "user"]
    if not any(isinstance(content, list) or content.strip() for content in said):
        raise ValueError("the prompt has no text from the user")
    identity = [prompt, answer, *(medium.identity for medium in media)]
    try:
        json.dumps([identity, columns], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a Unicode surrogate pair") from None
    except TypeError:
        raise ValueError("a message holds bytes that are no image or video") from None
    content_id = hashlib.sha256(canonical_json(identity).encode()).hexdigest()[:16]
    source = get_field(row, _SOURCE_KEYS)
    return Sample(
        id=str(get_field(row, _ID_KEYS)) if has_own_id(row) else content_id,
        prompt=prompt,
        answer=answer,
        set=set_name,
        source=None if source is None else str(source),
        columns=columns,
        media=media,
    )


def _without_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_bytes(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_bytes(item) for item in value]
    return None if isinstance(value, bytes) else value
