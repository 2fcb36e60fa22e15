"""Noting what an outside trainer reads. Each Python process that its command starts does so for itself."""

import importlib.util
import os
import re
import sys
from pathlib import Path

from filterloop.reads.callers import Caller, is_installed
from filterloop.reads.children import with_sitecustomize
from filterloop.reads.notes import TRAINER
from filterloop.reads.recorder import recorder

_THE_COMMAND = Caller(TRAINER, None, (), ())
# These packages only start a trainer. Keys already hold the versions of the ones that compute.
_LAUNCHERS = {"torch", "accelerate", "deepspeed", "trl", "ray", "pip", "filterloop"}


def prepare_recording(words: list[str], folder: Path) -> dict[str, str]:
    """Note what the command's shell scripts name. Return the variables with which its Python notes the rest."""
    recorder().note_scripts(_THE_COMMAND, [word for word in words if word.endswith((".sh", ".bash"))], folder)
    return with_sitecustomize(os.environ)


def record_this_trainer() -> None:
    recorder().callers.is_a_trainer = True
    package = _main_package()
    spec = importlib.util.find_spec(package) if package and package not in _LAUNCHERS else None
    if spec and spec.origin and "-packages/" in spec.origin:
        # The name of that folder holds the version.
        packages = spec.origin.partition("-packages/")[0] + "-packages"
        recorder().note_listing(_THE_COMMAND, packages, f"{package}-*.dist-info")


def _main_package() -> str | None:
    """Return the package that this process runs by `-m`, or by an installed script."""
    own_words = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    if sys.argv[:1] == ["-m"]:
        return own_words[-1].removeprefix("-m").partition(".")[0]
    if sys.argv and is_installed(sys.argv[0]) and Path(sys.argv[0]).is_file():
        found = re.search(r"^from (\w+)", Path(sys.argv[0]).read_text("utf-8", "replace"), re.MULTILINE)
        return found[1] if found else None
    return None
