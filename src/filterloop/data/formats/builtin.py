"""The values of `data.format`: GSM8K, verl, NExTQA and Time-R1 rows, and a user's own function."""

import math
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from filterloop import plugins
from filterloop.data.formats.fields import (
    ANSWER_KEYS,
    PROMPT_KEYS,
    Fields,
    column_name,
    find_key,
    get_field,
    has_column,
    is_plain,
    map_leaves,
)
from filterloop.errors import BadInput, did_you_mean

_NEXTQA_LETTERS = "ABCDE"
_NEXTQA_OPTIONS = [f"a{index}" for index in range(len(_NEXTQA_LETTERS))]
_NEXTQA_INSTRUCTION = "Answer with the letter of the right option."

_VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".avi", ".mov", ".m4v")
_RANGE = re.compile(r"\s*(-?[\d.]+(?:e[-+]?\d+)?)\s*-\s*(-?[\d.]+(?:e[-+]?\d+)?)\s*")

Format = Callable[[Fields], Fields]
"""Rewrites a row as a chat row. Raises ValueError, with the reason, for a row to be set aside."""

_GROUPED_NUMBER = re.compile(r"-?\$?\d{1,3}(?:,\d\d\d?)*,\d{3}(?:\.\d+)?")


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


def format_of(row: Fields, *, takes_media: bool) -> str:
    # A text model is given only the row's own question, if it has one, and not its video.
    if is_time_r1(row) and (takes_media or not find_key(row, PROMPT_KEYS)):
        return "time-r1"
    if is_nextqa(row):
        return "nextqa"
    return "verl" if _is_verl(row) else "gsm8k" if _is_gsm8k(row) else "chat"


def is_nextqa(row: Fields) -> bool:
    return _has_options(row) or _is_open_ended(row)


def nextqa_row(row: Fields) -> Fields:
    if _has_options(row):
        return _multiple_choice(row)
    if _is_open_ended(row):
        return row | {"videos": get_field(row, ("video_path",)), "answer": get_field(row, ("output",))}
    raise ValueError("not a NExTQA row, which has question, answer and a0 to a4, or prompt, output and video_path")


def _has_options(row: Fields) -> bool:
    return all(has_column(row, (name,)) for name in (*_NEXTQA_OPTIONS, "question", "answer"))


def _is_open_ended(row: Fields) -> bool:
    has_columns = all(has_column(row, (name,)) for name in ("video_path", "output", "prompt"))
    return has_columns and not has_column(row, (*ANSWER_KEYS, "video", "videos"))


def _multiple_choice(row: Fields) -> Fields:
    question, options = get_field(row, ("question",)), [get_field(row, (name,)) for name in _NEXTQA_OPTIONS]
    if not isinstance(question, str) or not question.strip():
        raise ValueError("its question has no text")
    if None in options:
        raise ValueError("one of its options, a0 to a4, is empty")
    choices = [str(option).strip() for option in options]
    lines = [f"{letter}. {choice}" for letter, choice in zip(_NEXTQA_LETTERS, choices, strict=True)]
    known: Fields = {
        "prompt": "\n".join([question.strip(), *lines, _NEXTQA_INSTRUCTION]),
        "answer": _letter(str(get_field(row, ("answer",))).strip(), choices, is_original=has_column(row, ("qid",))),
        "choices": choices,
    }
    if (video := get_field(row, ("video", "video_id"))) is not None:
        is_a_name = isinstance(video, str | int) and not PurePosixPath(str(video)).suffix
        known["video"] = f"{video}.mp4" if is_a_name else video
        # A qid counts the questions on one video.
        if isinstance(video, str | int) and (qid := get_field(row, ("qid",))) is not None:
            known["id"] = get_field(row, ("id",)) or f"{PurePosixPath(str(video)).stem}_{qid}"
    return {key: value for key, value in row.items() if column_name(key) not in known} | known


def _letter(answer: str, choices: list[str], *, is_original: bool) -> str:
    """NExTQA gives the option's index from 0. Copies of the data set give its letter or its text."""
    if place := re.fullmatch(r"([0-4])(\.0)?", answer):
        if not is_original and answer in choices and choices[int(place[1])] != answer:
            raise ValueError("its answer is one option's text and another's place from 0; give the option's letter")
        return _NEXTQA_LETTERS[int(place[1])]
    if len(answer) == 1 and answer in _NEXTQA_LETTERS:
        return answer
    if choices.count(answer) == 1:
        return _NEXTQA_LETTERS[choices.index(answer)]
    raise ValueError("its answer is neither 0 to 4, A to E, nor the text of one option")


def is_time_r1(row: Fields) -> bool:
    return (_is_annotation(row) or _is_benchmark(row)) and not has_column(row, ("messages", "prompt"))


