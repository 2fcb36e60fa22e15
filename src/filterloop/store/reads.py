"""What the user's code read for a stage: stored with it, and compared with what that code would read now."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from glob import has_magic
from pathlib import Path

from pydantic import Field

from filterloop.files import write_text
from filterloop.files.hashing import digest_of, file_digest
from filterloop.reads.notes import Note, known_variables_file, read_notes
from filterloop.reads.states import LARGE_FILE_BYTES, file_state, listing_state
from filterloop.records.machines import Environment
from filterloop.records.stored import Document, Record
from filterloop.store.cache import KEY_FILE
from filterloop.store.digests import MODEL_SUFFIXES, Digests
from filterloop.store.home import Home

READS_FILE = "reads.json"
# Neither SQLite nor another program tells what it opens a file for.
_MAY_BE_WRITTEN = ("database", "mention")


class Read(Record):
    kind: str
    name: str
    """A variable's name, or a path. A relative one starts at the working directory, or for a module in PYTHONPATH."""
    pattern: str | None = None
    state: str | None
    place: str | None = None
    """The kind of process that made the read, if it is of a variable or of a module in PYTHONPATH."""
    setting: str | None = None
    """The setting that names the code that made the read."""
    folder: Path | None = None
    """That code's folder. A stage is also found for a copy of the code, which reads the files beside the copy."""

    @property
    def subject(self) -> tuple[object, ...]:
        return self.kind, self.name, self.pattern, self.place


class Reads(Document):
    reads: list[Read] = Field([])


@dataclass(frozen=True)
class Code:
    """A function of the user's, or an outside trainer."""

    owner: str
    folder: Path
    keyed_files: Callable[[], Collection[Path]]


@dataclass(frozen=True)
class Context:
    """What a stage would be computed with now."""

    code: Mapping[str, Code]
    """The user's code, by the setting that names it."""
    environment: Callable[[str], Environment]
    """It returns the environment of a kind of process."""


class ReadChecker:
    """Each run has its own checker, which looks at a file once and holds the run to that version."""

    def __init__(self, home: Home, digests: Digests) -> None:
        self._home = home
        self._digests = digests
        self._first_seen: dict[tuple[Path, str | None], str | None] = {}

    def change_since(self, output: Path, context: Context) -> str | None:
        """Return the first thing that has changed since a stage, finished or not, read it."""
        notes = list(read_notes(output))
        reads = self._from_notes(_as_we_saw_them(notes, output), context) | {
            read.subject: read for read in _stored(output)
        }
        written = {note.name for _, note in notes if note.kind == "written"}
        return next(filter(None, (self._change(read, context, written) for read in reads.values())), None)

    def store(self, output: Path, context: Context) -> str | None:
        """Turn the notes of an attempt into the stage's record. Return a path that was edited during the run."""
        if not (notes := list(read_notes(output))):
            return None
        began = (output / KEY_FILE).stat().st_mtime
        written = {note.name for _, note in notes if note.kind == "written"}
        written |= {n.name for _, n in notes if n.kind in _MAY_BE_WRITTEN and file_state(Path(n.name)) != n.state}
        self._remember_written(written)
        reads, edited = {read.subject: read for read in _stored(output)}, None
        for place, note in notes:
            if not (read := self._from_note(place, note, context, written)):
                continue
            if read.kind == "variable":
                # Later runs can compare only with our view of it. A scheduler may give its jobs another value.
                now = context.environment(place).variables.get(read.name)
                reads.setdefault(read.subject, read.model_copy(update={"state": now}))
                continue
            path = Path(note.name)
            now = _state(path, read.pattern)
            if note.kind in ("presence", "stat") and now != note.state:
                continue  # a file that comes, goes or grows while the code runs is a signal, such as a lock or a reply
            # A file that differs although nothing has touched it here is another host's own, and we keep our view.
            is_edited = now != note.state and (place == "orchestrator" or _is_touched_since(path, began))
            if is_edited or self._first_seen.setdefault((path, read.pattern), now) != now:
                edited = note.name
            if is_edited:
                reads[read.subject] = read
            else:
                reads.setdefault(read.subject, read.model_copy(update={"state": self._by_content(path, now)}))
        logs = {note.name for _, note in notes if note.kind == "log variable"}
        if kept := [read for read in reads.values() if read.name not in logs]:
            Reads(reads=kept).write(output / READS_FILE)
        return edited

    def _from_notes(self, notes: list[tuple[str, Note]], context: Context) -> dict[tuple[object, ...], Read]:
        """A killed orchestrator leaves only notes, and no record. A database may have been written since its note."""
        own = {note.name for _, note in notes if note.kind in ("written", *_MAY_BE_WRITTEN, "log variable")}
        reads = (self._from_note(place, note, context, own) for place, note in notes if note.name not in own)
        return {read.subject: read for read in reads if read}

    def _from_note(self, place: str, note: Note, context: Context, written: Collection[str]) -> Read | None:
        if note.kind == "variable":
            return Read(kind="variable", name=note.name, state=note.state, place=place)
        if note.kind in ("written", "log variable") or self._is_written(Path(note.name), note.pattern, written):
            return None
        path = Path(note.name)
        setting, code = next((item for item in context.code.items() if item[1].owner == note.owner), (None, None))
        if self._is_ours(path / str(note.pattern) if note.kind == "presence" else path, code) or (
            note.kind == "module" and code and path in code.keyed_files()
        ):
            return None
        if note.kind == "module":
            if note.relative and _on_python_path(note.relative, context.environment(place)) == path:
                return Read(kind="module", name=note.relative, state=note.state, place=place)
        elif note.relative is not None and _absolute(note.relative) == path:
            return Read(kind="file", name=note.relative, pattern=note.pattern, state=note.state)
        folder = code.folder if code else None
        return Read(kind="file", name=note.name, pattern=note.pattern, state=note.state, setting=setting, folder=folder)

    def _change(self, read: Read, context: Context, written: Collection[str]) -> str | None:
        if read.kind == "variable":
            is_same = context.environment(str(read.place)).variables.get(read.name) == read.state
            return None if is_same else f"the variable {read.name}, which your code reads, has changed"
        if read.kind == "module":
            if not (found := _on_python_path(read.name, context.environment(str(read.place)))):
                return f"{read.name}, which your code imports, is no longer in PYTHONPATH"
            paths = [found]
        else:
            paths = _present_paths(read, context)
        for path in paths:
            if (key := (path, read.pattern)) not in self._first_seen:
                self._first_seen[key] = _state(*key)
            if (now := self._first_seen[key]) != read.state and self._by_content(path, now) != read.state:
                if any(self._is_written(place, read.pattern, written) for place in (*paths, _absolute(read.name))):
                    return None
                if read.pattern and not has_magic(read.pattern):
                    news = "is there now" if os.path.lexists(path / read.pattern) else "is gone"
                    return f"{path / read.pattern}, which your code looks for, {news}"
                news = "is gone" if now is None else "has changed" if read.state else "is there now"
                return f"{path / (read.pattern or '')}, which your code reads, {news}"
        return None

    def _by_content(self, path: Path, state: str | None) -> str | None:
        """Return a large file's digest in place of its size and time."""
        if state and path.is_file() and path.stat().st_size >= LARGE_FILE_BYTES:
            return file_digest(path, self._home.folder / "digests")
        return state

    def _is_ours(self, path: Path, code: Code | None) -> bool:
        """Keys hold models and what is in the store. The user's own files may be in the store's folder too."""
        if not self._digests.model_folders.isdisjoint((path, path.parent)) and path.suffix in ("", *MODEL_SUFFIXES):
            return code is None or code.folder not in self._digests.model_folders
        if code and code.folder.is_relative_to(self._home.folder):
            return self._home.holds(path) or path.is_relative_to(self._home.media_cache)
        return path.is_relative_to(self._home.folder)

    def _is_written(self, path: Path, pattern: str | None, also: Collection[str]) -> bool:
        if pattern is None:
            return str(path) in self._written or str(path) in also
        return any(fnmatch(name, f"{path}/{pattern.replace('**/', '*')}") for name in (*self._written, *also))

    @cached_property
    def _written(self) -> set[str]:
        """The logs and caches of the user's code. One stage may only read a cache that another one writes."""
        return {name for file in self._home.folder.glob("written/*.json") for name in json.loads(file.read_bytes())}

    def _remember_written(self, names: Iterable[str]) -> None:
        new = sorted(name for name in {*names} - self._written if _is_outside_the_store(Path(name), self._home))
        if new:
            write_text(self._home.folder / "written" / f"{digest_of(new)[:16]}.json", json.dumps(new))
            self._written.update(new)


