"""Noting what a user's code reads. Python's audit events tell of files, and wrappers of the rest."""

import glob
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, wraps
from importlib.machinery import SourceFileLoader
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any

from filterloop.reads.callers import SCRIPTS, Caller, Callers, files_named_in, is_installed, module_files
from filterloop.reads.notes import NOTES_VARIABLE, TRAINER, Kind, Note, append_notes, new_notes_file
from filterloop.reads.states import file_state, is_of_the_process, listing_state, python_path, variable_state

_IMPORT_SYSTEM = ("importlib._bootstrap_external", "_frozen_importlib_external", "zipimport")
_ENVIRONMENT_MODULES = {"os", "posixpath", "collections.abc", "_collections_abc"}
# A client library reads these by itself, and they decide which judge answers.
_SERVICE_ADDRESS = re.compile(r".*_(BASE_URL|API_BASE)")
_NEVER_INPUTS = re.compile(r"/(proc|sys|dev(?!/shm/)|run(?!/media/)|var/run)/")
# Libraries keep their certificates, settings and caches here.
_OF_LIBRARIES = ("/etc/", "/usr/share/", "/usr/lib", os.path.expanduser("~/."))  # noqa: PTH111
# Compiled code opens such files, and raises no audit event.
_NATIVE_FILE = re.compile(r"[^\"'\n{}]+\.(?:parquet|arrow|feather|safetensors|h5|onnx|duckdb)")
_GLOBS = {"glob", "rglob", "iglob", "_iglob"}
_PRESENCE_TESTS = ((os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir")))
_FILE_TIME_SLACK_SECONDS = 0.02
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Recorder:
    """One for a process, since an audit hook cannot be removed."""

    def __init__(self) -> None:
        self.callers = Callers()
        self.notes: dict[tuple[object, ...], Note] = {}
        self._noted: set[tuple[object, ...]] = set()
        self._file: Path | None = None
        self._variables = dict(os.environ)
        self._listed_variables: dict[str, str] = {}
        self._scratch: set[str] = set()
        self._looked_for: set[str] = set()
        self._searched_scripts: set[str] = set()
        self._first_program_at = float("inf")
        self._here = threading.local()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.rename": lambda caller, source, target, *_: self._note_written(target),
            "os.mkdir": self._on_new_folder,
            "tempfile.mkdtemp": lambda caller, path: self._scratch.add(_absolute(path)),
            "sqlite3.connect": self._on_database,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "glob.glob/2": lambda caller, pattern, _, folder, __: self._on_glob(caller, folder or "", pattern),
            "pathlib.Path.glob": self._on_glob,
            "pathlib.Path.rglob": lambda caller, folder, pattern: self._on_glob(caller, folder, f"**/{pattern}"),
            "subprocess.Popen": lambda caller, program, words, folder, _: self._on_program(caller, words, folder),
            "os.system": lambda caller, command: self._on_program(caller, command, None),
        }
        self._install()

    @contextmanager
    def loading(self, reference: str) -> Iterator[None]:
        before, self.callers.loading = self.callers.loading, reference
        try:
            yield
        finally:
            self.callers.loading = before

    def note_anew(self) -> None:
        """For code that is about to be loaded again: its next reads replace the earlier notes."""
        self._noted.clear()
        self._looked_for.clear()
        self._searched_scripts.clear()

    def _on_program(self, caller: Caller, words: Any, folder: Any) -> None:
        """What another program reads cannot be seen. The files in its command count, and what its scripts name."""
        self._first_program_at = min(self._first_program_at, time.time() - _FILE_TIME_SLACK_SECONDS)
        self._note_variables_named_in(caller, caller.file)
        words = [words] if isinstance(words, str | bytes | os.PathLike) else words
        words = [part for word in words for part in os.fsdecode(word).split()]
        modules = [file for flag, word in pairwise(words) if flag == "-m" for file in module_files(word)]
        self.note_scripts(caller, [*words, *modules], folder)

    def note_scripts(self, caller: Caller, words: Sequence[str], folder: Any) -> None:
        for before, word in pairwise(["", *words]):
            for name in re.findall(r"\$\{?([A-Za-z_]\w*)", word):
                self._note_variable(caller, name)
            file = os.path.join(folder or "", word.rpartition(">")[2])  # noqa: PTH118
            if word.endswith(">"):
                continue
            if ">" in word or before.endswith(">"):
                self._note_written(file)
            elif os.path.isfile(file) and not _absolute(file).startswith(("/bin/", "/usr/")):  # noqa: PTH113
                # An output that was there before the first call shows as one only in the next.
                if not word.endswith(SCRIPTS) and self._is_own_product(_absolute(file)):
                    self._note_written(file)
                self._note_file(caller, file)
                if word.endswith(SCRIPTS):
                    self._search_script(caller, file, os.fsdecode(folder or ""))

    def _search_script(self, caller: Caller, script: str, folder: str) -> None:
        if (path := _absolute(script)) in self._searched_scripts or self._is_own_product(path):
            return
        self._searched_scripts.add(path)
        self._note_variables_named_in(caller, script)
        # A script that the code has made, such as a model's answer, names no input.
        for file in files_named_in(script, folder) if self._is_input(caller, path) else ():
            if not _absolute(file).startswith(("/bin/", "/usr/", *_OF_LIBRARIES[:-1])):
                self._note_file(caller, file, "file" if file.endswith(SCRIPTS) else "mention")
                if file.endswith(SCRIPTS):
                    self._search_script(caller, file, folder)

    def note_listing(self, caller: Caller, folder: str, pattern: str) -> None:
        self._note_path("listing", caller, folder, lambda path: listing_state(path, pattern), pattern)

    def note_options(self, owner: str, options: Mapping[str, Any]) -> None:
        self._note_named_files(Caller(owner, None, (), ()), [*map(str, options.values())])

    def _note_named_files(self, caller: Caller, texts: Sequence[str], folder: str = "") -> None:
        for text in texts:
            if _NATIVE_FILE.fullmatch(text) and os.path.isfile(file := os.path.join(folder, text)):  # noqa: PTH113, PTH118
                self._note_file(caller, file)

    def _install(self) -> None:
        kind = type(os.environ)
        get, iterate, get_code = kind.__getitem__, kind.__iter__, SourceFileLoader.get_code

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if handler := self._handlers.get(event):
                self._handle(handler, *arguments)

        def noting_get(environment: Any, name: Any) -> Any:
            # A copy of the environment asks for each name that it has just listed, which is no read of that one.
            if isinstance(name, str) and self._listed_variables.get(name) is not name:
                self._handle(self._on_variable, name)
            return get(environment, name)

        def noting_iterate(environment: Any) -> Iterator[Any]:
            names = list(iterate(environment))
            self._listed_variables = dict(zip(names, names, strict=True))
            self._handle(lambda caller: self._note_variables_named_in(caller, caller.file))
            return iter(names)

        def fresh_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            """Bytecode is matched to its source by size and time alone, so the user's modules never use any."""
            if self._handle(self._on_import, name, loader.path):
                return loader.source_to_code(loader.get_data(loader.path), loader.path)
            return get_code(loader, name)

        def noting(test: Callable[..., bool]) -> Callable[..., bool]:
            @wraps(test)
            def noting_test(*arguments: Any, **options: Any) -> bool:
                self._handle(self._on_presence_test, *arguments)
                return test(*arguments, **options)

            return noting_test

        for holder, names in _PRESENCE_TESTS:
            for name in names:
                setattr(holder, name, noting(getattr(holder, name)))
        kind.__getitem__, kind.__iter__ = noting_get, noting_iterate  # type: ignore[method-assign]
        SourceFileLoader.get_code = fresh_code  # type: ignore[method-assign, assignment]
        sys.addaudithook(audit)

    def _handle(self, handler: Callable[..., Any], *arguments: Any) -> Any:
        """Calls it if the caller of our caller acts for the user. Our own reads meanwhile are not noted."""
        if getattr(self._here, "is_busy", False):
            return None
        self._here.is_busy = True
        try:
            caller = self.callers.find(sys._getframe(1).f_back)
            # Python's own error for a bad argument follows.
            with suppress(TypeError, ValueError):
                return handler(caller, *arguments) if caller else None
            return None
        finally:
            self._here.is_busy = False

    def _on_import(self, caller: Caller, module: str, file: str) -> bool:
        package = module.partition(".")[0]
        is_its_package = package == caller.owner.partition(":")[0].partition(".")[0]
        if package == "filterloop" or not (is_its_package or self._is_input(caller, _absolute(file))):
            return False
        self.callers.owners[file] = caller.owner
        stem = module.replace(".", os.sep)
        on_path = (
            name
            for entry in python_path(self._variables)
            for name in (f"{stem}.py", f"{stem}/__init__.py")
            if f"{entry}/{name}" == file
        )
        relative = next(on_path, None)
        self._add(Note("module", _absolute(file), file_state(Path(file)), caller.owner, relative))
        named = re.findall(rf"[\"']({_NATIVE_FILE.pattern})[\"']", _source(file))
        for folder in (os.path.dirname(file), ""):  # noqa: PTH120
            self._note_named_files(caller, named, folder)
        return True

    def _on_variable(self, caller: Caller, name: str) -> None:
        is_direct = _ENVIRONMENT_MODULES.issuperset(caller.through)
        if is_direct or _SERVICE_ADDRESS.fullmatch(name) or name in _words(caller.file):
            self._note_variable(caller, name)

    def _note_variables_named_in(self, caller: Caller, file: str | None) -> None:
        """For code that takes the whole environment. A settings class names its variables in lower case."""
        is_a_settings_class = any(module.startswith("pydantic_settings") for module in caller.through)
        words = _words(file)
        capitals = {word.upper() for word in words if word.isupper() or is_a_settings_class}
        prefixes = tuple(word for word in capitals if word.endswith("_") and word[0] != "_")
        present = (name for name in self._variables if name in capitals or name.startswith(prefixes))
        for name in sorted(capitals.union(present)):
            self._note_variable(caller, name)

    def _note_variable(self, caller: Caller, name: str) -> None:
        """By the value that the process began with: one that the code sets itself is no input."""
        if ("variable", name, None) not in self._noted and not is_of_the_process(name):
            value = self._variables.get(name)
            self._add(Note("variable", name, variable_state(name, value), caller.owner))
            self._note_named_files(caller, [value or ""])

    def _on_open(self, caller: Caller, file: Any, mode: str | None, flags: int) -> None:
        if isinstance(file, int) or (caller.through and caller.through[0] in _IMPORT_SYSTEM):
            return
        if flags & os.O_EXCL and "tempfile" in caller.through:
            self._scratch.add(_absolute(file))
        elif flags & os.O_APPEND:
            self._note_written(file)
            for name, value in self._variables.items():
                if ("variable", name, None) in self._noted and _absolute(value) == _absolute(file):
                    self._add(Note("log variable", name))
        elif flags & _WRITES:
            self._note_written(file)
        elif not os.path.isdir(file):  # noqa: PTH112
            self._note_file(caller, file)
            if (path := Path(os.fsdecode(file))).name == "config.json":  # a model's weights are read natively
                self._note_named_files(caller, [str(weights) for weights in path.parent.glob("*.safetensors")])

    def _on_presence_test(self, caller: Caller, given: Any) -> None:
        """Only the user's own tests count, since libraries look for their things everywhere."""
        if caller.through or not caller.file:
            return
        if (path := _absolute(given)) in self._looked_for or not self._is_input(caller, path):
            return
        self._looked_for.add(path)
        # From a folder that exists, so that the making of one on the way changes nothing.
        if folder := next(filter(os.path.isdir, Path(os.fsdecode(given)).parents), None):
            pattern = glob.escape(os.fspath(Path(os.fsdecode(given)).relative_to(folder)))
            self._note_path("presence", caller, folder, lambda place: listing_state(place, pattern), pattern)

    def _on_new_folder(self, caller: Caller, folder: Any, *_: Any) -> None:
        if _absolute(folder) in self._looked_for:
            self._note_written(folder)

    def _on_database(self, caller: Caller, database: Any) -> None:
        if (name := os.fsdecode(database).removeprefix("file:").partition("?")[0]) not in ("", ":memory:"):
            self._note_file(caller, name, "database")

    def _on_listing(self, caller: Caller, folder: Any) -> None:
        if not isinstance(folder, int) and _GLOBS.isdisjoint(caller.functions):
            self._on_glob(caller, folder or "", "*")

    def _on_glob(self, caller: Caller, folder: Any, pattern: Any) -> None:
        parts = Path(os.fsdecode(pattern)).parts
        plain = next((place for place, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
        base = os.fspath(Path(os.fsdecode(folder), *parts[:plain]))
        # A library lists folders in search of its own things, such as installed packages.
        is_the_users = not caller.is_through_a_library and not any("importlib" in name for name in caller.through)
        if is_the_users and self._is_input(caller, _absolute(base) + os.sep):
            self.note_listing(caller, base, "/".join(parts[plain:]))

    def _note_file(self, caller: Caller, file: Any, kind: Kind = "file") -> None:
        if (kind, path := _absolute(file), None) in self._noted or not self._is_input(caller, path):
            return
        # Its time alone does not mark it as written, since that mark would hold for every later stage.
        if not self._is_own_product(path):
            self._note_path(kind, caller, file, file_state)

    def _note_path(
        self, kind: Kind, caller: Caller, given: Any, state: Callable[[Path], str | None], pattern: str | None = None
    ) -> None:
        if (kind, path := _absolute(given), pattern) not in self._noted:
            relative = None if os.path.isabs(given) else os.fsdecode(given)  # noqa: PTH117
            self._add(Note(kind, path, state(Path(path)), caller.owner, relative, pattern))

    def _note_written(self, file: Any) -> None:
        if not self._is_scratch(path := _absolute(file)) and not _NEVER_INPUTS.match(path):
            self._add(Note("written", path))

    def _is_input(self, caller: Caller, path: str) -> bool:
        if self._is_scratch(path) or _NEVER_INPUTS.match(path):
            return False
        if is_installed(path):  # such as the data of the installed package that holds the function
            return f"/{caller.owner.partition(':')[0].partition('.')[0]}/" in path.partition("-packages")[2]
        if not caller.is_through_a_library:
            return True
        folder = Path.cwd() if caller.owner == TRAINER or not caller.file else Path(caller.file).parent
        if Path(path).is_relative_to(folder):
            # A hidden folder is a tool's, such as the .git that a tracker looks into.
            return not any(part.startswith(".") for part in Path(path).relative_to(folder).parts[:-1])
        # A trainer's libraries run whole clusters, whose files lie anywhere.
        return caller.owner != TRAINER and not path.startswith(_OF_LIBRARIES)

    def _is_scratch(self, path: str) -> bool:
        return not self._scratch.isdisjoint((path, *map(str, Path(path).parents)))

    def _is_own_product(self, path: str) -> bool:
        """Whether this process has written it, or a program that it has started."""
        with suppress(OSError):
            is_new = self._first_program_at <= Path(path).stat().st_mtime <= time.time() + _FILE_TIME_SLACK_SECONDS
            return is_new or ("written", path, None) in self._noted
        return False

    def _add(self, note: Note) -> None:
        if (key := (note.kind, note.name, note.pattern)) in self._noted:
            return
        if folder := self._variables.get(NOTES_VARIABLE):
            self._file = self._file or new_notes_file(folder)
            append_notes(self._file, [note])
        self._noted.add(key)
        self.notes[key] = note


@cache
def recorder() -> Recorder:
    """It starts with the first call, so a process that runs no code of the user's pays nothing."""
    return Recorder()


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (links stay, since one may be pointed elsewhere)


def _source(file: str | None) -> str:
    with suppress(OSError):
        return Path(file).read_text("utf-8", "replace") if file else ""
    return ""


@cache
def _words(file: str | None) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Za-z_]\w+", _source(file)))
