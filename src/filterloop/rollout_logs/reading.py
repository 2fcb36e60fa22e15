"""Reads logs with a row for each rollout: verl's `rollout_data_dir`, TRL's completions, or any other such file."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from filterloop.data.formats.fields import Fields, column_name, is_blank, value_at
from filterloop.data.formats.layouts import ANSWER_COLUMNS
from filterloop.data.formats.messages import STARTS_AS_MESSAGES
from filterloop.data.io.cells import number_in_cell
from filterloop.data.io.data_files import DataFile, Kind
from filterloop.data.io.text_files import uncompressed_name
from filterloop.errors import BadInput, did_you_mean
from filterloop.kernels.arrays import Floats
from filterloop.records.literals import parsed
from filterloop.records.samples import message_text

_USUAL_COLUMNS = {
    "id": ("sample_id", "prompt_id", "id", "qid"),
    "prompt": ("prompt", "input", "messages", "question", "problem"),
    "answer": ("gts", "ground_truth", "answer", "solution"),
    "completion": ("completion", "output", "response", "text"),
    "step": ("step", "global_step"),
    "reward": ("advantage", "reward", "score"),
}
"""A role's column is the first of these that a file has. `reward` is what the trainer compared within a group."""
_SCORE_COLUMNS = ("acc", "score", "reward")
_SHAPING = re.compile(r"format|length|overlong|penalty|punish|tag_count")
_NO_VALUE = ("", "none", "null", "nan", "na", "n/a", "inf", "-inf")
_WHOLE_FLOAT = re.compile(r"(\d+)\.0")


class Asked(NamedTuple):
    """All that a log says of a rollout's sample."""

    id: str | None
    prompt: str | None
    answer: str | None


@dataclass(frozen=True)
class LoggedRollouts:
    asked: list[Asked]
    table: pd.DataFrame
    """For each rollout: its index in `asked`, `step`, `reward`, `score` from 0 to 1, and its completion's `length`."""
    score_ranges: dict[str, tuple[float, float]]
    """The columns whose mean is the score, each with the values that became 0 and 1."""
    warnings: list[str]


def read_logs(
    paths: Sequence[Path],
    columns: Mapping[str, str | None],
    score_columns: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
) -> LoggedRollouts:
    """`columns` names the column of a role, or None to ignore it. Raise BadInput for logs that cannot be understood."""
    if unknown := sorted(columns.keys() - _USUAL_COLUMNS.keys()):
        raise BadInput(f"--rollout-column: the roles are {', '.join(_USUAL_COLUMNS)}, and {unknown[0]!r} is not one.")
    if score_range and not -math.inf < score_range[0] < score_range[1] < math.inf:
        raise BadInput("--score-range takes the lowest reward, then the highest.")
    reader = _Reader(columns, score_columns)
    tables: list[pd.DataFrame] = []
    for path in sorted(set(paths), key=lambda path: (path.parent, _number_in_name(path) or 0, path.name)):
        table = reader.read(path)
        # TRL logs its latest batch at every step, also while it goes on training on that batch.
        if len(table) and not (tables and _is_the_same_batch(table, tables[-1])):
            tables.append(table)
    if not tables:
        raise BadInput(" ".join(["The files of --rollouts hold no rollout.", *reader.warnings]))
    whole = pd.concat(tables, ignore_index=True)
    names = [name.removeprefix("score ") for name in whole.columns if name.startswith("score ")]
    if not score_columns and set(names) <= set(_SCORE_COLUMNS):
        # verl leaves a column out of a step in which any row lacks it.
        complete = [name for name in _SCORE_COLUMNS if all(f"score {name}" in table for table in tables)]
        names = [name for name in complete if whole[f"score {name}"].notna().any()][:1] or names
    scaled = {name: _scaled(name, whole[f"score {name}"].to_numpy(), score_range) for name in names}
    score = pd.DataFrame({name: values for name, (values, _) in scaled.items()}).mean(axis=1)
    if score.isna().all():
        raise BadInput(f"No rollout has a number in {' or '.join(names)}. Name the scores' column with --score-column.")
    table = whole[["asked", "step", "length"]].assign(score=score, reward=whole.get("reward", score).fillna(score))
    return LoggedRollouts(
        list(reader.asked), table, {name: ends for name, (_, ends) in scaled.items()}, reader.warnings
    )


