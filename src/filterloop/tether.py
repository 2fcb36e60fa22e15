"""Runs a command that cannot outlive its owner: python -m filterloop.tether GRACE_SECONDS COMMAND...

The command is ended when standard input closes, and the other end of that pipe closes however its owner dies, kill -9
included. What the command prints is passed on with secrets taken out.
"""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filterloop.privacy import redact

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_LINE = 1 << 20
_CANNOT_RUN = 127


def run_tethered(work: Callable[[], object], lifeline: int, grace_seconds: float) -> int:
    """Run `work`, which never returns, in a child. Return its exit status once none of its descendants is left.

    When the file descriptor `lifeline` reaches its end they get SIGTERM, and after `grace_seconds` SIGKILL.
    """
    # Orphans then become our children, even those that have left the process group.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    printed, printing = os.pipe()
    if (leader := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            os.close(lifeline)
            os.close(printed)
            os.dup2(printing, 1)
            os.dup2(printing, 2)
            _read_nothing()
            work()
        finally:
            os._exit(_CANNOT_RUN)
    os.close(printing)
    with suppress(OSError):  # the child may have been first, and have started its command already
        os.setpgid(leader, leader)

    def signal_group(number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, number)

    def end_with_owner() -> None:
        with suppress(OSError):
            os.read(lifeline, 1)
        signal_group(signal.SIGTERM)
        threading.Event().wait(grace_seconds)
        signal_group(signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda number, frame: signal_group(number))
    relay = threading.Thread(target=_relay, args=(printed,), daemon=True)
    relay.start()
    threading.Thread(target=end_with_owner, daemon=True).start()
    while (ended := os.wait())[0] != leader:
        pass
    signal_group(signal.SIGKILL)
    _kill_adopted_orphans()
    relay.join(timeout=5)
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _read_nothing() -> None:
    os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(0, True)
    if nothing != 0:
        os.close(nothing)


def _relay(printed: int) -> None:
    with os.fdopen(printed, "rb") as lines:
        while line := lines.readline(_LONGEST_LINE):
            with suppress(OSError):  # a full disk loses lines, but must not block the command
                os.write(1, os.fsencode(redact(os.fsdecode(line))))


def _kill_adopted_orphans() -> None:
    while children := [int(stat.parent.name) for stat in Path("/proc").glob("[0-9]*/stat") if _is_our_child(stat)]:
        for child in children:
            try:
                os.kill(child, signal.SIGKILL)
            except PermissionError:
                return
            os.waitpid(child, 0)


def _is_our_child(stat: Path) -> bool:
    try:
        _state, parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return False
    return int(parent) == os.getpid()


def _execute(command: list[str]) -> None:
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    # SLURM's warning of the time limit is for our owner, but goes to every process. The command inherits this.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    sys.exit(run_tethered(lambda: _execute(sys.argv[2:]), lifeline=0, grace_seconds=float(sys.argv[1])))
