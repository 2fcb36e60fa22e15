"""Finding out what an interpreter has, here or on other machines."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from filterloop.config.compute import StageCompute
from filterloop.devices import ACCELERATORS, DeviceChoice, DeviceType
from filterloop.errors import BadInput
from filterloop.launch.processes import Invoker, forwarded_variables, worker_environment
from filterloop.launch.shares import Control, Share
from filterloop.records.jobs import JobFolder
from filterloop.records.machines import Interpreter

_PROBE = "filterloop.workers.probe"
_KEYED_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "trl", "vllm")
_MOST_AT_ONCE = 32


class Prober:
    """Probes each interpreter and set-up once, and remembers the result."""

    def __init__(self, invoker: Invoker, scratch: Path) -> None:
        self._invoker = invoker
        self._scratch = scratch
        self._known: dict[object, Interpreter] = {}

    def here(self, python: str | None, stage: StageCompute) -> Interpreter:
        if (key := (None, python, stage.surroundings)) not in self._known:
            command, variables = self._invoker.in_stage(stage, python, _PROBE)
            try:
                done = subprocess.run(command, env=worker_environment(variables), capture_output=True, text=True)
                printed = done.stdout + done.stderr
            except OSError as error:
                printed = str(error)
            self._known[key] = _read(printed, python or sys.executable)
        return self._known[key]

    def on_nodes(
        self, nodes: Sequence[str], python: str | None, stage: StageCompute, run: Callable[[str, Share], object]
    ) -> dict[str, Interpreter]:
        """`run` runs a share on a node and waits for it. The result comes through the store, which must be shared."""
        command, variables = self._invoker.in_stage(stage, python, _PROBE)

        def ask(node: str) -> Interpreter:
            if (key := (node, python, stage.surroundings)) not in self._known:
                with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
                    job = JobFolder(Path(folder))
                    Control(job).folder.mkdir()
                    job.log.touch()
                    run(
                        node,
                        Share(folder=job.folder, command=command, variables=variables | forwarded_variables(stage)),
                    )
                    printed = job.log.read_text(errors="replace")
                self._known[key] = _read(printed, f"{python or sys.executable} on {node}")
            return self._known[key]

        self._scratch.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            found = dict(zip(nodes, pool.map(ask, nodes), strict=True))
        _require_same_libraries(found)
        return found


def why_unusable(found: Mapping[str, Interpreter], wanted: DeviceChoice) -> str | None:
    """`found` is keyed by host. With `auto`, a failing kind of device is no error if another kind works."""
    for host, interpreter in found.items():
        for kind, reason in interpreter.unusable.items():
            if wanted == kind or (wanted == "auto" and not interpreter.devices):
                return (
                    f"torch cannot use the {ACCELERATORS[kind].noun} of {host}: {reason.rstrip('.')}. Install a driver "
                    "and a build of torch that suit it, or set compute.device to cpu to compute without it."
                )
    return None


def choose_device(
    wanted: DeviceChoice, present: Sequence[DeviceType], lack: str, unusable: str | None = None
) -> DeviceType:
    """`lack` explains a missing device, with {} for its kind. `unusable` takes its place if given."""
    if wanted == "auto":
        return next((kind for kind in ACCELERATORS if kind in present), "cpu")
    if wanted != "cpu" and wanted not in present:
        raise BadInput(unusable or f"compute.device is {wanted}, but {lack.format(ACCELERATORS[wanted].noun)}.")
    return wanted


def _read(printed: str, subject: str) -> Interpreter:
    for line in reversed(printed.splitlines()):
        with suppress(ValidationError):
            found = Interpreter.model_validate_json(line)
            if missing := sorted({"torch", "transformers"} - found.versions.keys()):
                raise BadInput(f"{subject} cannot run a worker: it lacks {' and '.join(missing)}.")
            return found
    advice = ", which must be Python 3.11 or later" if "Traceback" in printed or "Unknown option" in printed else ""
    raise BadInput(f"Cannot run {subject}{advice}: {printed.strip()[-2000:] or 'it printed nothing.'}")


def _require_same_libraries(found: Mapping[str, Interpreter]) -> None:
    (first, expected), *others = ((node, one.minor_versions(*_KEYED_LIBRARIES)) for node, one in found.items())
    for node, versions in others:
        for name in sorted(name for name in {*expected, *versions} if expected.get(name) != versions.get(name)):
            raise BadInput(
                f"{name} is {expected.get(name, 'missing')} on {first} and {versions.get(name, 'missing')} on {node}. "
                "A result must not depend on the node that made it."
            )
