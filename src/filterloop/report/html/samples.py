"""The table of samples, as columns for the page's script. Every sample has a row, and some have details."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from filterloop.curriculum.histories import Histories, RoundFiles, Statuses, round_numbers
from filterloop.records.intake import Splits
from filterloop.records.samples import Ids, Sample, message_text, read_samples, stream_samples
from filterloop.records.stored import read_table
from filterloop.report.excerpts import shortened
from filterloop.report.html.details import answer_text, describe_samples
from filterloop.report.html.source import Source
from filterloop.report.html.standings import STATUS_COLOURS, STATUSES, Standing
from filterloop.report.html.text import all_shown, round_title
from filterloop.report.html.thumbnails import make_thumbnails

MOST_ROWS = 100_000
_PROMPT_IN_A_ROW, _ANSWER_IN_A_ROW = 200, 60
_AT_ONCE = 2000
Rows = NDArray[np.intp]


class SampleTable:
    def __init__(self, source: Source, splits: Splits) -> None:
        self._source = source
        self._splits = splits
        self._ids: Ids = read_table(splits.file("train"), ["id"])["id"]
        self.standings: list[Standing] = []
        statuses = Statuses()
        for number in filter(source.is_whole, round_numbers(source.summary)):
            with source.unless_unreadable(f"The ledger ({round_title(number)})"):
                if files := RoundFiles.find(source.summary, number):
                    self.standings.append(Standing.of(files, statuses.judge(files, files.ledger()), self._ids))

    def content(self, details: int, thumbnails: int) -> dict[str, Any]:
        order = self._telling_first()[:MOST_ROWS]
        rows, detailed = np.sort(order), order[:details]
        self._say_what_is_left_out(len(rows), len(detailed))
        described = self._details(detailed, thumbnails)
        deciding = [one for one in self.standings if one.files.filtered and not one.files.refused]
        return self._texts(rows) | {
            "run": self._source.run.name,
            "statuses": [{"name": name, "colour": colour} for name, colour in STATUS_COLOURS.items()],
            "rounds": [_round_columns(standing, rows) for standing in self.standings],
            "inPool": deciding[-1].kept[rows].astype(int).tolist() if deciding else None,
            "details": dict(zip(np.searchsorted(rows, detailed).tolist(), described, strict=True)),
        }

    def _telling_first(self) -> Rows:
        """In turns from each way between a first and a last status, so that the rare ones are among the first."""
        shuffled = np.random.default_rng(0).permutation(len(self._ids))
        if not self.standings:
            return shuffled
        ways = pd.Series((self.standings[0].statuses * len(STATUSES) + self.standings[-1].statuses)[shuffled])
        return shuffled[np.argsort(ways.groupby(ways).cumcount().to_numpy(), kind="stable")]

    def _say_what_is_left_out(self, listed: int, detailed: int) -> None:
        if listed < len(self._ids):
            self._source.leave_out(f"The table lists {listed:,} of {len(self._ids):,} samples. The charts count all.")
        if detailed < listed:
            self._source.leave_out(
                f"{detailed:,} of {listed:,} samples have their whole prompt and their completions (--details). Of the "
                f"others, {_PROMPT_IN_A_ROW} characters of the prompt and {_ANSWER_IN_A_ROW} of the answer are shown "
                "and searched. `filterloop why` tells any sample's history."
            )

    def _texts(self, rows: Rows) -> dict[str, list[str]]:
        columns: dict[str, list[str]] = {"ids": [], "sources": [], "prompts": [], "answers": []}
        stream = stream_samples(self._splits.file("train"), self._ids.take(rows))
        while samples := list(islice(stream, _AT_ONCE)):
            columns["ids"] += all_shown([sample.id for sample in samples])
            columns["sources"] += all_shown([sample.source or "" for sample in samples])
            columns["prompts"] += _excerpts([_question(sample) for sample in samples], _PROMPT_IN_A_ROW)
            columns["answers"] += _excerpts([answer_text(sample) for sample in samples], _ANSWER_IN_A_ROW)
        return columns

    def _details(self, rows: Rows, thumbnails: int) -> list[dict[str, Any]]:
        source, ids = self._source, self._ids.take(rows).to_pylist()
        if not ids:
            return []
        samples, histories = read_samples(self._splits.file("train"), ids), Histories(ids)
        for files in (standing.files for standing in self.standings):
            with source.unless_unreadable(f"The completions ({round_title(files.number)})"):
                histories.add(files, files.ledger())
        with_media = [sample for sample in samples if sample.media]
        if len(with_media) > thumbnails:
            source.leave_out(f"Thumbnails are shown for {thumbnails:,} of the samples (--thumbnails).")
        pictures = make_thumbnails(source, self._splits, with_media[:thumbnails]) if with_media else {}
        described = describe_samples(source, samples, histories.rounds)
        return [told | {"thumbnails": pictures.get(name, [])} for name, told in zip(ids, described, strict=True)]


def _question(sample: Sample) -> str:
    asked = [message for message in sample.messages if message["role"] == "user"]
    return message_text((asked or sample.messages)[-1])


def _excerpts(texts: Sequence[str], longest: int) -> list[str]:
    return [shortened(text.strip(), longest) for text in all_shown(texts)]


def _round_columns(standing: Standing, rows: Rows) -> dict[str, Any]:
    words, places = standing.decisions()
    return {
        "key": str(standing.files.number),
        "title": standing.title,
        "statuses": standing.statuses[rows].tolist(),
        "percents": (standing.table["score"] * 100).round().fillna(-1).to_numpy(int)[rows].tolist(),
        "decisionWords": all_shown(words),
        "decisions": places[rows].tolist() if standing.files.filtered else None,
    }
