"""How data files are read with no model and no config, and which samples have an answer that nothing could match."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from filterloop.config.loading import data_settings
from filterloop.config.task import DataConfig, MediaConfig
from filterloop.data.formats.fields import find_key, get_field
from filterloop.data.io.sources import find_files
from filterloop.data.reading import PAST_THE_END, SampleCheck, SampleReader
from filterloop.errors import BadInput
from filterloop.records.intake import SetAside
from filterloop.records.media import Medium
from filterloop.records.samples import Sample
from filterloop.report.text import without_nan
from filterloop.rewards.answers.options import OPTION_KEYS, letters_named, option_texts
from filterloop.rewards.builtin import why_unmatchable
from filterloop.store.home import Home

_ROWS_TO_INFER_THE_TASK = 200


@dataclass(frozen=True)
class Inspection:
    format: str
    """The format of most rows."""
    samples: list[Sample]
    set_aside: list[SetAside]
    warnings: list[str]
    spans_past_the_end: int


def inspect(
    *sources: str | Path,
    format: str = "auto",
    columns: Mapping[str, str | None] | None = None,
    open_media: bool = False,
    media_root: str | Path | None = None,
) -> Inspection:
    """Read the sources as one split. The options are those under `data`. Raise BadInput for an unreadable file."""
    settings = data_settings(sources, format, columns, media_root)
    files = find_files(settings.train, Home.locate().downloads)
    first = SampleReader(settings, lambda sample: None, takes_media=True, files=files)
    vet = answer_check(islice(first.samples("train", "train", settings.train), _ROWS_TO_INFER_THE_TASK))
    with ExitStack() as stack:
        prober = None
        if open_media:
            from filterloop.media.budget import Budget
            from filterloop.media.cache import MediaCache
            from filterloop.media.prober import Prober

            prober = stack.enter_context(Prober(settings, Budget(MediaConfig()), MediaCache(None), bundle=None))
        reader = SampleReader(settings, vet, takes_media=True, prober=prober, files=files)
        samples = list(reader.samples("train", "train", settings.train))
    found = next((name for name, _ in reader.formats.most_common(1)), format)
    return Inspection(found, samples, reader.set_aside, reader.warnings, reader.remarks[PAST_THE_END])


def answer_check(first_samples: Iterable[Sample]) -> SampleCheck:
    """Find answers that no completion could match. A judge can grade prose, so that is refused only in mathematics."""
    are_values = [_is_a_value(sample.answer) for sample in first_samples]
    is_mathematics = sum(are_values) >= len(are_values) / 2

    def check(sample: Sample) -> None:
        columns, answer = sample.columns, sample.answer
        is_a_solution = find_key(columns, ("problem", "question")) and answer == get_field(columns, ("solution",))
        if option_texts(get_field(columns, OPTION_KEYS)):
            if isinstance(answer, str | int | float) and not letters_named(sample):
                raise ValueError("its answer is none of its options, so no completion could match it")
        elif isinstance(answer, str) and (is_mathematics or is_a_solution) and (reason := why_unmatchable(answer)):
            raise ValueError(f"{reason}, so no completion could match it")

    return check


def _is_a_value(answer: object) -> bool:
    text = str(answer).strip()
    is_short = len(text.split()) <= 3 or text.startswith(("$", "\\"))
    return isinstance(answer, str | int | float) and is_short and any(map(str.isdigit, text))


def sample_json(sample: Sample) -> dict[str, Any]:
    media = iter(sample.media)
    messages = [message | {"content": _with_media(message["content"], media)} for message in sample.messages]
    described = {"id": sample.id, "messages": messages, "answer": without_nan(sample.answer), "source": sample.source}
    return described | ({"tools": sample.tools} if sample.tools else {})


def _with_media(content: Any, media: Iterator[Medium]) -> Any:
    if isinstance(content, str):
        return content
    return [part if part["type"] == "text" else _part(next(media)) for part in content]


def _part(medium: Medium) -> dict[str, Any]:
    part: dict[str, Any] = {"type": medium.kind, medium.kind: medium.label}
    part |= {"video_start": medium.start, "video_end": medium.end}
    if facts := medium.facts:
        part |= {"width": facts.width, "height": facts.height}
        part["seconds"] = facts.frames / facts.rate if medium.kind == "video" else None
    return {name: value for name, value in part.items() if value is not None}


def files_of(settings: DataConfig) -> dict[str, list[Path]]:
    """Return each source's local files. Raise BadInput for generated data, which has none."""
    found = find_files(settings.train, Home.locate().downloads)
    if generated := [source for source in settings.train if source not in found]:
        raise BadInput(f"{generated[0]} is made when it is needed, and has no file.")
    return found
