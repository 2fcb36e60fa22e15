"""How data files are read, with no model and no config."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from filterloop.config.data_options import data_settings
from filterloop.config.task import MediaConfig
from filterloop.data.answers import answer_vet
from filterloop.data.io.sources import find_files
from filterloop.data.reading import PAST_THE_END, SampleReader
from filterloop.records.intake import SetAside
from filterloop.records.media import Medium
from filterloop.records.samples import Sample
from filterloop.report.text import without_nan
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
    """Reads the sources as one split. The options are those under `data`. Raises BadInput for an unreadable file."""
    settings = data_settings(sources, format, columns, media_root)
    files = find_files(settings.train, Home.locate().downloads)
    first = SampleReader(settings, lambda sample: None, takes_media=True, files=files)
    vet = answer_vet(islice(first.samples("train", "train", settings.train), _ROWS_TO_INFER_THE_TASK))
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
