"""Runs a command, and ends it and all its children when standard input closes: python tether.py COMMAND...

The other end of that pipe closes however its owner dies, kill -9 included. This file imports nothing of ours.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

_GRACE_SECONDS = 10


def main(command: list[str]) -> int:
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def signal_group(number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, number)

    def end_with_owner() -> None:
        os.read(0, 1)
        signal_group(signal.SIGTERM)
        threading.Event().wait(_GRACE_SECONDS)
        signal_group(signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda number, frame: signal_group(number))
    threading.Thread(target=end_with_owner, daemon=True).start()
    status = child.wait()
    signal_group(signal.SIGKILL)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