def time_r1_row(row: Fields) -> Fields:
    """Build a message of the video and the query. `prompt.template` can turn the query into a question."""
    extra: Fields
    if _is_annotation(row):
        names, extra = ("video", "sentence", "timestamp", "video_start", "video_end"), {}
        if not math.isnan(score := score_of(get_field(row, ("difficulty",)))):
            extra = {"prior_score": score}
    elif has_column(row, ("path",)) and has_column(row, ("question",)):
        names, extra = ("path", "question", "answer", "start", "end"), {"data_source": _data_set(row)}
    else:
        raise ValueError("not a Time-R1 row, which has video, sentence and timestamp, or path, question and answer")
    video, query, span, start, end = (get_field(row, (name,)) for name in names)
    if not isinstance(query, str) or not query.strip():
        raise ValueError(f"its {names[1]} has no text")
    if not video:
        raise ValueError("it names no video")
    content = [
        {"type": "video", "video": video, "video_start": start, "video_end": end},
        {"type": "text", "text": query},
    ]
    others = {key: value for key, value in row.items() if key.strip().lower() != "answer"}
    if (duration := number_of(get_field(row, ("duration",)))) > 0:
        extra["duration"] = duration
    return others | extra | {"messages": [{"role": "user", "content": content}], "answer": _span(span)}


def with_difficulty(row: Fields, score: float | None) -> Fields:
    """Write the score into a Time-R1 row's `difficulty`. The column is never added, so a file keeps its schema."""
    if score is None or math.isnan(score) or not _is_annotation(row):
        return row
    return row | {key: round(100 * score, 10) for key in row if key.strip().lower() == "difficulty"}


def score_of(difficulty: Any) -> float:
    """Convert Time-R1's difficulty, 0 to 100, to a score from 0 to 1. Any other value gives NaN."""
    score = number_of(difficulty) / 100
    return score if 0 <= score <= 1 else math.nan


def number_of(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _is_annotation(row: Fields) -> bool:
    has_columns = all(has_column(row, (name,)) for name in ("video", "timestamp", "sentence"))
    return has_columns and not has_column(row, ("question",))


def _is_benchmark(row: Fields) -> bool:
    has_a_range = has_column(row, ("question",)) and _RANGE.fullmatch(str(get_field(row, ("answer",))))
    return bool(has_a_range) and str(get_field(row, ("path",))).lower().endswith(_VIDEO_SUFFIXES)


def _span(value: Any) -> list[float]:
    ends = match.groups() if isinstance(value, str) and (match := _RANGE.fullmatch(value)) else value
    span = [number_of(end) for end in ends] if isinstance(ends, list | tuple) else []
    if len(span) != 2 or not math.isfinite(span[1] - span[0]):
        raise ValueError("its span is not a start and an end in seconds")
    if span[0] >= span[1]:
        raise ValueError("its span has no length")
    return span


def _data_set(row: Fields) -> str | None:
    """The benchmark's `source` is the path of another data set's file."""
    bins, source = get_field(row, ("bins",)), get_field(row, ("source",))
    name = get_field(row, ("data_source", "dataset_name")) or (isinstance(bins, dict) and bins.get("dataset"))
    return str(name) if name else source and PurePosixPath(str(source)).stem


def _gsm8k_final_answer(row: Fields) -> str | None:
    answer = get_field(row, ("answer",))
    is_marked = find_key(row, ("question", "problem")) is not None and isinstance(answer, str) and "####" in answer
    return str(answer.rpartition("####")[2].strip()) if is_marked else None


def _is_gsm8k(row: Fields) -> bool:
    # Further up in a solution, #### starts a heading.
    return (final := _gsm8k_final_answer(row)) is not None and "\n" not in final


def _gsm8k(row: Fields) -> Fields:
    if (final := _gsm8k_final_answer(row)) is None:
        raise ValueError("not a GSM8K row, which has a question and an answer that ends in #### and a number")
    key = str(find_key(row, ("answer",)))
    return {"solution": row[key]} | row | {key: final.replace(",", "") if _GROUPED_NUMBER.fullmatch(final) else final}


def _has_verl_truth(row: Fields) -> bool:
    reward_model = get_field(row, ("reward_model",))
    return isinstance(reward_model, dict) and "ground_truth" in reward_model


def _is_verl(row: Fields) -> bool:
    key = find_key(row, ANSWER_KEYS)
    has_own_answer = key is not None and not (column_name(key) == "solution" and " " in str(row[key]).strip())
    return _has_verl_truth(row) and find_key(row, ("prompt",)) is not None and not has_own_answer


def _verl(row: Fields) -> Fields:
    if not _has_verl_truth(row):
        raise ValueError("not a verl row, which has a prompt and a reward_model with a ground_truth")
    return row | {find_key(row, ("answer",)) or "answer": get_field(row, ("reward_model",))["ground_truth"]}


_FORMATS: dict[str, Format] = {
    "chat": lambda row: row,
    "gsm8k": _gsm8k,
    "nextqa": nextqa_row,
    "time-r1": time_r1_row,
    "verl": _verl,
}


def _require_plain(leaf: Any) -> Any:
    if not is_plain(leaf):
        raise TypeError(f"a value of type {type(leaf).__name__} is neither JSON nor bytes")
    return leaf
