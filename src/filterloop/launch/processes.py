"""Child processes that cannot outlive this one, and the command and environment that run one of our modules."""

import hashlib
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import filterloop
from filterloop import tether
from filterloop.config.compute import StageCompute
from filterloop.devices import ACCELERATORS
from filterloop.privacy import LOOPBACK_ONLY, NO_USAGE_REPORTS, OPTION_SECRET_PREFIX

_TAIL_BYTES = 16_000
_TAIL_LINES = 25
# Each line may begin with a rank's prefix. The exception's own line follows the indented frames.
_TRACEBACK = re.compile(r"^(.*)Traceback \(most recent call last\):\n(?P<frames>(?:\1  .*\n)+).*", re.MULTILINE)
RENDEZVOUS = "FILTERLOOP_RENDEZVOUS"
NO_DEVICES = {kind.visibility: "" for kind in ACCELERATORS.values()}
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # Matrix products then give the same floats with any number of threads, and so of shards.
    "MKL_CBWR": "AUTO,STRICT",
}


class Process:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        grace_seconds: float,
        directory: Path | None = None,
    ) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", tether.__name__, str(grace_seconds), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                cwd=directory,
                start_new_session=True,
            )

    def poll(self) -> int | None:
        return self._popen.poll()

    def ask_to_end(self) -> None:
        assert self._popen.stdin is not None
        self._popen.stdin.close()

    def end(self) -> None:
        self.ask_to_end()
        self._popen.wait()


def exit_signal(status: int) -> signal.Signals | None:
    number = -status if status < 0 else status - 128
    return signal.Signals(number) if 0 < number < signal.SIGSYS else None


def describe_exit(status: int) -> str:
    number = exit_signal(status)
    if number == signal.SIGKILL:
        return "was killed (SIGKILL), perhaps because the machine ran out of memory"
    return f"was ended by {number.name}" if number else f"exited with status {status}"


def log_tail(log: Path) -> str:
    if not log.exists():
        return f"It left no log in {log}."
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = _after_repeats(file.read().decode(errors="replace"))
    lines = [line for line in text.splitlines() if line.strip()]
    return "\n  ".join([f"The last lines of {log}:", *(lines[-_TAIL_LINES:] or ["(empty)"])])


def _after_repeats(log: str) -> str:
    """Cut the log so that no traceback is in it twice. A reward that fails prints the same one for every call."""
    seen = set()
    for found in reversed(list(_TRACEBACK.finditer(log))):
        if found["frames"] in seen:
            return log[found.end() :]
        seen.add(found["frames"])
    return log


class Invoker:
    def __init__(self, links: Path) -> None:
        """`links` is a folder in which this package can be offered to other interpreters."""
        self._links = links

    def invocation(self, python: str | None, module: str) -> tuple[list[str], dict[str, str]]:
        """The command that runs one of our modules, and the variables that it needs."""
        paths = [self._own_code() if python else None, os.environ.get("PYTHONPATH")]
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths))} if any(paths) else {}
        # -P: a folder called kernels or tasks in the working directory must not shadow a library.
        return [python or sys.executable, "-P", "-m", module], variables

    def in_stage(
        self, stage: StageCompute, python: str | None, module: str, *arguments: str
    ) -> tuple[list[str], dict[str, str]]:
        """Like `invocation`, with the stage's set-up and variables, except those that it only passes on."""
        command, variables = self.invocation(python, module)
        own = {name: value for name, value in stage.env.items() if value is not None}
        if "PYTHONPATH" in own and "PYTHONPATH" in variables:
            own["PYTHONPATH"] += os.pathsep + variables["PYTHONPATH"]
        return after_setup(stage.setup, [*command, *arguments]), variables | own

    def _own_code(self) -> str:
        """A folder that holds only filterloop, so that another interpreter runs this version with its own libraries."""
        package = Path(filterloop.__file__).parent
        folder = self._links / hashlib.sha256(bytes(package)).hexdigest()[:12]
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / "filterloop").symlink_to(package)
        return str(folder)


def forwarded_variables(stage: StageCompute) -> dict[str, str]:
    """Our values of the variables that the stage names without one, and the options' secrets. Never store them."""
    named = {name for name, value in stage.env.items() if value is None}
    return {name: value for name, value in os.environ.items() if name in named or name.startswith(OPTION_SECRET_PREFIX)}


def after_setup(setup: Sequence[str], command: list[str]) -> list[str]:
    def checked(step: str) -> str:
        complaint = shlex.quote(f"This set-up command failed: {step}")
        return f"eval {shlex.quote(step)} </dev/null || {{ echo {complaint} >&2; exit 1; }}"

    return ["bash", "-c", "\n".join([*map(checked, setup), f"exec {shlex.join(command)}"])] if setup else command


def worker_environment(variables: Mapping[str, str], *, on_one_host: bool = True) -> dict[str, str]:
    """Call this on the machine that runs the worker."""
    # A worker must not take itself for a rank of whatever started us.
    inherited = {name: value for name, value in os.environ.items() if name not in (*_RANK_VARIABLES, RENDEZVOUS)}
    return {**_DEFAULTS, **NO_USAGE_REPORTS, **(LOOPBACK_ONLY if on_one_host else {}), **inherited, **variables}


def rank_variables(rank: int, local_rank: int, world: int, local_world: int) -> dict[str, str]:
    values = map(str, (rank, local_rank, world, local_world))
    return dict(zip(_RANK_VARIABLES, values, strict=True)) if world > 1 else {}


def thread_limit(threads: int | None, environment: Mapping[str, str]) -> dict[str, str]:
    """A user's own OMP_NUM_THREADS is kept."""
    return {"OMP_NUM_THREADS": environment.get("OMP_NUM_THREADS") or str(threads)} if threads else {}
