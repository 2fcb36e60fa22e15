"""A job whose supervisors are started by commands that last as long as they do, such as ssh and srun."""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from filterloop.launch.shares import SPARE_SECONDS, Control, Share, read_if_there
from filterloop.records.jobs import JobFolder

SUPERVISOR = [sys.executable, "-P", "-m", "filterloop.launch.supervisor"]


class SupervisedJob:
    def __init__(self, starts: Sequence[tuple[list[str], Share]], environment: dict[str, str] | None = None) -> None:
        self.starts = starts
        first = starts[0][1]
        self._control = Control(JobFolder(first.folder))
        self._grace_seconds = first.grace_seconds
        self._commands = [_start(command, share, environment) for command, share in starts]

    def poll(self) -> int | None:
        return self._control.verdict(self.statuses())

    def statuses(self) -> list[int | None]:
        statuses = [command.poll() for command in self._commands]
        for index, status in enumerate(statuses):
            # A supervisor that was lost, or never started, could not say so.
            if status and not self._control.status_file(index).exists():
                self._control.note_status(index, 0, status)
        return statuses

    def wait(self) -> None:
        for command in self._commands:
            command.wait()

    def waiting_for(self) -> str | None:
        return read_if_there(self._control.waiting)

    def cancel(self) -> None:
        if None not in self.statuses():
            return
        # By the file too, which reaches a supervisor whose connection has broken.
        self._control.ask_to_end()
        deadline = time.monotonic() + self._grace_seconds + SPARE_SECONDS
        for command in self._commands:
            assert command.stdin is not None
            with suppress(OSError):
                command.stdin.close()
        for command in self._commands:
            try:
                command.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                command.kill()
                command.wait()


def _start(command: list[str], share: Share, environment: dict[str, str] | None) -> subprocess.Popen[bytes]:
    log = JobFolder(share.folder).log_of(share.index)
    with log.open("ab") as output:
        started = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
            pass_fds=() if share.fork_server is None else [share.fork_server],
        )
    assert started.stdin is not None
    with suppress(BrokenPipeError):  # its status and its log say why
        started.stdin.write(share.model_dump_json().encode() + b"\n")
        started.stdin.flush()
    return started
