"""Runs a command, and ends it and all its children when standard input closes: python tether.py COMMAND...

The other end of that pipe closes however its owner dies, kill -9 included. This file imports nothing of ours.
"""

import contextlib
import os
import signal
import sys
import threading

_GRACE_SECONDS = 10


def supervise(leader: int, lifeline: int) -> int:
    """Wait for a child that leads a process group, and return its exit status. None of the group survives it.

    The group is ended when the file descriptor `lifeline` reaches its end.
    """

    def signal_group(number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, number)

    def end_with_owner() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        signal_group(signal.SIGTERM)
        threading.Event().wait(_GRACE_SECONDS)
        signal_group(signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda number, frame: signal_group(number))
    threading.Thread(target=end_with_owner, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(leader, 0)[1])
    signal_group(signal.SIGKILL)
    return status if status >= 0 else 128 - status


def main(command: list[str]) -> int:
    no_input = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    try:
        leader = os.posix_spawnp(command[0], command, os.environ, file_actions=no_input, setpgroup=0)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    return supervise(leader, lifeline=0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