def is_a_log(fields: Fields) -> bool:
    """Whether a row has the columns that verl or TRL writes."""
    return fields.keys() >= {"input", "output", "score", "step"} or fields.keys() >= {"completion", "advantage", "step"}


class _Reader:
    def __init__(self, columns: Mapping[str, str | None], score_columns: Sequence[str]) -> None:
        self._columns = columns
        self._score_columns = score_columns
        self.asked: dict[Asked, int] = {}
        self._prompts: dict[str | None, str | None] = {}
        self._remarks: Counter[str] = Counter()
        self._unreadable: list[str] = []

    @property
    def warnings(self) -> list[str]:
        found = [f"{count} {remark}." for remark, count in self._remarks.items()]
        if self._unreadable:
            found.append(
                f"{len(self._unreadable)} rows of the logs cannot be read. The first is {self._unreadable[0]}."
            )
        return found

    def read(self, path: Path) -> pd.DataFrame:
        named = [*self._score_columns, *filter(None, self._columns.values())]
        file = DataFile(path, [*_USUAL_COLUMNS["id"], *_USUAL_COLUMNS["prompt"], *map(column_name, named)])
        values: dict[str, array[float]] = defaultdict(lambda: array("d"))
        layouts: dict[tuple[str, ...], tuple[dict[str, str], dict[str, str]]] = {}
        step_of_file, count = _number_in_name(path), 0
        for number, row in self._rows(file):
            try:
                if (keys := tuple(row)) not in layouts:
                    layouts[keys] = self._layout(row, file.kind, is_first=not layouts)
                texts, numbers = layouts[keys]
                said = {role: row[key] if key in row else value_at(row, key) for role, key in texts.items()}
                found = {
                    role: _number(key, row[key] if key in row else value_at(row, key)) for role, key in numbers.items()
                }
                step = found.setdefault("step", step_of_file or 0)
                if not 0 <= step < 2**31 or step % 1:
                    raise ValueError(f"its step is {step:g}, but must be a whole number from 0")
            except ValueError as error:
                raise BadInput(f"{path}, row {number}: {error}.") from None
            found["asked"], found["length"] = self._index_of(said), len(_text(said.get("completion")) or "")
            for name, value in found.items():
                if len(column := values[name]) < count:
                    column.extend([math.nan] * (count - len(column)))
                column.append(value)
            count += 1
        if layouts and not any("step" in numbers for _, numbers in layouts.values()):
            self._remarks["logs have no column `step`, so each is taken for one step"] += 1
        table = pd.DataFrame({name: pd.Series(np.asarray(column)) for name, column in values.items()})
        table.attrs["is_trl"] = any("advantage" in keys for keys in layouts)
        return table.astype({"asked": np.int64, "step": np.int64}) if count else table

    def _rows(self, file: DataFile) -> Iterator[tuple[int, Fields]]:
        """Pass over unreadable rows, since a run that was killed or is still going leaves half a line."""
        for row in file.rows(self._remarks):
            if row.problem:
                self._unreadable.append(f"row {row.number} of {file.path.name}: {row.problem}")
            else:
                yield row.number, row.fields

    def _index_of(self, said: Mapping[str, Any]) -> int:
        prompt = _text(said.get("prompt"))
        # Rollouts with ids of their own then still share one copy of their prompt.
        asked = Asked(as_key(said.get("id")), self._prompts.setdefault(prompt, prompt), as_key(said.get("answer")))
        return self.asked.setdefault(asked, len(self.asked))

    def _layout(self, row: Fields, kind: Kind, *, is_first: bool) -> tuple[dict[str, str], dict[str, str]]:
        """Return the columns that hold text and those that hold numbers, by role. Only a later row may lack a score."""
        keys = {column_name(key): key for key in row}
        roles = {
            role: next((keys[name] for name in names if name in keys), None) for role, names in _USUAL_COLUMNS.items()
        }
        for name in filter(None, [*self._columns.values(), *self._score_columns] if is_first else ()):
            if column_name(name) not in keys and value_at(row, name) is None:
                raise ValueError(f"it has no column {name!r}. {did_you_mean(name, row)}".rstrip(". "))
        texts = {role: key for role, key in (roles | dict(self._columns)).items() if key}
        numbers = {role: texts.pop(role) for role in ("step", "reward") if role in texts}
        scores = (
            list(self._score_columns) or [name for name in _SCORE_COLUMNS if name in keys] or _trl_rewards(row, kind)
        )
        if is_first and not texts.keys() & {"id", "prompt"}:
            raise ValueError(
                f"it has no id and no prompt, only {', '.join(row)}. Name one, as in --rollout-column prompt=NAME"
            )
        if is_first and not scores:
            raise ValueError(f"it has no score and no reward, only {', '.join(row)}. Name one with --score-column")
        return texts, numbers | {f"score {name}": keys.get(column_name(name), name) for name in scores}


