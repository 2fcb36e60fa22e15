"""Python runs this as an outside trainer starts, which may be in an interpreter that lacks filterloop."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)  # noqa: PTH120


def _run(name: str, spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
# The interpreter may have one of its own, which this one hides.
_run("sitecustomize", importlib.machinery.PathFinder.find_spec("sitecustomize"))
if sys.version_info >= (3, 10):  # noqa: UP036
    if not importlib.util.find_spec("filterloop"):
        _source = os.path.normpath(f"{_HERE}/../../__init__.py")
        _run("filterloop", importlib.util.spec_from_file_location("filterloop", _source))
    from filterloop.reads.trainer import record_this_trainer

    record_this_trainer()
