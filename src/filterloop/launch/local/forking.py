"""Workers forked from a process that has already imported torch and transformers.

Those imports take longer than all the rest of a stage's orchestration.
"""

import json
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from filterloop.launch.protocol import Resources, worst_status
from filterloop.records.evaluation import Verifying
from filterloop.records.jobs import InferJob, Job, JobFolder, TrainJob, TrialJob
from filterloop.records.machines import Device


def can_be_forked(resources: Resources) -> bool:
    """A GPU worker is not forked if a set-up command or a wrapper script may act on its GPU or rank."""
    if sys.platform != "linux" or resources.device not in ("cpu", "cuda"):
        return False
    return resources.device == "cpu" or (not resources.stage.setup and _is_binary(resources.python or sys.executable))


def is_forked_with_vllm(job: Job, devices: Sequence[Device]) -> bool:
    """vLLM is preloaded only for a job that uses it: its import patches torch and inspects the first GPU."""
    if isinstance(job, InferJob) and isinstance(job.task, Verifying):
        return False
    uses_vllm = isinstance(job, InferJob | TrainJob | TrialJob) and job.runtime.engine == "vllm"
    return uses_vllm and len({device.model for device in devices}) <= 1


def _is_binary(program: str) -> bool:
    with suppress(OSError), Path(shutil.which(program) or program).open("rb") as file:
        return file.read(4) == b"\x7fELF"
    return False


class ForkedProcess:
    def __init__(
        self, server: socket.socket, job: JobFolder, environment: Mapping[str, str], grace_seconds: float
    ) -> None:
        """`environment` is added to the server's."""
        self._channel, theirs = socket.socketpair()
        self._status: int | None = None
        self._reading = threading.Lock()
        order = {"job": str(job.job), "environment": environment, "grace_seconds": grace_seconds}
        with suppress(ConnectionError):  # `poll` then finds the server dead
            with theirs, job.log.open("ab") as log:
                socket.send_fds(server, [b"."], [theirs.fileno(), log.fileno()])
            self._channel.sendall(json.dumps(order).encode() + b"\n")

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
    """The server exits when this process and its supervisors do, because its socket then closes."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.environment = environment
        self.control, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            self._popen = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=output, stderr=output, env=environment, start_new_session=True
            )

    @property
    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def stop(self) -> None:
        self.control.close()
        self._popen.kill()
        self._popen.wait()