def _trl_rewards(row: Fields, kind: Kind) -> list[str]:
    """Return a TRL row's task rewards. All rewards follow `completion`, and the columns of `log_extra` follow them."""
    keys = list(row)
    if "completion" not in row or "advantage" not in row:
        return []

    def is_a_reward(key: str) -> bool:
        if kind == "table" and key not in ANSWER_COLUMNS:
            with suppress(ValueError):
                return _number(key, row[key]) is not None
        return isinstance(row[key], float) or (row[key] is None and kind not in ("parquet", "arrow"))

    rewards = list(takewhile(is_a_reward, keys[keys.index("completion") + 1 : keys.index("advantage")]))
    rewards = rewards or [key for key in keys if "reward" in key]
    return [name for name in rewards if not _SHAPING.search(name.lower())] or rewards


def _is_the_same_batch(table: pd.DataFrame, before: pd.DataFrame) -> bool:
    return bool(table.attrs["is_trl"]) and table.drop(columns="step").equals(before.drop(columns="step"))


def _scaled(name: str, values: Floats, given: tuple[float, float] | None) -> tuple[Floats, tuple[float, float]]:
    """Return the values from 0 to 1, and the range that they had. One value alone shows no range, and is clipped."""
    known = values[~np.isnan(values)]
    least, most = (float(known.min()), float(known.max())) if len(known) else (0, 1)
    slack = 1e-6 * max(1, abs(least), abs(most))  # Trainers keep rewards in float32.
    if given and (least < given[0] - slack or most > given[1] + slack):
        raise BadInput(f"The logs' {name} runs from {least:g} to {most:g}, which is outside --score-range.")
    is_a_score = least == most or (least >= -slack and most <= 1 + slack)
    lowest, highest = given or ((0.0, 1.0) if is_a_score else (least, most))
    return np.clip((values - lowest) / (highest - lowest), 0, 1), (lowest, highest)


def _number_in_name(path: Path) -> int | None:
    """A longer number is a date or a time, and no step."""
    return int(found[-1]) if (found := re.findall(r"(?<!\d)\d{1,7}(?!\d)", uncompressed_name(path).name)) else None


def _number(column: str, value: Any) -> float:
    """Return NaN for a missing value or an infinity. Raise ValueError for anything else that is no number."""
    if isinstance(value, str):
        word = value.strip().lower().replace("\u2212", "-")
        value = (
            None if word in _NO_VALUE else word == "true" if word in ("true", "false") else number_in_cell(column, word)
        )
    if value is None:
        return math.nan
    if not isinstance(value, int | float):
        raise ValueError(f"its {column} is {str(value)[:40]!r}, which is no number")
    return float(value) if abs(value) < 1e300 else math.nan


def as_key(value: Any) -> str | None:
    """Spell an id or an answer alike, whether it was saved as text, as an integer or as a float."""
    if is_blank(value):
        return None
    text = str(value).strip()
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(text)) else text


def _text(value: Any) -> str | None:
    """Join the texts of messages, which a table holds as JSON."""
    if isinstance(value, str) and STARTS_AS_MESSAGES.match(value):
        value = parsed(value)
    if isinstance(value, list):
        return "\n".join(message_text(one) if isinstance(one, dict) else str(one) for one in value)
    return None if is_blank(value) else str(value)
