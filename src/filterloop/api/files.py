"""The files that a single step reads."""

from pathlib import Path

from filterloop.config.task import DataConfig
from filterloop.data.io.sources import find_files
from filterloop.errors import BadInput
from filterloop.store.home import Home


def files_of(settings: DataConfig) -> dict[str, list[Path]]:
    """Returns each source's local files. Raises BadInput for generated data, which has none."""
    found = find_files(settings.train, Home.locate().downloads)
    if generated := [source for source in settings.train if source not in found]:
        raise BadInput(f"{generated[0]} is made when it is needed, and has no file.")
    return found
