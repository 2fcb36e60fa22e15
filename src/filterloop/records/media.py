"""Images and videos: as a row names them, as intake found them, and as a model is shown them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pyarrow as pa
from pydantic import Field

from filterloop.privacy import without_credentials
from filterloop.records.stored import Record, read_table, write_rows

Kind = Literal["image", "video"]
EMBEDDED = "embedded:"


@dataclass(frozen=True)
class MediaInfo:
    """A medium's metadata. A video is resampled to a constant `rate`, and its crop keeps `frames` of the frames."""

    digest: str
    height: int
    width: int
    frames: int = 1
    rate: float = 1.0
    first_frame: int = 0


@dataclass(frozen=True)
class Medium:
    kind: Kind
    location: str
    """A path as the row gives it, a URL, or EMBEDDED and a digest."""
    start: float | None = None
    end: float | None = None
    facts: MediaInfo | None = None
    """Intake fills in this metadata."""
    content: bytes | None = field(default=None, repr=False, compare=False)
    """An embedded medium's file, until intake has stored it."""

    @property
    def is_url(self) -> bool:
        return "://" in self.location

    @property
    def is_path(self) -> bool:
        return self.content is None and not self.is_url

    @property
    def label(self) -> str:
        """The location without credentials, for messages."""
        return without_credentials(self.location) if self.is_url else self.location

    @property
    def identity(self) -> list[object]:
        return [self.location, self.start, self.end]

    @property
    def known(self) -> MediaInfo:
        assert self.facts is not None, "the sample has not been through intake"
        return self.facts


@dataclass(frozen=True)
class View:
    """The size at which a model sees a medium, and the frames that it sees, counted from the start of the crop."""

    height: int
    width: int
    indices: tuple[int, ...] = (0,)

    @property
    def pixels(self) -> int:
        return self.height * self.width * len(self.indices)


@dataclass(frozen=True)
class PromptMedium:
    """A medium in a prompt. It holds no pixels, so that a step's prompts take no more memory than their tokens."""

    medium: Medium
    view: View
    spans: tuple[range, ...]
    """The ranges of the prompt's tokens that stand for the medium."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.spans))


class MediaAccess(Record):
    """The paths and limits that a worker needs, beside its config, to read the samples' media."""

    cache: Path | None = None
    bundle: Path | None = None
    most: dict[str, int] = Field({})
    """The most images and videos that an engine is given with one prompt."""


MediaFiles = dict[tuple[int, str], str | None]
"""The digest of each file that intake looked for, by its data file's place in `data.sources` and its location."""

_FILES_SCHEMA = pa.schema({"source": pa.int32(), "location": pa.string(), "digest": pa.string()})


def write_media_files(path: Path, files: MediaFiles) -> None:
    rows = ({"source": source, "location": location, "digest": digest} for (source, location), digest in files.items())
    write_rows(path, rows, _FILES_SCHEMA)


def read_media_files(path: Path) -> MediaFiles:
    return {(row["source"], row["location"]): row["digest"] for row in read_table(path).to_pylist()}
