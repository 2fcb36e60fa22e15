"""Chooses the rows of data files by a run's logs, and accounts for every row and every rollout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from filterloop.config.curriculum import FilterConfig
from filterloop.config.task import DataConfig
from filterloop.data.formats.fields import Fields, get_field, value_at
from filterloop.data.formats.layouts import DEFAULT_LAYOUT
from filterloop.data.io.data_files import DataFile
from filterloop.data.io.rows import RowRef
from filterloop.data.io.score_columns import whole_rows
from filterloop.data.reading import SampleReader
from filterloop.errors import BadInput
from filterloop.kernels.arrays import Ints
from filterloop.privacy import redact
from filterloop.records.samples import Sample, message_text
from filterloop.rollout_logs.judging import NEVER_DRAWN, choose_rows, judge_samples, measure_waste
from filterloop.rollout_logs.matching import AMBIGUOUS, BARE_QUESTION, UNMATCHED, match_rollouts
from filterloop.rollout_logs.reading import Asked, LoggedRollouts, as_key, is_a_log

STATUSES = ("too_easy", "too_hard", "trainable", "unsure", NEVER_DRAWN)
_EXAMPLES = 3
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class LogReport:
    rollouts: int
    steps: tuple[int, int]
    """The first step and the last."""
    matched: int
    unmatched: int
    ambiguous: int
    ungraded: int
    examples: dict[str, list[str]]
    """A few of the `unmatched` and of the `ambiguous` rollouts, by their id or the end of their prompt."""
    score_ranges: dict[str, tuple[float, float]]
    statuses: dict[str, int]
    """The number of the data's rows with each status."""
    group_size: int
    equal_groups: float | None
    wasted_share: float | None


@dataclass(frozen=True)
class Choice:
    rows: int
    picks: list[RowRef]
    dropped: dict[str, int]
    warnings: list[str]
    report: LogReport | None = None


class DataRows:
    """The data's rows and their samples. Rows with one prompt and one answer share a sample, and so its evidence."""

    def __init__(self, files: Sequence[DataFile], data: DataConfig, paths: Mapping[str, list[Path]]) -> None:
        questions: dict[RowRef, str] = {}
        for place, file in enumerate(files):
            for row in whole_rows(file):
                if is_a_log(row.fields):
                    raise BadInput(
                        f"{file.path} is a log of rollouts, not data. Put the pattern of --rollouts in quotes."
                    )
                questions[RowRef(place, row.number)] = _question_in(row.fields, data.columns.get("prompt"))
        self.refs = list(questions)
        self.samples: list[Sample] = []
        self.by_id: dict[str, int] = {}
        self.ids: dict[RowRef, str] = {}
        distinct: dict[str, int] = {}
        reader = SampleReader(data, lambda _: None, takes_media=True, files=paths)
        for sample, ref in reader.samples_with_origins("train", "train", data.train):
            # Without an answer, any column may be what the reward checks.
            truth = sample.columns if sample.answer is None else sample.answer
            content = repr([sample.messages, sample.media, sample.tools, truth])
            self.ids[ref] = sample.id
            self.by_id[sample.id] = index = distinct.setdefault(content, len(distinct))
            self.by_id.setdefault(as_key(sample.id) or sample.id, index)
            if len(distinct) > len(self.samples):
                is_whole = questions[ref] in map(message_text, sample.messages)
                bare = {} if is_whole else {BARE_QUESTION: questions[ref]}
                self.samples.append(replace(sample, columns=sample.columns | bare))
        why = [f"row {one.row} of {one.file}: {one.reason}" for one in reader.set_aside[:1]]
        if not self.samples:
            raise BadInput(f"{files[0].path} has no sample. {''.join(f'See {one}.' for one in why)}".strip())
        self.warnings = [
            f"{len(reader.set_aside)} rows are no samples, and count as never drawn. The first is {one}." for one in why
        ]


def _question_in(row: Fields, column: str | None) -> str:
    prompt = value_at(row, column) if column else get_field(row, DEFAULT_LAYOUT.prompt)
    if isinstance(prompt, list):
        asked = [turn for turn in prompt if isinstance(turn, dict) and turn.get("role") == "user"]
        return message_text(asked[-1]) if asked else ""
    return prompt if isinstance(prompt, str) else ""


def choose_by_logs(data: DataRows, logs: LoggedRollouts, settings: FilterConfig, seed: int) -> Choice:
    """Raise BadInput if no rollout belongs to a row."""
    rollouts, asked = logs.table, logs.table["asked"].to_numpy()
    matches = match_rollouts(logs.asked, data.samples, data.by_id)
    owners = matches[asked]
    problems = {"unmatched": UNMATCHED, "ambiguous": AMBIGUOUS}
    examples = {name: _examples(logs.asked, matches == code) for name, code in problems.items()}
    if not (is_matched := owners >= 0).any():
        shown = " ".join(f"One that is {name}: {found[0]}." for name, found in examples.items() if found)
        raise BadInput(
            f"None of the {len(owners)} rollouts belongs to one row of the data. {shown} Give the data that was "
            "trained on. --column and --rollout-column name the `id` or the `prompt` on each side."
        )
    waste = measure_waste(rollouts, _with_strangers(logs.asked, matches)[asked])
    judged = judge_samples(data.samples, rollouts[is_matched], owners[is_matched], waste.group_size, settings)
    ids = [data.ids.get(ref, "") for ref in data.refs]
    rows = judged.reindex([data.by_id.get(one, -1) for one in ids]).reset_index(drop=True)
    rows = rows.assign(id=ids, status=rows["status"].fillna(NEVER_DRAWN))
    kept, dropped = choose_rows(rows, settings, seed)
    report = LogReport(
        rollouts=len(rollouts),
        steps=(int(rollouts["step"].min()), int(rollouts["step"].max())),
        matched=int(is_matched.sum()),
        unmatched=int((owners == UNMATCHED).sum()),
        ambiguous=int((owners == AMBIGUOUS).sum()),
        ungraded=int(rollouts["score"].isna().sum()),
        examples=examples,
        score_ranges=logs.score_ranges,
        statuses={status: int((rows["status"] == status).sum()) for status in STATUSES},
        **vars(waste),
    )
    return Choice(len(rows), [data.refs[index] for index in kept], dropped, data.warnings + logs.warnings, report)


def _with_strangers(asked: Sequence[Asked], matches: Ints) -> Ints:
    """Give the prompts without a sample numbers of their own, below 0, since their groups cost compute too."""
    keys = pd.Series([(one.prompt or one.id, one.answer) for one in asked], dtype=object)
    return np.where(matches >= 0, matches, -2 - pd.factorize(keys)[0])


def _examples(asked: Sequence[Asked], is_one: np.ndarray) -> list[str]:
    found: dict[str, None] = {}
    for index in map(int, np.flatnonzero(is_one)):
        one, prompt = asked[index], redact(asked[index].prompt or "")
        end = prompt if len(prompt) <= _SHOWN_CHARACTERS else f"...{prompt[-_SHOWN_CHARACTERS:]}"
        found[
            ", ".join([*([f"id {one.id}"] if one.id else []), *([repr(end)] if end else [])]) or "no id or prompt"
        ] = None
        if len(found) == _EXAMPLES:
            break
    return list(found)
