"""The table of samples, as columns for the page's script. Each sample has a row; some have details and thumbnails."""

import base64
import io
from collections.abc import Sequence
from itertools import islice
from typing import Any

import av
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from filterloop.curriculum.histories import Histories, RoundFiles, Statuses, round_numbers
from filterloop.errors import StageFailed
from filterloop.media.cache import MediaCache
from filterloop.media.library import MediaLibrary
from filterloop.records.intake import Splits
from filterloop.records.ledger import Example, SampleRound
from filterloop.records.media import Medium, View
from filterloop.records.samples import Ids, Sample, message_text, read_samples, stream_samples
from filterloop.records.stored import read_table
from filterloop.report.decisions import decision_sentence, evidence_sentence, example_label
from filterloop.report.episodes import ending_sentence, fit_entries, read_entries
from filterloop.report.html.source import STATUS_COLOURS, STATUSES, RoundStatuses, Source
from filterloop.report.text import answer_text, round_title, sanitize_all, shortened

_LONGEST_TEXT, _SHORTEST_COMPLETION = 4000, 400
_LONGEST_EPISODE, _SHORTEST_EPISODE, _LONGEST_ENTRY = 20_000, 1000, 1500
_CHARACTERS_OF_COMPLETIONS = 12_000_000
Thumbnail = dict[str, str]
_LONGEST_SIDES = {"image": 256, "video": 128}
_FRAMES = 4
_MEDIA_OF_A_SAMPLE = 4
MOST_ROWS = 100_000
_PROMPT_IN_A_ROW, _ANSWER_IN_A_ROW = 200, 60
_AT_ONCE = 2000
Rows = NDArray[np.intp]


class SampleTable:
    def __init__(self, source: Source, splits: Splits) -> None:
        self._source = source
        self._splits = splits
        self._ids: Ids = read_table(splits.file("train"), ["id"])["id"]
        self.standings: list[RoundStatuses] = []
        statuses = Statuses()
        for number in filter(source.is_whole, round_numbers(source.summary)):
            with source.unless_unreadable(f"The ledger ({round_title(number)})"):
                if files := RoundFiles.find(source.summary, number):
                    self.standings.append(RoundStatuses.of(files, statuses.judge(files, files.ledger()), self._ids))

    def content(self, details: int, thumbnails: int) -> dict[str, Any]:
        order = self._rare_changes_first()[:MOST_ROWS]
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

    def _rare_changes_first(self) -> Rows:
        """Interleave the samples by their first and last status, so that rare changes come early."""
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
            columns["ids"] += sanitize_all([sample.id for sample in samples])
            columns["sources"] += sanitize_all([sample.source or "" for sample in samples])
            columns["prompts"] += _excerpts([_question(sample) for sample in samples], _PROMPT_IN_A_ROW)
            columns["answers"] += _excerpts([answer_text(sample.answer) for sample in samples], _ANSWER_IN_A_ROW)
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
    return message_text((asked or sample.messages)[-1]) if sample.messages else ""


def _excerpts(texts: Sequence[str], longest: int) -> list[str]:
    return [shortened(text.strip(), longest) for text in sanitize_all(texts)]


def _round_columns(standing: RoundStatuses, rows: Rows) -> dict[str, Any]:
    words, places = standing.decisions()
    return {
        "key": str(standing.files.number),
        "title": standing.title,
        "statuses": standing.statuses[rows].tolist(),
        "percents": (standing.table["score"] * 100).round().fillna(-1).to_numpy(int)[rows].tolist(),
        "decisionWords": sanitize_all(words),
        "decisions": places[rows].tolist() if standing.files.filtered else None,
    }


def describe_samples(
    source: Source, samples: Sequence[Sample], histories: dict[str, list[SampleRound]]
) -> list[dict[str, Any]]:
    count = sum(len(one.examples) for rounds in histories.values() for one in rounds)
    room = _CHARACTERS_OF_COMPLETIONS // max(1, count)
    return [_describe(source, sample, histories[sample.id], room) for sample in samples]


def _describe(source: Source, sample: Sample, rounds: Sequence[SampleRound], room: int) -> dict[str, Any]:
    """`room` is each completion's or episode's share of the page, in characters."""
    parts = [(str(message["role"]), message_text(message, "[media] ")) for message in sample.messages]
    parts += [(medium.kind, medium.label) for medium in sample.media]
    parts += [("answer", answer_text(sample.answer))] if sample.answer is not None else []
    if any(len(text) > _LONGEST_TEXT for _, text in parts):
        source.leave_out(f"Messages and answers of more than {_LONGEST_TEXT:,} characters lack their middle.")
    return {
        "parts": _labelled(parts, _LONGEST_TEXT),
        "rounds": {str(one.round): _describe_round(source, one, room) for one in rounds},
    }


