"""Workers forked from a process that has already imported torch and transformers.

Those imports take longer than a small stage on a CPU does. GPU workers are not forked: CUDA does not survive it.
"""

import json
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from filterloop.launch.protocol import worst_status
from filterloop.records.jobs import JobFolder


class ForkedProcess:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._status: int | None = None
        self._reading = threading.Lock()

    def poll(self, timeout_seconds: float = 0) -> int | None:
        with self._reading:
            if self._status is None and select.select([self._channel], [], [], timeout_seconds)[0]:
                reply = b""
                with suppress(ConnectionError):
                    reply = self._channel.recv(1)
                # No reply means that the server or the job's supervisor was killed.
                self._status = reply[0] if reply else -signal.SIGKILL
                self._channel.close()
            return self._status

    def ask_to_end(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def end(self) -> None:
        self.ask_to_end()
        while self.poll(timeout_seconds=0.1) is None:
            pass


class ForkedJob:
    def __init__(self, processes: list[ForkedProcess]) -> None:
        self._processes = processes

    def poll(self) -> int | None:
        return worst_status([process.poll() for process in self._processes])

    def waiting_for(self) -> None:
        return None

    def cancel(self) -> None:
        for process in self._processes:
            process.ask_to_end()
        for process in self._processes:
            process.end()


class ForkServer:
    """It exits by itself when this process does, because its socket then closes."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._control, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            self._popen = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=output, stderr=output, env=environment, start_new_session=True
            )

    @property
    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def fork(self, job: JobFolder, environment: Mapping[str, str], grace_seconds: float) -> ForkedProcess:
        """`environment` is added to the server's."""
        ours, theirs = socket.socketpair()
        order = {"job": str(job.job), "environment": environment, "grace_seconds": grace_seconds}
        ours.sendall(json.dumps(order).encode() + b"\n")
        with theirs, job.log.open("ab") as log:
            socket.send_fds(self._control, [b"."], [theirs.fileno(), log.fileno()])
        return ForkedProcess(ours)

    def stop(self) -> None:
        self._control.close()
        self._popen.kill()
        self._popen.wait()
