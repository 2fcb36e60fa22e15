"""The pixels of a medium: the one source for intake, the trainer and every engine."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

import av
import numpy as np
from PIL import Image

from filterloop.errors import Broken, StageFailed
from filterloop.media import video
from filterloop.media.cache import Arrays, MediaCache
from filterloop.media.images import read_image
from filterloop.media.models import VERSION
from filterloop.media.read_ahead import ReadAhead
from filterloop.media.timelines import Timeline
from filterloop.media.video import Pixels
from filterloop.records.media import EMBEDDED, Facts, Medium, View

DECODER = (VERSION, av.__version__)

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def read_timeline(cache: MediaCache, open_file: Opener, digest: str) -> Timeline:
    def scan() -> Arrays:
        with open_file() as file:
            return vars(video.scan(file))

    stored = cache.arrays([DECODER, digest], scan)
    return Timeline(**{name: value if np.ndim(value) else np.asarray(value).item() for name, value in stored.items()})


def read_frames(cache: MediaCache, open_file: Opener, facts: Facts, view: View) -> Pixels:
    def decode() -> Arrays:
        timeline = read_timeline(cache, open_file, facts.digest)
        wanted = timeline.on_screen(facts.first_frame + np.array(view.indices)).tolist()
        with open_file() as file:
            return {"pixels": video.decode(file, timeline, wanted, view.height, view.width)}

    pixels: Pixels = cache.arrays([DECODER, facts.digest, facts.first_frame, vars(view)], decode)["pixels"]
    return pixels


class Library:
    def __init__(self, folders: Sequence[Path], bundle: Path | None, cache: MediaCache) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._bundle_files = [bundle] if bundle else []
        self._cache = cache
        self.ahead = ReadAhead(self._decode)

    def look_also_in(self, folders: Sequence[Path], bundle: Path) -> None:
        """For the media of a second intake. Call it before any pixels are asked for."""
        self._folders = list(dict.fromkeys([*self._folders, *folders]))
        self._bundle_files.append(bundle)

    def pixels(self, medium: Medium, view: View) -> Pixels:
        """[frames, height, width, 3]"""
        return self.ahead.take(medium, view)

    def _decode(self, medium: Medium, view: View) -> Pixels:
        try:
            if medium.kind == "video":
                return read_frames(self._cache, lambda: self._open(medium), medium.known, view)
            with self._open(medium) as file:
                return np.array(read_image(file).resize((view.width, view.height), Image.Resampling.BICUBIC))[None]
        except Broken as error:
            raise StageFailed(
                f"{medium.location} could be read at intake, but now {error}. Put it back, or let `filterloop resume` "
                "take the media in anew."
            ) from None

    @cached_property
    def _bundled(self) -> dict[str, zipfile.ZipFile]:
        bundles = [zipfile.ZipFile(file) for file in self._bundle_files if file.exists()]
        return {digest: bundle for bundle in bundles for digest in bundle.namelist()}

    @contextmanager
    def _open(self, medium: Medium) -> Iterator[IO[bytes]]:
        """Samples hold no absolute paths, so that moving the data changes no key. A file is known by its content."""
        digest = medium.known.digest
        if medium.location.startswith(EMBEDDED):
            file = self._bundled[digest].open(digest)
        else:
            paths = (folder / medium.location for folder in self._folders)
            if (path := next((path for path in paths if self._cache.digest(path) == digest), None)) is None:
                raise Broken("it is gone or has been changed")
            file = path.open("rb")
        with file:
            yield file
