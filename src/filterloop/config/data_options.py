"""The data settings of a command that is given files, and no config."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from filterloop import plugins
from filterloop.config.paths import anchored
from filterloop.config.task import DataConfig
from filterloop.errors import BadInput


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
