"""Following a FILTERLOOP_HOME that was moved or copied. MLflow, adapters and run records all hold absolute paths."""

import json
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from filterloop.config.yaml_text import parse_yaml, yaml_text
from filterloop.errors import BadInput
from filterloop.files import write_text
from filterloop.store.adapters import ADAPTER_CONFIG, base_of, set_base
from filterloop.store.file_systems import require_locks
from filterloop.store.gc.ownership import stage_folders
from filterloop.store.home import Home
from filterloop.store.runs import run_folders


def open_home(*, create: bool = False) -> Home:
    home = Home.locate()
    require_locks(home.folder, "FILTERLOOP_HOME")
    if create:
        home.subfolder("runs")
    note = home.folder / "location"
    if not (home.folder / "runs").is_dir() or _noted_location(note) == home.folder:
        return home
    with FileLock(home.lock("mlflow")):
        if old := _noted_location(note):
            _follow(home, old)
        # The note is written last, so that a move that was only half followed is followed again.
        write_text(note, str(home.folder))
    return home


def _noted_location(note: Path) -> Path | None:
    if not note.exists():
        return None
    text = note.read_text("utf-8", errors="replace") if note.is_file() else ""
    if not text.startswith("/") or "\n" in text:
        raise BadInput(
            f"{note} is not filterloop's, which needs that name to note where the store is. "
            "Rename it, or set FILTERLOOP_HOME to another folder."
        )
    return Path(text)


def _follow(home: Home, old: Path) -> None:
    move = partial(_moved, old=old, new=home.folder)
    for run in run_folders(home):
        if run.stored_summary() or run.damaged_file():
            for file in run.folder.rglob("*.json"):
                _rewrite(file, json.loads, move, partial(json.dumps, indent=1))
            _rewrite(run.config, parse_yaml, move, yaml_text)
    for stage in stage_folders(home):
        for file in stage.glob(f"*/step-*/{ADAPTER_CONFIG}"):
            if (base := base_of(file.parent)) != (moved := move(base)):
                set_base(file.parent, moved)
    if home.database.exists():
        _follow_in_mlflow(home, str(Home(old).artifacts))


def _rewrite(file: Path, parse: Callable[[bytes], Any], move: Callable[[Any], Any], dump: Callable[[Any], str]) -> None:
    """A missing or damaged record must not keep the other runs from following."""
    try:
        before = parse(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return
    if (after := move(before)) != before:
        write_text(file, dump(after))


def _moved(value: Any, old: Path, new: Path) -> Any:
    if isinstance(value, dict):
        return {name: _moved(item, old, new) for name, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, old, new) for item in value]
    if not isinstance(value, str) or not value.startswith("/"):
        return value
    if Path(value).is_relative_to(old):
        return value if Path(value).is_relative_to(new) and not old.is_relative_to(new) else _under(value, old, new)
    # A project's folder often moves as a whole: its data and code with its .filterloop.
    if Path(value).is_relative_to(old.parent):
        beside = _under(value, old.parent, new.parent)
        if not _exists(value) and _exists(beside):
            return beside
    return value


def _under(path: str, old: Path, new: Path) -> str:
    return str(new / Path(path).relative_to(old))


def _exists(path_or_function: str) -> bool:
    return any(map(os.path.exists, (path_or_function, path_or_function.rpartition(":")[0])))


def _follow_in_mlflow(home: Home, old: str) -> None:
    """In SQL, because MLflow has no call that changes where artifacts are."""
    with closing(sqlite3.connect(home.database, timeout=60)) as database, database:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old",
                {"old": old, "new": str(home.artifacts)},
            )
