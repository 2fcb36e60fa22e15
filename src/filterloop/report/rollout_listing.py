"""What `filterloop rollouts` prints: the rollouts that match a search, and their means by step."""

import json
import re
import sys
import textwrap
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import groupby
from typing import Self, TextIO

import numpy as np
import pandas as pd

from filterloop.errors import BadInput
from filterloop.records.rollouts import Rollout
from filterloop.report.episodes import episode_of, read_entries, transcript
from filterloop.report.rollouts import TrainedGroup, Training
from filterloop.report.text import answer_text, indented, sanitize, score_text, without_nan
from filterloop.store.runs import RunFolder

_SHOWN = 64
_ROWS_OF_MEANS = 10
_ENDINGS = {"length": ", cut off", "max_turns": ", cut off at max_turns"}
Match = tuple[TrainedGroup, int]
"""A group, and a rollout's place in it."""


@dataclass(frozen=True)
class Search:
    sample: str | None
    pattern: re.Pattern[str] | None
    within: str | None

    @classmethod
    def of(cls, sample: str | None, search: str | None, regex: bool, within: str | None) -> Self:
        if search is None:
            if regex or within:
                raise BadInput(f"{'--regex' if regex else '--in'} needs --search TEXT.")
            return cls(sample, None, None)
        try:
            return cls(sample, re.compile(search if regex else re.escape(search), re.IGNORECASE), within)
        except re.error as error:
            raise BadInput(f"--search {search!r} is not a regular expression: {error}.") from None

    @property
    def is_narrowed(self) -> bool:
        return self.sample is not None or self.pattern is not None

    def places_in(self, group: TrainedGroup) -> list[int]:
        if self.sample not in (None, group.rollouts[0].sample_id):
            return []
        if not self.pattern or (self.within != "completion" and self.pattern.search(group.prompt or "")):
            return list(range(len(group.rollouts)))
        searched = [] if self.within == "prompt" else group.rollouts
        return [place for place, one in enumerate(searched) if self.pattern.search(_completion(one))]


def print_rollouts(
    run: RunFolder, round: int | None, step: int | None, search: Search, limit: int | None, *, as_json: bool
) -> None:
    notes: dict[str, None] = {}
    training = Training(run, notes.setdefault)
    if not (steps := training.chosen_steps(round, step)):
        where = "" if round is None else f" of round {round}"
        why = " ".join([*notes, training.why_steps_are_missing()])
        raise BadInput(f"Run {run.name} has no training rollouts{where}. {why}".strip())
    means, stdout = _Means(steps), sys.stdout

    def matches() -> Iterator[Match]:
        for group in training.groups(steps):
            means.add(group, places := search.places_in(group))
            yield from ((group, place) for place in places)
        if step is None and (why := training.why_steps_are_missing()):
            notes[why] = None

    with redirect_stdout(sys.stderr):  # A user's estimator may print.
        if as_json:
            # The counts follow the rows, so that each row can be written as it is read.
            stdout.write(f'{{\n "run": {json.dumps(run.name)},\n "rollouts": [')
            _write_json_rows(matches() if limit is None else deque(matches(), limit), stdout)
            rest = {"searched": means.searched, "matches": means.matches, "notes": list(notes)}
            print("\n ]," + json.dumps(rest, indent=1).removeprefix("{"), file=stdout)
            return
        shown = deque(matches(), _SHOWN if limit is None else limit)
    for group, places in _by_group(shown):
        print(sanitize("\n".join(_group_lines(group, places))), end="\n\n")
    span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    count = (
        f"{means.matches:,} of {means.searched:,} rollouts match"
        if search.is_narrowed
        else f"{means.searched:,} rollouts"
    )
    cut = f" The last {len(shown):,} are shown (--limit)." if 0 < len(shown) < means.matches else ""
    table = [means.table(search.is_narrowed)] if means.matches else []
    print(sanitize("\n".join([f"Run {run.name}, {span}: {count}.{cut}", *table, *notes])))


