"""Running a command in a child process, for a caller in Python.

Prefect reads its settings once in a process and takes over its signals. The caller's must be left alone.
"""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filterloop.config.loading import split_secrets
from filterloop.errors import BadInput, StageFailed
from filterloop.launch.processes import Process, describe_exit
from filterloop.launch.workers import POLL_SECONDS

_GRACE_SECONDS = 120
# Jupyter sets the first, on which progress would be drawn into the log as if that were a terminal.
_FORCING_A_TERMINAL = ("FORCE_COLOR", "TTY_COMPATIBLE")
_EMPTY_CONFIG = "python"


def config_arguments(config: str | Path | Mapping[str, Any], scratch: Path) -> tuple[str, list[str]]:
    """Return a command's CONFIG and overrides.

    A mapping becomes overrides, so that its paths start at the working directory and its secrets reach no file.
    """
    if isinstance(config, str | os.PathLike):
        return os.fspath(config), []
    if not isinstance(config, Mapping):
        raise BadInput(f"config should be a path, a recipe's name or a mapping, not a {type(config).__name__}.")
    if (base := config.get("extends")) is None:
        (base := scratch / _EMPTY_CONFIG).write_text("{}")
    settings = {key: _plain(str(key), value) for key, value in config.items() if key != "extends"}
    return str(base), [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def _plain(key: str, value: Any) -> Any:
    """Return the value as JSON holds it. Paths, tuples, other mappings and NumPy's numbers are converted."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(key, item) for item in value]
    if callable(value):
        raise BadInput(f"{key}: other processes call your code, so save it in a file and name it as file.py:name.")
    raise BadInput(f"{key}: a setting cannot be a {type(value).__name__}. Save data in a file, and give its path.")


def run_subcommand(name: str, config: str, overrides: Sequence[str], options: Sequence[str], scratch: Path) -> None:
    """Pass on what the command prints to stderr, and raise its error as BadInput or StageFailed."""
    # Every user of the machine can read a command line.
    storable, secrets = split_secrets(overrides)
    arguments = [name, *options, *(f"--set={override}" for override in storable), "--", config]
    environment = {key: value for key, value in os.environ.items() if key not in _FORCING_A_TERMINAL} | secrets
    log = scratch / "log"
    process = Process([sys.executable, "-P", "-m", "filterloop", *arguments], environment, log, _GRACE_SECONDS)
    output, shown = "\n", 1
    try:
        with log.open(encoding="utf-8", errors="replace") as printed:
            status = None
            while status is None:
                time.sleep(POLL_SECONDS)
                status = process.poll()
                output += printed.read()
                progress, has_message, message = output.partition("\nError: ")
                # A notebook shows the exception, so its message is not printed too.
                end = len(output) if status == 0 else len(progress) + bool(has_message)
                sys.stderr.write(output[shown:end])
                shown = end
    finally:
        process.end()
    if status:
        cause = message.strip() if has_message else f"`filterloop {name}` {describe_exit(status)}."
        cause = cause.replace(str(scratch / _EMPTY_CONFIG), "The config")
        raise BadInput(cause) if status == BadInput.exit_status else StageFailed(cause)
