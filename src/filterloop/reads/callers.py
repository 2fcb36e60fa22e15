"""Whose code is running: the user's, a library on its behalf, or ours."""

import os
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FrameType

from filterloop.reads.notes import TRAINER

_INSTALLED = (os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep)  # noqa: PTH120


@cache
def is_installed(file: str) -> bool:
    """Whether a file is part of Python or of a library, and not a file that its user edits."""
    return file.startswith((*_INSTALLED, "<frozen ")) or "/site-packages/" in file or "/dist-packages/" in file


@dataclass(frozen=True)
class Caller:
    owner: str
    """The reference of the user's function."""
    file: str | None
    """The user's source file that is innermost on the stack."""
    through: tuple[str, ...]
    """The installed modules that stand between that file and the read, innermost first."""
    functions: tuple[str, ...]
    """The function that runs in each of those modules."""

    @property
    def is_through_a_library(self) -> bool:
        return any(module.partition(".")[0] not in sys.stdlib_module_names for module in self.through)


class Callers:
    def __init__(self) -> None:
        self.owners: dict[str, str] = {}
        """For each of the user's source files, the reference of the function that it was imported for."""
        self.loading: str | None = None
        """The reference that is being loaded."""
        self.owner_of_threads: str | None = None
        """The owner of reads with no user frame, in a process that runs nothing but the user's code."""
        self.is_a_trainer = False
        """In an outside trainer, all code that is not installed is the user's."""
        self.is_the_users: Callable[[str], bool] | None = None
        """In a Python child of the user's code, this tells the user's source files from a model's code."""

    def find(self, frame: FrameType | None) -> Caller | None:
        """Return on whose behalf a frame reads, or None for our own code and for a library that is being imported."""
        through: list[str] = []
        functions: list[str] = []

        def caller(owner: str | None, file: str | None = None) -> Caller | None:
            return Caller(owner, file, tuple(through), tuple(functions)) if owner else None

        while frame is not None:
            file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
            if file in self.owners:
                return caller(self.owners[file], file)
            if module.startswith("filterloop."):
                return caller(self.loading) if module == "filterloop.plugins" else None
            if is_installed(file):
                if frame.f_code.co_name == "<module>":
                    return None
                through.append(module)
                functions.append(frame.f_code.co_name)
            elif self.is_a_trainer and not file.startswith("<"):
                return caller(TRAINER, file)
            elif self.is_the_users:
                return caller(self.owner_of_threads, file) if self.is_the_users(file) else None
            frame = frame.f_back
        return caller(self.owner_of_threads)
