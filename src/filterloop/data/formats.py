"""From a row of a file to a sample."""

import hashlib
import json
import math
import re
from collections.abc import Callable
from typing import Any

from filterloop import plugins
from filterloop.data.fields import (
    ANSWER_KEYS,
    ID_KEYS,
    PROMPT_KEYS,
    SOURCE_KEYS,
    Fields,
    column_name,
    find_key,
    get_field,
    has_column,
    is_blank,
    is_plain,
    map_leaves,
)
from filterloop.data.messages import read_prompt, without_media
from filterloop.data.nextqa import is_nextqa, nextqa_row
from filterloop.data.rows import LONGEST_PROMPT
from filterloop.data.time_r1 import is_time_r1, number_of, time_r1_row
from filterloop.errors import BadInput, did_you_mean
from filterloop.files.hashing import canonical_json
from filterloop.records.samples import Sample, message_text

Format = Callable[[Fields], Fields]
"""Rewrites a row as a chat row. Raises ValueError, with the reason, for a row to be set aside."""

_NUMBER_KEYS = ("duration", "prior_score")
_GROUPED_NUMBER = re.compile(r"-?\$?\d{1,3}(?:,\d\d\d?)*,\d{3}(?:\.\d+)?")


def _after_the_mark(row: Fields) -> str | None:
    answer = get_field(row, ("answer",))
    is_marked = find_key(row, ("question",)) is not None and isinstance(answer, str) and "####" in answer
    return str(answer.rpartition("####")[2].strip()) if is_marked else None


def _is_gsm8k(row: Fields) -> bool:
    # Further up in a solution, #### starts a heading.
    return (final := _after_the_mark(row)) is not None and "\n" not in final


def _gsm8k(row: Fields) -> Fields:
    if (final := _after_the_mark(row)) is None:
        raise ValueError("not a GSM8K row, which has a question and an answer that ends in #### and a number")
    key = str(find_key(row, ("answer",)))
    return {"solution": row[key]} | row | {key: final.replace(",", "") if _GROUPED_NUMBER.fullmatch(final) else final}


def _has_verl_truth(row: Fields) -> bool:
    reward_model = get_field(row, ("reward_model",))
    return isinstance(reward_model, dict) and "ground_truth" in reward_model


def _is_verl(row: Fields) -> bool:
    return _has_verl_truth(row) and find_key(row, ("prompt",)) is not None and not find_key(row, ANSWER_KEYS)


def _verl(row: Fields) -> Fields:
    if not _has_verl_truth(row):
        raise ValueError("not a verl row, which has a prompt and a reward_model with a ground_truth")
    return row | {find_key(row, ("answer",)) or "answer": get_field(row, ("reward_model",))["ground_truth"]}


def format_of(row: Fields, *, takes_media: bool) -> str:
    # To a text model, a row with a question of its own is that question, whatever video it is about.
    if is_time_r1(row) and (takes_media or not find_key(row, PROMPT_KEYS)):
        return "time-r1"
    if is_nextqa(row):
        return "nextqa"
    return "verl" if _is_verl(row) else "gsm8k" if _is_gsm8k(row) else "chat"


_FORMATS: dict[str, Format] = {
    "chat": lambda row: row,
    "gsm8k": _gsm8k,
    "nextqa": nextqa_row,
    "time-r1": time_r1_row,
    "verl": _verl,
}


def load_format(name: str, *, takes_media: bool = False) -> Format:
    if name == "auto":
        return lambda row: _FORMATS[format_of(row, takes_media=takes_media)](row)
    if name in _FORMATS:
        return _FORMATS[name]
    if not plugins.is_reference(name):
        raise BadInput(f"data.format: there is no format {name!r}. {did_you_mean(name, ['auto', *_FORMATS])}")
    function = plugins.load(name)

    def convert(row: Fields) -> Fields:
        try:
            return dict(map_leaves(function(row), _require_plain))
        except Exception as error:
            raise ValueError(f"data.format failed ({type(error).__name__}: {error})") from error

    return convert


def _require_plain(leaf: Any) -> Any:
    if not is_plain(leaf):
        raise TypeError(f"a value of type {type(leaf).__name__} is neither JSON nor bytes")
    return leaf


def _known_numbers(row: Fields) -> Fields:
    """Under the names by which they are looked for, whatever their case. They may have been saved as text."""
    found = {name: row[key] for key in row if (name := column_name(key)) in _NUMBER_KEYS and name not in row}
    for name in _NUMBER_KEYS:
        if isinstance(text := found.get(name, row.get(name)), str) and math.isfinite(number := number_of(text)):
            found[name] = int(number) if name == "duration" and text.strip().isdigit() else number
    return found


def has_own_id(row: Fields) -> bool:
    return not is_blank(get_field(row, ID_KEYS))


def _where_the_rows_are(row: Fields) -> str | None:
    for key, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and find_key(value[0], PROMPT_KEYS):
            return f"its rows seem to be under {key!r}, so save that list by itself"
    return None


def _is_a_whole_column(prompt: Any) -> bool:
    if isinstance(prompt, dict):
        return bool(prompt) and all(map(str.isdigit, prompt))
    return isinstance(prompt, list) and len(prompt) > 1 and all(isinstance(item, str) for item in prompt)


def to_sample(row: Fields, set_name: str, *, takes_media: bool = False) -> Sample:
    """Raises ValueError, with the reason, for a row that cannot be used."""
    prompt_key = find_key(row, PROMPT_KEYS)
    if prompt_key is None and has_column(row, PROMPT_KEYS):
        raise ValueError("its prompt is empty")
    if prompt_key is None:
        hint = _where_the_rows_are(row) or "see data.columns"
        raise ValueError(f"no messages, prompt or question (its keys: {', '.join(row) or 'none'}); {hint}")
    if _is_a_whole_column(row[prompt_key]):
        raise ValueError(f"{prompt_key} holds a whole column; save a list of rows, as orient='records' does in pandas")
    if not isinstance(row[prompt_key], str | list):
        raise ValueError(f"{prompt_key} is neither text nor a list of messages")
    prompt, media = read_prompt(row[prompt_key], row, takes_media=takes_media)
    columns = without_media({key: value for key, value in row.items() if key not in ("prompt", "messages")}, media)
    columns |= _known_numbers(columns)
    answer = get_field(columns, ANSWER_KEYS)
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        if not isinstance(reply := prompt.pop()["content"], str):
            raise ValueError("its closing assistant message holds an image or a video")
        answer = reply if answer is None else answer
    said = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt if turn["role"] == "user"]
    if not any(isinstance(content, list) or content.strip() for content in said):
        raise ValueError("the prompt has no text from the user")
    if (len(prompt) if isinstance(prompt, str) else sum(len(message_text(turn)) for turn in prompt)) > LONGEST_PROMPT:
        raise ValueError(f"the prompt has more than {LONGEST_PROMPT:,} characters")
    identity = [prompt, answer, *(medium.identity for medium in media)]
    try:
        json.dumps([identity, columns], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a Unicode surrogate pair") from None
    except TypeError:
        raise ValueError("a message holds bytes that are no image or video") from None
    content_id = hashlib.sha256(canonical_json(identity).encode()).hexdigest()[:16]
    source = get_field(row, SOURCE_KEYS)
    return Sample(
        id=str(get_field(row, ID_KEYS)) if has_own_id(row) else content_id,
        prompt=prompt,
        answer=answer,
        set=set_name,
        source=None if source is None else str(source),
        columns=columns,
        media=media,
    )
