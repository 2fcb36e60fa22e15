"""Child processes that cannot outlive this one."""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from filterloop import tether

_TAIL_BYTES = 16_000
_TAIL_LINES = 25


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


def ending_signal(status: int) -> signal.Signals | None:
    number = -status if status < 0 else status - 128
    return signal.Signals(number) if 0 < number < signal.SIGSYS else None


def describe_exit(status: int) -> str:
    number = ending_signal(status)
    if number == signal.SIGKILL:
        return "was killed (SIGKILL), perhaps because the machine ran out of memory"
    return f"was ended by {number.name}" if number else f"exited with status {status}"


def log_tail(log: Path) -> str:
    if not log.exists():
        return f"It left no log in {log}."
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    return "\n  ".join([f"The last lines of {log}:", *(lines[-_TAIL_LINES:] or ["(empty)"])])
