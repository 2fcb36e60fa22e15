"""`filterloop inspect`: how one data file is read, with no model and no config."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from filterloop import plugins
from filterloop.config.media import MediaConfig
from filterloop.config.task import DataConfig
from filterloop.data.reading import PAST_THE_END, SampleReader
from filterloop.errors import BadInput
from filterloop.records.media import Medium
from filterloop.records.samples import Sample, describe_set_aside
from filterloop.report.text import printable


def inspect_file(file: Path, format_name: str, *, opens_media: bool, media_root: Path | None, as_json: bool) -> None:
    settings = DataConfig(
        train=[str(file.absolute())],
        format=plugins.anchor(format_name, Path.cwd()),
        media_root=media_root and str(media_root),
    )
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        prober = None
        if opens_media:
            from filterloop.media.budget import Budget
            from filterloop.media.cache import MediaCache
            from filterloop.media.prober import Prober

            prober = stack.enter_context(Prober(settings, Budget(MediaConfig()), MediaCache(None), bundle=None))
        reader = SampleReader(settings, lambda sample: None, takes_media=True, prober=prober)
        samples = list(reader.samples("train", "train", settings.train))
    format_found = next((name for name, _ in reader.formats.most_common(1)), format_name)
    if as_json:
        found = {
            "format": format_found,
            "samples": [_described(sample) for sample in samples],
            "set_aside": [row.model_dump(exclude={"file"}) for row in reader.set_aside],
            "spans_past_the_end": reader.remarks[PAST_THE_END],
        }
        print(json.dumps(found, indent=1))
    if not samples:
        raise BadInput("\n  ".join([f"{file} has no usable rows.", *describe_set_aside(reader.set_aside)]))
    if not as_json:
        lines = [f"{file}: {len(samples)} samples, read as {format_found}.", *describe_set_aside(reader.set_aside)]
        lines += reader.warnings
        if not opens_media and (count := sum(len(sample.media) for sample in samples)):
            lines.append(f"Its {count} images and videos were not opened. Add --media to check them.")
        first = json.dumps(_described(samples[0]), indent=1, ensure_ascii=False)
        print(printable("\n".join([*lines, "", "The first sample:", first])))


def _described(sample: Sample) -> dict[str, Any]:
    media = iter(sample.media)
    messages = [message | {"content": _with_media(message["content"], media)} for message in sample.messages]
    # JSON has no NaN, which a table's empty cell may hold.
    answer = json.loads(json.dumps(sample.answer), parse_constant=lambda name: None)
    return {"id": sample.id, "messages": messages, "answer": answer, "source": sample.source}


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
