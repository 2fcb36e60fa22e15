"""What a child process finds out about one media file, by reading all that a model would be shown of it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from filterloop.errors import Broken
from filterloop.media.budget import Budget
from filterloop.media.cache import MediaCache
from filterloop.media.images import read_image
from filterloop.media.library import read_frames, read_timeline
from filterloop.media.timelines import cropped
from filterloop.records.media import Facts, Kind


@dataclass(frozen=True)
class Probe:
    kind: Kind
    file: Path
    digest: str
    start: float | None
    end: float | None
    already_cut: Literal["auto", True, False]


def prepare_to_probe(budget: Budget, cache: MediaCache) -> Callable[[Probe], Facts | Broken]:
    def answer(probe: Probe) -> Facts | Broken:
        try:
            return _facts(probe, budget, cache)
        except Broken as error:
            return error

    return answer


def _facts(probe: Probe, budget: Budget, cache: MediaCache) -> Facts:
    def open_file() -> IO[bytes]:
        return probe.file.open("rb")

    if probe.kind == "image":
        with open_file() as file:
            image = read_image(file)
        return Facts(probe.digest, image.height, image.width)
    timeline = read_timeline(cache, open_file, probe.digest)
    frames, rate = timeline.even_frames()
    kept = cropped(frames, rate, probe.start, probe.end, probe.already_cut)
    facts = Facts(probe.digest, timeline.height, timeline.width, len(kept), rate, kept.start)
    read_frames(cache, open_file, facts, budget.video(facts))
    return facts
