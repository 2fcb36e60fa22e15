"""Runs one share of a job on this machine: python -m filterloop.launch.supervisor

The share comes as a line on standard input, so that no secret is in a command or a file. It ends when that closes.
"""

import fcntl
import hashlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from filterloop.devices import ACCELERATORS
from filterloop.files import write_text
from filterloop.launch.local.forking import ForkedProcess
from filterloop.launch.processes import (
    NO_DEVICES,
    RENDEZVOUS,
    Process,
    rank_variables,
    thread_limit,
    worker_environment,
)
from filterloop.launch.protocol import worst_status
from filterloop.launch.shares import ENDED, Control, Share, read_if_there
from filterloop.privacy import free_port
from filterloop.records.jobs import JobFolder
from filterloop.records.machines import Device

# The device locks are not under TMPDIR, since schedulers and users each set their own.
_USUAL_FOLDER = "/tmp/filterloop-devices"
T = TypeVar("T")
_POLL_SECONDS = 0.2


class _Ended(Exception):
    pass


class Supervisor:
    def __init__(self, share: Share) -> None:
        self._share = share
        self._job = JobFolder(share.folder)
        self._control = Control(self._job)
        self._is_asked_to_end = False

    def ask_to_end(self, *cause: object) -> None:
        """This is safe to call as a signal handler."""
        self._is_asked_to_end = True

    def run(self) -> int:
        """Return the worst status of its processes."""
        share = self._share
        if not self._control.folder.is_dir():
            print(f"{socket.gethostname()} does not see {share.folder}. All hosts must share it.", file=sys.stderr)
            return 1
        self._control.status_file(share.index).unlink(missing_ok=True)
        status = ENDED
        with suppress(_Ended), ExitStack() as held:
            status = self._run_processes(self._take_devices(held) | self._rendezvous())
        self._control.note_status(share.index, share.attempt, status)
        return status

    def _take_devices(self, held: ExitStack) -> dict[str, str]:
        share = self._share
        if share.device == "cpu":
            return dict(NO_DEVICES)
        if not share.device:
            return {}
        kind = ACCELERATORS[share.device]
        if not share.candidates:  # a scheduler's choice, which compute.env must not replace
            return {name: value for name, value in os.environ.items() if name == kind.visibility}
        # One host after another, so that two jobs never hold one each and wait for the other.
        if share.index:
            self._recv(f"devices-{share.index - 1}")
        if not (taken := lock_free_devices(share.candidates, share.devices_needed, held)):
            needed = f"{share.devices_needed} free {kind.noun}{'s' if share.devices_needed > 1 else ''}"
            write_text(self._control.waiting, f"{needed} on {socket.gethostname()}, where another run has them")
            taken = self._wait_for(lambda: lock_free_devices(share.candidates, share.devices_needed, held))
            self._control.waiting.unlink()
        self._send(f"devices-{share.index}", "taken")
        if share.index == 0:
            self._recv(f"devices-{share.shares - 1}")
        return {kind.visibility: ",".join(device.name for device in taken)}

    def _rendezvous(self) -> dict[str, str]:
        share = self._share
        if share.index:
            return {RENDEZVOUS: self._recv("meeting")}
        if share.hosts == 1:
            place = self._control.of_attempt(share.attempt, "rendezvous").absolute().as_uri()
        else:
            address = share.variables.get("MASTER_ADDR") or share.address or socket.gethostname()
            place = f"tcp://{f'[{address}]' if ':' in address else address}:{free_port()}"
        self._send("meeting", place)
        return {RENDEZVOUS: place}

    def _run_processes(self, variables: dict[str, str]) -> int:
        share = self._share
        self._raise_if_asked_to_end()
        environment = worker_environment(share.variables | variables, on_one_host=share.hosts == 1)
        environment |= thread_limit(share.threads, environment)
        processes: list[Process | ForkedProcess] = []
        try:
            for n in range(share.processes):
                rank = rank_variables(share.first_rank + n, share.first_local_rank + n, share.world, share.local_world)
                processes.append(self._start(environment | rank))
            with suppress(_Ended):
                self._wait_for(lambda: worst_status([process.poll() for process in processes]) is not None)
            first = worst_status([process.poll() for process in processes])
        finally:
            for process in processes:
                process.ask_to_end()
            for process in processes:
                process.end()
        return first or worst_status([process.poll() for process in processes]) or 0

    def _start(self, environment: dict[str, str]) -> Process | ForkedProcess:
        share = self._share
        if share.fork_server is not None:
            with socket.socket(fileno=os.dup(share.fork_server)) as server:
                return ForkedProcess(server, self._job, environment, share.grace_seconds)
        directory = share.directory if share.directory.is_dir() else None
        return Process(share.command, environment, self._job.log_of(share.index), share.grace_seconds, directory)

    def _send(self, name: str, text: str) -> None:
        self._raise_if_asked_to_end()
        write_text(self._control.of_attempt(self._share.attempt, name), text)

    def _recv(self, name: str) -> str:
        return self._wait_for(lambda: read_if_there(self._control.of_attempt(self._share.attempt, name)))

    def _wait_for(self, find: Callable[[], T | None]) -> T:
        while not (found := find()):
            self._raise_if_asked_to_end()
            time.sleep(_POLL_SECONDS)
        return found

    def _raise_if_asked_to_end(self) -> None:
        if self._is_asked_to_end or self._control.is_asked_to_end(self._share.attempt):
            raise _Ended


def lock_free_devices(candidates: Sequence[Device], count: int, held: ExitStack) -> list[Device] | None:
    """Lock free devices against all filterloop runs on this host, until `held` or the process ends.

    It takes all or none, so that two jobs never wait for each other's devices.
    """
    folder = Path(os.environ.get("FILTERLOOP_DEVICE_LOCKS") or _USUAL_FOLDER)
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    with ExitStack() as choosing, ExitStack() as taken:
        _lock(folder / "choosing", choosing, wait=True)
        chosen: list[Device] = []
        for device in candidates:
            name = hashlib.sha256(device.identity.encode()).hexdigest()[:16]
            if len(chosen) < count and _lock(folder / name, taken, wait=False):
                chosen.append(device)
        if len(chosen) < count:
            return None
        held.enter_context(taken.pop_all())
        return chosen


def _lock(file: Path, held: ExitStack, *, wait: bool) -> bool:
    """Open the file read-only, since it may be another user's."""
    with suppress(FileExistsError):
        created = os.open(file, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o644)
        os.close(created)
    descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        return False
    held.callback(os.close, descriptor)
    return True


def main() -> None:
    supervisor = Supervisor(Share.model_validate_json(sys.stdin.readline()))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, supervisor.ask_to_end)
    threading.Thread(target=lambda: supervisor.ask_to_end(sys.stdin.read()), daemon=True).start()
    status = supervisor.run()
    sys.stderr.flush()
    # Python's own exit would wait for the thread that reads standard input.
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
