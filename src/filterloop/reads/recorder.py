"""Noting what a user's code reads. Python's audit events tell of files, and wrappers of the rest."""

import glob
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, update_wrapper
from importlib.machinery import SourceFileLoader
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any

from filterloop.reads.callers import Caller, Callers, is_installed
from filterloop.reads.children import SCRIPTS, Parent, files_named_in, module_files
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
_PRESENCE_TESTS = {
    os: ("access",),
    os.path: ("exists", "lexists", "isfile", "isdir", "islink"),
    Path: ("exists", "is_file", "is_dir", "is_symlink"),
}
_STAT_CALLS = {os: ("stat", "lstat"), os.path: ("getsize", "getmtime", "getctime"), Path: ("stat", "lstat")}
_GENERATED_PATHS_FOR_A_CHILD = 64
# These are Popen's parameters after `args`, up to `env`.
_POPEN_PARAMETERS = (
    "bufsize",
    "executable",
    "stdin",
    "stdout",
    "stderr",
    "preexec_fn",
    "close_fds",
    "shell",
    "cwd",
    "env",
)
_FILE_TIME_SLACK_SECONDS = 0.02
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Recorder:
    """A process has one recorder, since an audit hook cannot be removed."""

    def __init__(self) -> None:
        self.callers = Callers()
        self.notes: dict[tuple[object, ...], Note] = {}
        self._noted: set[tuple[object, ...]] = set()
        self._file: Path | None = None
        self._variables = dict(os.environ)
        self._listed_variables: dict[str, str] = {}
        self._scratch: set[str] = set()
        self._generated: deque[str] = deque(maxlen=_GENERATED_PATHS_FOR_A_CHILD)
        self._looked_for: set[str] = set()
        self._searched_scripts: set[str] = set()
        self._first_program_at = float("inf")
        self._here = threading.local()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.rename": lambda caller, source, target, *_: self._note_written(target),
            "os.mkdir": self._on_new_folder,
            "tempfile.mkdtemp": lambda caller, path: self._note_scratch(path),
            "sqlite3.connect": self._on_database,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "glob.glob/2": lambda caller, pattern, _, folder, __: self._on_glob(caller, folder or "", pattern),
            "pathlib.Path.glob": self._on_glob,
            "pathlib.Path.rglob": lambda caller, folder, pattern: self._on_glob(caller, folder, f"**/{pattern}"),
        }
        self._install()
        self._wrap_path_tests()
        self._wrap_program_starts()

    @contextmanager
    def loading(self, reference: str) -> Iterator[None]:
        before, self.callers.loading = self.callers.loading, reference
        try:
            yield
        finally:
            self.callers.loading = before

    def note_anew(self) -> None:
        """Let the next reads replace the earlier notes, for code that is about to be loaded again."""
        self._noted.clear()
        self._looked_for.clear()
        self._searched_scripts.clear()

    def record_for(self, parent: Parent) -> None:
        """Record in a Python child of the user's code. Generated code, such as a model's answer, notes nothing."""
        self._file, self._first_program_at = Path(parent.notes_file), parent.first_program_at
        self._scratch.update(parent.generated)
        self._generated.extend(parent.generated)
        self.callers.is_the_users = cache(self._is_users_source)
        self.callers.owner_of_threads = parent.owner

    def _on_program(self, caller: Caller, words: Any, folder: Any, environment: Any) -> dict[str, str]:
        """Note the files in a command and what its scripts name. Return the variables that make Python record."""
        self._first_program_at = min(self._first_program_at, time.time() - _FILE_TIME_SLACK_SECONDS)
        self._note_variables_named_in(caller, caller.file)
        words = [words] if isinstance(words, str | bytes | os.PathLike) else words
        words = [part for word in words for part in os.fsdecode(word).split()]
        modules = [file for flag, word in pairwise(words) if flag == "-m" for file in module_files(word)]
        self.note_scripts(caller, [*words, *modules], folder)
        # An outside trainer's children record already, and a library's children are its own affair.
        if self.callers.is_a_trainer or caller.is_through_a_library or not (file := self._notes_file()):
            return {}
        return Parent(caller.owner, str(file), self._first_program_at, tuple(self._generated)).variables(environment)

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

        kind.__getitem__, kind.__iter__ = noting_get, noting_iterate  # type: ignore[method-assign]
        SourceFileLoader.get_code = fresh_code  # type: ignore[method-assign, assignment]
        sys.addaudithook(audit)

    def _wrap_path_tests(self) -> None:
        owners = self.callers.owners

        def noting(test: Callable[..., Any], handler: Callable[[Caller, Any], None]) -> Callable[..., Any]:
            def noting_test(*arguments: Any, **options: Any) -> Any:
                # Libraries make these calls all the time, so theirs are passed on without a walk up the stack.
                frame = sys._getframe().f_back
                file = frame.f_code.co_filename if frame else __file__
                if (file in owners or not (file == __file__ or is_installed(file))) and options.get("dir_fd") is None:
                    self._handle(handler, arguments[0] if arguments else options.get("path"))
                return test(*arguments, **options)

            return noting_test

        for tests, handler in ((_PRESENCE_TESTS, self._on_presence_test), (_STAT_CALLS, self._on_stat)):
            for holder, names in tests.items():
                for name in names:
                    _replace(holder, name, noting(getattr(holder, name), handler))

    def _wrap_program_starts(self) -> None:
        start, system = subprocess.Popen.__init__, os.system

        def noting_start(process: Any, args: Any, *others: Any, **options: Any) -> None:
            args = list(args) if isinstance(args, Iterator) else args
            given = dict(zip(_POPEN_PARAMETERS, others, strict=False)) | options
            environment = os.environ if given.get("env") is None else given["env"]
            added = self._handle(self._on_program, args, given.get("cwd"), environment)
            if added and len(others) < len(_POPEN_PARAMETERS):
                options["env"] = {**environment, **added}
            start(process, args, *others, **options)

        def noting_system(command: Any) -> int:
            if added := self._handle(self._on_program, command, None, os.environ):
                command = f"export {shlex.join(map('='.join, added.items()))}; {os.fsdecode(command)}"
            return system(command)

        _replace(subprocess.Popen, "__init__", noting_start)
        _replace(os, "system", noting_system)

    def _handle(self, handler: Callable[..., Any], *arguments: Any) -> Any:
        """Call the handler if the hooked call was made for the user. Our own reads meanwhile are not noted."""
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
        if self.callers.is_the_users and not self.callers.is_the_users(file):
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
        """Note the variables that a source names, if it takes all of them. Settings classes use lower case."""
        is_a_settings_class = any(module.startswith("pydantic_settings") for module in caller.through)
        words = _words(file)
        capitals = {word.upper() for word in words if word.isupper() or is_a_settings_class}
        prefixes = tuple(word for word in capitals if word.endswith("_") and word[0] != "_")
        present = (name for name in self._variables if name in capitals or name.startswith(prefixes))
        for name in sorted(capitals.union(present)):
            self._note_variable(caller, name)

    def _note_variable(self, caller: Caller, name: str) -> None:
        """Note the value that the process began with, since a value that the code sets itself is no input."""
        if ("variable", name, None) not in self._noted and not is_of_the_process(name):
            value = self._variables.get(name)
            self._add(Note("variable", name, variable_state(name, value), caller.owner))
            self._note_named_files(caller, [value or ""])

    def _on_open(self, caller: Caller, file: Any, mode: str | None, flags: int) -> None:
        if isinstance(file, int) or (caller.through and caller.through[0] in _IMPORT_SYSTEM):
            return
        if flags & os.O_EXCL and "tempfile" in caller.through:
            self._note_scratch(file)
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
        # The pattern starts at a folder that exists, so that making a folder on the way changes nothing.
        if folder := next(filter(os.path.isdir, Path(os.fsdecode(given)).parents), None):
            pattern = glob.escape(os.fspath(Path(os.fsdecode(given)).relative_to(folder)))
            self._note_path("presence", caller, folder, lambda place: listing_state(place, pattern), pattern)

    def _on_stat(self, caller: Caller, given: Any) -> None:
        """A file counts by its content and not by its times, which every copy or checkout changes."""
        self._on_presence_test(caller, given)
        if caller.file and not caller.through and os.path.isfile(os.fsdecode(given)):  # noqa: PTH113
            self._note_file(caller, given, "stat")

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
            if path not in self._generated:
                self._generated.append(path)

    def _note_scratch(self, given: Any) -> None:
        self._scratch.add(path := _absolute(given))
        self._generated.append(path)

    def _is_users_source(self, file: str) -> bool:
        path = _absolute(file)
        return os.path.isfile(path) and not self._is_scratch(path) and not self._is_own_product(path)  # noqa: PTH113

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
        """Whether this process, or a program that it has started, has written the file."""
        with suppress(OSError):
            is_new = self._first_program_at <= Path(path).stat().st_mtime <= time.time() + _FILE_TIME_SLACK_SECONDS
            return is_new or ("written", path, None) in self._noted
        return False

    def _add(self, note: Note) -> None:
        if (key := (note.kind, note.name, note.pattern)) in self._noted:
            return
        # A child may run in a sandbox where it cannot write, and must work there as it would without us.
        with suppress(OSError) if self.callers.is_the_users else nullcontext():
            if file := self._notes_file():
                append_notes(file, [note])
        self._noted.add(key)
        self.notes[key] = note

    def _notes_file(self) -> Path | None:
        if not self._file and (folder := self._variables.get(NOTES_VARIABLE)):
            self._file = new_notes_file(folder)
        return self._file


@cache
def recorder() -> Recorder:
    """The recorder starts with the first call, so a process that runs no code of the user's pays nothing."""
    return Recorder()


class _LikeABuiltin(staticmethod):  # type: ignore[type-arg]
    """A function that is pickled by its name, and does not become a method when a class holds it."""

    def __reduce__(self) -> str:
        return self.__name__


def _replace(holder: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Put a wrapper in a function's place, so that pickling and tests such as `os.stat in os.supports_fd` work."""
    original = getattr(holder, name)
    update_wrapper(wrapper, original)
    wrapper.__module__ = holder.__module__ if isinstance(holder, type) else holder.__name__
    if holder is os:
        wrapper = _LikeABuiltin(wrapper)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in supported:
                supported.add(wrapper)
    setattr(holder, name, wrapper)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (links stay, since one may be pointed elsewhere)


def _source(file: str | None) -> str:
    with suppress(OSError):
        return Path(file).read_text("utf-8", "replace") if file else ""
    return ""


@cache
def _words(file: str | None) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Za-z_]\w+", _source(file)))
