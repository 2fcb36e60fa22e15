"""Telling our folders from the user's. FILTERLOOP_HOME may have a `work/`, `stages/` or `downloads/` of theirs."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from filterloop.files import is_partial
from filterloop.files.claims import was_ever_claimed
from filterloop.store.home import STAGE_FOLDER, Home

_DOWNLOAD = re.compile(r"[0-9a-f]{64}")


def key_name(folder: Path) -> str:
    """The name of a stage's work folder and lock."""
    return "-".join(folder.name.split("-")[:2])


def stage_folders(home: Home, recorded: Collection[str] = ()) -> list[Path]:
    """Return the folders under stages/ and work/ that a key file or a run's record proves to be ours."""
    entries = [*sorted(home.folder.glob("stages/*")), *sorted(home.folder.glob("work/*"))]
    named = [entry for entry in entries if STAGE_FOLDER.fullmatch(entry.name) and _is_real_folder(entry)]
    # Publishing takes the key file out of the work folder, so the published folder vouches for what is left.
    proven = {*recorded, *(key_name(folder) for folder in named if _has_key_file(folder))}
    return [folder for folder in named if key_name(folder) in proven]


def download_folders(home: Home) -> list[Path]:
    """Return our download folders: each is named by a digest, holds one file, and was made under a claim."""
    if not was_ever_claimed(home.downloads):
        return []
    named = (entry for entry in sorted(home.downloads.glob("*")) if _DOWNLOAD.fullmatch(entry.name))
    return [folder for folder in named if _is_real_folder(folder) and _holds_one_download(folder)]


def _is_real_folder(path: Path) -> bool:
    """filterloop makes no links here, and a link's target may belong to another store."""
    return path.is_dir() and not path.is_symlink()


def _has_key_file(folder: Path) -> bool:
    for file in (folder / "key.json", folder / "output/key.json"):
        try:
            key = json.loads(file.read_bytes())
            return "format_version" in key and folder.name.startswith(f"{key['stage']}-")
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return False


def _holds_one_download(folder: Path) -> bool:
    whole = [entry for entry in folder.iterdir() if not is_partial(entry)]
    return len(whole) <= 1 and all(entry.is_file() and not entry.is_symlink() for entry in whole)