class _Means:
    """The matches' means over stretches of steps. A hack shows as a share that grows, with a positive advantage."""

    def __init__(self, steps: Sequence[int]) -> None:
        stretches = np.array_split(steps, min(len(steps), _ROWS_OF_MEANS))
        self._stretch = {
            int(step): str(own[0]) if len(own) == 1 else f"{own[0]}-{own[-1]}" for own in stretches for step in own
        }
        self._searched = dict.fromkeys(self._stretch.values(), 0)
        self._matches = dict.fromkeys(self._stretch.values(), 0)
        self._values: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    @property
    def searched(self) -> int:
        return sum(self._searched.values())

    @property
    def matches(self) -> int:
        return sum(self._matches.values())

    def add(self, group: TrainedGroup, places: Sequence[int]) -> None:
        self._searched[stretch := self._stretch[group.step]] += len(group.rollouts)
        self._matches[stretch] += len(places)
        for place in places:
            one = group.rollouts[place]
            figures = {"advantage": group.advantages[place], "reward": one.reward, "score": one.score}
            figures |= {f"parts/{name}": value for name, value in one.parts.items()} | {"tokens": one.completion_tokens}
            for name, value in figures.items():
                self._values[name][stretch] += [] if value is None else [value]

    def table(self, is_narrowed: bool) -> str:
        columns = {"steps": list(self._searched)}
        if is_narrowed:
            counts = zip(self._matches.values(), self._searched.values(), strict=True)
            columns["matches"] = [f"{found:,} ({found / max(1, searched):.0%})" for found, searched in counts]
        for name, values in self._values.items():
            # The advantages of whole groups add up to nothing.
            if any(values.values()) and (is_narrowed or name != "advantage"):
                form = {"advantage": "+z.3f", "tokens": ".1f"}.get(name, ".3f")
                columns[name] = [f"{np.mean(values[own]):{form}}" if values[own] else "-" for own in self._searched]
        return pd.DataFrame(columns).to_string(index=False, col_space=8)


def _by_group(matches: Iterable[Match]) -> Iterator[tuple[TrainedGroup, list[int]]]:
    return ((group, [place for _, place in own]) for group, own in groupby(matches, lambda match: match[0]))


def _completion(rollout: Rollout) -> str:
    return transcript(episode) if (episode := episode_of(rollout)) else rollout.text


def _write_json_rows(matches: Iterable[Match], file: TextIO) -> None:
    rows = (row for group, places in _by_group(matches) for row in map(group.rows().__getitem__, places))
    for count, row in enumerate(rows):
        nested = {name: json.loads(row[name]) for name in ("messages", "extras") if name in row}
        file.write(",\n" if count else "\n")
        file.write(textwrap.indent(json.dumps(without_nan(row | nested), indent=1), "  "))


def _group_lines(group: TrainedGroup, places: Sequence[int]) -> Iterator[str]:
    first = group.rollouts[0]
    source = f", from {first.source}" if first.source else ""
    yield f"Step {group.step} (round {group.round}, step {group.step_in_round}), sample {first.sample_id}{source}"
    if group.prompt:
        yield indented("prompt:", group.prompt, 2)
    if group.sample and group.sample.answer is not None:
        yield indented("answer:", answer_text(group.sample.answer), 2)
    for place in places:
        one = group.rollouts[place]
        yield f"  [{one.index}] {_grades(one, group.shaped_rewards[place], group.advantages[place])}"
        if one.extras:
            yield indented("logged:", one.extras, 6)
        if episode := episode_of(one):
            yield from (indented(f"{entry.label}:", entry.text, 6) for entry in read_entries(episode))
        else:
            # The bar keeps a model's text from passing for one of these lines.
            yield textwrap.indent(sanitize(one.text.strip()) or "(empty)", "      | ", lambda line: True)


def _grades(one: Rollout, shaped_reward: float | None, advantage: float | None) -> str:
    length = f"{one.completion_tokens:,} tokens{_ENDINGS.get(one.finish_reason, '')}"
    if one.reward is None:
        return f"not graded: {' '.join(str(one.error).split())}; {length}"
    parts = ", ".join(f"{name} {score_text(value)}" for name, value in one.parts.items())
    figures = [f"reward {one.reward:.3f}" + (f" ({parts})" if parts else "")]
    figures += [] if shaped_reward in (None, one.reward) else [f"{shaped_reward:.3f} after the length penalty"]
    figures += [] if advantage is None else [f"advantage {advantage:+.3f}"]
    return "; ".join([*figures, f"score {score_text(one.score)}", length])