def _describe_round(source: Source, one: SampleRound, room: int) -> dict[str, Any]:
    config = None if source.summary.only_scores else source.settings(one.round)
    sentences = evidence_sentence(one), decision_sentence(one, config) if config else ""
    longest = max(_SHORTEST_COMPLETION, min(_LONGEST_TEXT, room))
    examples = [(example_label(example), example.text) for example in one.examples if not example.episode]
    if any(len(text) > longest for _, text in examples):
        source.leave_out(f"Completions of more than {longest:,} characters lack their middle.")
    (evidence, decision), *completions = _labelled([sentences, *examples], longest)
    told = {"evidence": evidence, "decision": decision, "completions": completions}
    episodes = [_describe_episode(source, example, room) for example in one.examples if example.episode]
    return told | ({"episodes": episodes} if episodes else {})


def _describe_episode(source: Source, example: Example, room: int) -> dict[str, Any]:
    assert example.episode
    whole, characters = read_entries(example.episode), max(_SHORTEST_EPISODE, min(_LONGEST_EPISODE, room))
    if (entries := fit_entries(whole, characters, _LONGEST_ENTRY)) != whole:
        source.leave_out(
            f"Episodes are shortened to about {characters:,} characters, and each of their texts to "
            f"{min(characters, _LONGEST_ENTRY):,} at most. `filterloop why --json` has them whole."
        )
    [(label, ending)] = _labelled([(example_label(example), ending_sentence(example))], _SHORTEST_COMPLETION)
    return {"label": label, "entries": entries, "ending": ending}


def _labelled(pairs: Sequence[tuple[str, str]], longest: int) -> list[list[str]]:
    texts = [shortened(text, longest) for text in sanitize_all([text for pair in pairs for text in pair])]
    return [texts[place : place + 2] for place in range(0, len(texts), 2)]


def make_thumbnails(source: Source, splits: Splits, samples: Sequence[Sample]) -> dict[str, list[Thumbnail]]:
    """Return each sample's thumbnails by its id."""
    if not source.config:
        return {}
    # With no room in the cache, they cannot push out frames that training needs.
    library = MediaLibrary(
        source.config.data.media_folders(), splits.media_bundle, MediaCache(source.home.media_cache, 0)
    )
    wanted = {one.id: [(medium, _view(medium)) for medium in one.media[:_MEDIA_OF_A_SAMPLE]] for one in samples}
    library.ahead.expect({"all": [pair for pairs in wanted.values() for pair in pairs]})
    found: dict[str, list[Thumbnail]] = {name: [] for name in wanted}
    unreadable = []
    try:
        for name, pairs in wanted.items():
            for medium, view in pairs:
                try:
                    found[name] += _pictures(library, medium, view)
                except (StageFailed, OSError, KeyError, av.FFmpegError):
                    unreadable.append(medium.label)
    finally:
        library.ahead.expect({})
    if unreadable:
        source.leave_out(
            f"Media that are gone or have changed since intake have no thumbnails: {len(unreadable):,}, "
            f"such as {unreadable[0]}."
        )
    if any(len(sample.media) > _MEDIA_OF_A_SAMPLE for sample in samples):
        source.leave_out(f"Only the first {_MEDIA_OF_A_SAMPLE} media of a sample have thumbnails.")
    return found


def _view(medium: Medium) -> View:
    facts = medium.known
    scale = min(1, _LONGEST_SIDES[medium.kind] / max(facts.height, facts.width))
    middles = dict.fromkeys((2 * part + 1) * facts.frames // (2 * _FRAMES) for part in range(_FRAMES))
    return View(max(1, round(facts.height * scale)), max(1, round(facts.width * scale)), tuple(middles))


def _pictures(library: MediaLibrary, medium: Medium, view: View) -> list[Thumbnail]:
    pictures = []
    for index, pixels in zip(view.indices, library.pixels(medium, view), strict=True):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=75, optimize=True)
        caption = f"{index / medium.known.rate:.1f} s" if medium.kind == "video" else "image"
        pictures.append({"jpeg": base64.b64encode(file.getvalue()).decode(), "caption": caption})
    return pictures
