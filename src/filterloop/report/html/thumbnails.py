"""Small pictures of samples' images, and of a few frames of their videos."""

import base64
import io
from collections.abc import Sequence

import av
from PIL import Image

from filterloop.errors import StageFailed
from filterloop.media.cache import MediaCache
from filterloop.media.library import Library
from filterloop.records.intake import Splits
from filterloop.records.media import Medium, View
from filterloop.records.samples import Sample
from filterloop.report.html.source import Source

Thumbnail = dict[str, str]

_LONGEST_SIDES = {"image": 256, "video": 128}
_FRAMES = 4
_MEDIA_OF_A_SAMPLE = 4


def make_thumbnails(source: Source, splits: Splits, samples: Sequence[Sample]) -> dict[str, list[Thumbnail]]:
    """By sample id."""
    if not source.config:
        return {}
    # With no room in the cache, they cannot push out frames that training needs.
    library = Library(source.config.data.media_folders(), splits.media_bundle, MediaCache(source.home.media_cache, 0))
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


def _pictures(library: Library, medium: Medium, view: View) -> list[Thumbnail]:
    pictures = []
    for index, pixels in zip(view.indices, library.pixels(medium, view), strict=True):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=75, optimize=True)
        caption = f"{index / medium.known.rate:.1f} s" if medium.kind == "video" else "image"
        pictures.append({"jpeg": base64.b64encode(file.getvalue()).decode(), "caption": caption})
    return pictures