def _as_we_saw_them(notes: list[tuple[str, Note]], output: Path) -> list[tuple[str, Note]]:
    """A variable that only the job had, from its scheduler or its script, was absent for us and still is."""
    file = known_variables_file(output)
    known: dict[str, list[str]] = json.loads(file.read_bytes()) if file.exists() else {}

    def is_the_jobs_own(place: str, note: Note) -> bool:
        return note.kind == "variable" and place in known and note.name not in known[place]

    return [(place, replace(note, state=None) if is_the_jobs_own(place, note) else note) for place, note in notes]


def _stored(output: Path) -> list[Read]:
    return Reads.read(output / READS_FILE).reads if (output / READS_FILE).exists() else []


def _is_outside_the_store(file: Path, home: Home) -> bool:
    return os.path.exists(file) and not home.holds(file)  # noqa: PTH110 (it raises nothing)


def _state(path: Path, pattern: str | None) -> str | None:
    return file_state(path) if pattern is None else listing_state(path, pattern)


def _is_touched_since(path: Path, moment: float) -> bool:
    """A file that is gone was a temporary file, or is another host's."""
    return os.path.exists(path) and path.stat().st_ctime >= moment  # noqa: PTH110


def _absolute(name: str | Path) -> Path:
    return Path(os.path.abspath(name))  # noqa: PTH100


def _on_python_path(relative: str, environment: Environment) -> Path | None:
    return next(filter(os.path.isfile, (Path(entry, relative) for entry in environment.python_path)), None)


def _present_paths(read: Read, context: Context) -> list[Path]:
    """Code that has moved may find a file beside itself or by a fixed path, so both count where both exist."""
    path, code = _absolute(read.name), context.code.get(read.setting or "")
    if not (read.folder and code) or code.folder == read.folder:
        return [path]
    moved = _absolute(code.folder / os.path.relpath(path, read.folder))
    if not path.is_relative_to(read.folder) and not os.path.exists(moved):  # noqa: PTH110
        return [path]
    return [moved, path] if os.path.exists(path) else [moved]  # noqa: PTH110
