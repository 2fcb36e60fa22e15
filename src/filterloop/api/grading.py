"""Grading completions that were made elsewhere."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from filterloop import plugins
from filterloop.api.model_grading import model_values
from filterloop.config.paths import anchored
from filterloop.config.task import MODEL_REWARD, GradingConfig, RewardPart
from filterloop.data.cells import may_grade_spans, read_cells
from filterloop.data.data_files import DataFile
from filterloop.data.fields import Fields, find_key, get_field
from filterloop.data.rows import Row
from filterloop.errors import BadInput
from filterloop.records.samples import Sample, message_text
from filterloop.rewards.builtin import BUILTIN_REWARDS, builtin_reward
from filterloop.rewards.functions import Attempt, Work
from filterloop.rewards.grader import Grader
from filterloop.rewards.grades import Value


@dataclass(frozen=True)
class Graded:
    row: int
    """Counted from 1. In a file with a row on each line, it is the line."""
    score: float | None
    """The reward's value, or None if the row cannot be graded. A reward model's is calibrated to 0-1."""
    error: str | None = None
    """Why it cannot."""
    raw: float | None = None
    """A reward model's value before its calibration."""


def grade(
    rows: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    reward: str,
    *,
    options: Mapping[str, Any] | None = None,
    concurrency: int = 1,
    timeout_seconds: float = 60.0,
) -> list[Graded]:
    """A result for each row, in order. A row has a `completion` and whatever the reward needs, such as an `answer`.

    `rows` may be a data file, and `reward` is a built-in's name, `file.py:function`, or a reward model's folder or
    Hub name. Raises BadInput if the file, the reward or a setting cannot be used. Any thread may call it.
    """
    try:
        part = RewardPart.model_validate(_named(reward) | {"options": dict(options or {})})
        settings = GradingConfig(timeout_seconds=timeout_seconds, concurrency=concurrency)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(f"{problem['loc'][0]}: {problem['msg']}, not {problem['input']!r}.") from None
    builtin_reward(part)  # A misspelt name or mode should fail before a process starts.
    source = _file_rows(Path(rows), part) if isinstance(rows, str | os.PathLike) else _given_rows(rows)
    results: list[Graded] = []
    waiting: deque[int] = deque()

    def readable() -> Iterator[Work]:
        for row in source:
            try:
                work = _work(row)
            except ValueError as error:
                results.append(Graded(row.number, None, str(error)))
                continue
            waiting.append(len(results))
            results.append(Graded(row.number, None))
            yield work

    is_any_readable = False
    media_root = Path(rows).parent if isinstance(rows, str | os.PathLike) else Path.cwd()
    values = model_values(part, readable(), media_root) if part.model else _values(part, settings, readable())
    for value in values:
        place, is_any_readable = waiting.popleft(), True
        why = (value.error or "the reward returned no value") if value.number is None else None
        score, raw = (value.score, value.number) if part.model else (value.number, None)
        results[place] = Graded(results[place].row, score, why, raw)
    if results and not is_any_readable:
        raise BadInput(f"No row can be read. Row {results[0].row}: {results[0].error}.")
    return results


def _named(reward: str) -> dict[str, str]:
    """No built-in has a slash in its name."""
    is_a_folder = reward and Path(reward).is_dir() and reward not in BUILTIN_REWARDS
    if is_a_folder or ("/" in reward and not plugins.is_reference(reward) and not reward.endswith(".py")):
        return {"model": anchored("model", reward, Path.cwd())}
    if reward == MODEL_REWARD:
        raise BadInput("reward: name a reward model by its folder, or as OWNER/NAME on the Hub.")
    return {"name": plugins.anchor(reward, Path.cwd())}


def _values(part: RewardPart, settings: GradingConfig, rows: Iterable[Work]) -> Iterator[Value]:
    with Grader([part], settings) as grader:
        yield from (value for [[value]] in grader.values_of_all(rows))


def _file_rows(path: Path, part: RewardPart) -> Iterator[Row]:
    file = DataFile(path, ["completion"])
    return (_table_row(row, part) for row in file.rows()) if file.kind == "table" else file.rows()


def _table_row(row: Row, part: RewardPart) -> Row:
    try:
        fields = read_cells(row.fields, {}, reads_spans=may_grade_spans([part]))
    except ValueError as error:
        return Row(row.number, {}, str(error))
    if "completion" in fields:
        fields["completion"] = fields["completion"] or ""  # a model that said nothing is wrong
    return Row(row.number, fields, row.problem)


def _given_rows(rows: Iterable[Mapping[str, Any]]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        yield Row(number, dict(row)) if isinstance(row, Mapping) else Row(number, {}, "it is not a mapping")


def _work(row: Row) -> Work:
    """Raises ValueError, with the reason, for a row without a completion."""
    if row.problem:
        raise ValueError(row.problem)
    fields = row.fields
    if (key := find_key(fields, ("completion",))) is None:
        raise ValueError(f"it has no completion (its keys: {', '.join(fields) or 'none'})")
    completion = fields[key]
    is_chat = isinstance(completion, list) and bool(completion) and isinstance(completion[-1], dict)
    if not (is_chat or type(completion) in (str, int, float)):
        raise ValueError("its completion is neither text nor a list of messages")
    prompt = get_field(fields, ("messages", "prompt", "question"))
    columns = {name: value for name, value in fields.items() if name not in (key, "prompt", "messages")}
    if (duration := get_field(fields, ("duration",))) is not None:
        columns["duration"] = duration
    sample = Sample(
        id=str(row.number),
        prompt=prompt if isinstance(prompt, str | list) else [] if is_chat else "",
        answer=_answer(fields),
        columns=columns,
    )
    return sample, [Attempt(message_text(completion[-1]) if is_chat else str(completion), [])]


def _answer(fields: Fields) -> Any:
    answer, verl = get_field(fields, ("answer", "ground_truth", "solution")), get_field(fields, ("reward_model",))
    return verl.get("ground_truth") if answer is None and isinstance(verl, dict) else answer
