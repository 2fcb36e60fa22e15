"""Decodes, caches and prefetches the pixels of images and videos, for intake, the trainer and every engine."""

import warnings
import zipfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

import av
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from filterloop.errors import Broken, StageFailed
from filterloop.media import video
from filterloop.media.cache import Arrays, MediaCache
from filterloop.media.models import VERSION
from filterloop.media.video import Pixels, Timeline
from filterloop.records.media import EMBEDDED, MediaInfo, Medium, View

DecodeRequest = tuple[Medium, View]

# This holds about thirty videos at the default budget, at three bytes a pixel.
_PIXELS_HELD = 170 << 20
_THREADS = 2

# Some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

DECODER = (VERSION, av.__version__)

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class MediaLibrary:
    def __init__(self, folders: Sequence[Path], bundle: Path | None, cache: MediaCache) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._bundle_files = [bundle] if bundle else []
        self._cache = cache
        self.ahead = ReadAhead(self._decode)

    def look_also_in(self, folders: Sequence[Path], bundle: Path) -> None:
        """Add the media of a second intake. Call it before any pixels are asked for."""
        self._folders = list(dict.fromkeys([*self._folders, *folders]))
        self._bundle_files.append(bundle)

    def pixels(self, medium: Medium, view: View) -> Pixels:
        """Return an array of shape [frames, height, width, 3]."""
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
        """Find a file by its digest. Samples hold no absolute paths, so that moving the data changes no cache key."""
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


class ReadAhead:
    """Decodes media in background threads shortly before they are needed. Only one thread may call it."""

    def __init__(self, decode: Callable[[Medium, View], Pixels], most_pixels: int = _PIXELS_HELD) -> None:
        self._decode = decode
        self._most_pixels = most_pixels
        self._threads = ThreadPoolExecutor(_THREADS, "read-ahead")
        self._batches: dict[Hashable, dict[DecodeRequest, Future[Pixels] | None]] = {}
        """The requests of each batch that have not been taken yet. A request without a future waits for memory."""

    def expect(self, batches: Mapping[Hashable, Iterable[DecodeRequest]]) -> None:
        """Announce all upcoming batches, soonest first. A batch that the last call named keeps its progress."""
        for name in self._batches.keys() - batches.keys():
            for decoding in filter(None, self._batches[name].values()):
                decoding.cancel()
        self._batches = {
            name: self._batches[name] if name in self._batches else dict.fromkeys(batches[name]) for name in batches
        }
        self._start_what_fits()

    def take(self, medium: Medium, view: View) -> Pixels:
        """Return the pixels, decoding them now if they were not prefetched."""
        decoding = next(
            (batch.pop((medium, view)) for batch in self._batches.values() if (medium, view) in batch), None
        )
        is_under_way = decoding is not None and not decoding.cancel()
        self._start_what_fits()
        # A failed prefetch is tried again here, so that only the caller's own attempt raises an error.
        if decoding and is_under_way and decoding.exception() is None:
            return decoding.result()
        return self._decode(medium, view)

    def _start_what_fits(self) -> None:
        held = sum(view.pixels for batch in self._batches.values() for (_, view), decoding in batch.items() if decoding)
        for batch in self._batches.values():
            for (medium, view), decoding in batch.items():
                if decoding or view.pixels > self._most_pixels:
                    continue
                if (held := held + view.pixels) > self._most_pixels:
                    return
                batch[medium, view] = self._threads.submit(self._decode, medium, view)


def read_image(file: IO[bytes]) -> Image.Image:
    """Read an image as a viewer shows it: upright, in RGB, and with white behind transparent parts."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=[name for name in _FORMATS if name in _readable()])
            image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except UnidentifiedImageError:
        raise Broken(f"the file is not an image ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise Broken(f"the image has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise Broken("the image is cut short or damaged", str(error)) from None


def read_timeline(cache: MediaCache, open_file: Opener, digest: str) -> Timeline:
    def scan() -> Arrays:
        with open_file() as file:
            return vars(video.scan(file))

    stored = cache.arrays([DECODER, digest], scan)
    return Timeline(**{name: value if np.ndim(value) else np.asarray(value).item() for name, value in stored.items()})


def read_frames(cache: MediaCache, open_file: Opener, facts: MediaInfo, view: View) -> Pixels:
    def decode() -> Arrays:
        timeline = read_timeline(cache, open_file, facts.digest)
        wanted = timeline.on_screen(facts.first_frame + np.array(view.indices)).tolist()
        with open_file() as file:
            return {"pixels": video.decode(file, timeline, wanted, view.height, view.width)}

    pixels: Pixels = cache.arrays([DECODER, facts.digest, facts.first_frame, vars(view)], decode)["pixels"]
    return pixels


def _readable() -> set[str]:
    return set(Image.registered_extensions().values())


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255, which leaves a white page.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode.startswith("I") else (1 if values.max() <= 1 else 255)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
