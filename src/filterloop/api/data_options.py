"""The options by which a single step reads its files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from filterloop import plugins
from filterloop.config.paths import anchored
from filterloop.config.task import DataConfig
from filterloop.data.sources import find_files
from filterloop.errors import BadInput
from filterloop.store.home import Home


def data_settings(
    sources: Sequence[str | Path],
    format: str,
    columns: Mapping[str, str | None] | None,
    media_root: str | Path | None = None,
) -> DataConfig:
    given = {
        "train": anchored("data.train", list(map(str, sources)), Path.cwd()),
        "format": plugins.anchor(format, Path.cwd()),
        "columns": dict(columns or {}),
        "media_root": media_root and str(media_root),
    }
    try:
        return DataConfig.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = "columns" if problem["loc"][0] == "columns" else "files"
        raise BadInput(f"{name}: {problem['msg'].removeprefix('Value error, ')}.") from None


def files_of(settings: DataConfig) -> dict[str, list[Path]]:
    """Each source's files on this machine, for a step that needs them to be files."""
    found = find_files(settings.train, Home.locate().downloads)
    if generated := [source for source in settings.train if source not in found]:
        raise BadInput(f"{generated[0]} is made when it is needed, and has no file.")
    return found
