"""Starts the recorder in an outside trainer, or in a Python child of the user's code.

The interpreter may lack filterloop. A child that runs a model's code imports nothing here, and so starts as fast.
"""

import os
import sys

_HERE = os.path.dirname(__file__)  # noqa: PTH120


def _run_the_hidden_sitecustomize() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


def _restore_python_path() -> None:
    if entries := [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != _HERE]:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)


def _main_file() -> str:
    """Return the script or the `-m` module that this process runs. Code from `-c` or stdin has no file."""
    files = sys.argv[:1]
    if files == ["-m"]:
        stem = sys.orig_argv[-len(sys.argv)].removeprefix("-m").replace(".", "/")
        files = [f"{folder}/{stem}{end}" for folder in (".", *sys.path) for end in (".py", "/__main__.py")]
    return next(map(os.path.abspath, filter(os.path.isfile, files)), "")


def _runs_the_users_script(first_program_at: str, *generated: str) -> bool:
    file = _main_file()
    installed = (os.path.dirname(os.__file__), f"{sys.prefix}/bin")  # noqa: PTH120
    if not file or "-packages/" in file or f"{file}/".startswith(tuple(f"{path}/" for path in installed + generated)):
        return False
    return os.stat(file).st_mtime < float(first_program_at)  # noqa: PTH116


def _make_filterloop_importable() -> None:
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    spec = spec_from_file_location("filterloop", os.path.normpath(f"{_HERE}/../../__init__.py"))
    if not find_spec("filterloop") and spec and spec.loader:
        sys.modules["filterloop"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
# `children.Parent` writes this variable.
if _parent := os.environ.pop("FILTERLOOP_READS_PARENT", "").splitlines():
    _restore_python_path()
_run_the_hidden_sitecustomize()
if sys.version_info >= (3, 10) and (not _parent or _runs_the_users_script(*_parent[2:])):
    _make_filterloop_importable()
    if _parent:
        from filterloop.reads.children import Parent
        from filterloop.reads.recorder import recorder

        recorder().record_for(Parent.from_lines(_parent))
    else:
        from filterloop.reads.trainer import record_this_trainer

        record_this_trainer()
