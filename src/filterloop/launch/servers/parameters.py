"""A flow run's parameters, which Prefect stores and shows, apart from the secrets in them."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filterloop.config.arm_text import split_arm
from filterloop.config.compute import without_secrets
from filterloop.config.loading import split_secrets
from filterloop.config.secrets import may_hold_secrets
from filterloop.config.task import may_hold_a_secret
from filterloop.errors import BadInput
from filterloop.privacy import without_credentials

_FOLDER_VARIABLE = "FILTERLOOP_HELD_PARAMETERS"
# It has no equals sign, so a run that gets it in place of the original is refused too.
_REMOVED = "[removed, since it may hold a secret]"


def storable(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Replace a secret in options by its variable's name, and any other by a value that the flow refuses."""
    rules = {"overrides": _storable_override, "arms": storable_arm, "source": _storable_url, "copy_to": _storable_url}

    def cleaned(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cleaned(name, item) for item in value]
        return rules[name](value) if isinstance(value, str) else value

    return {name: cleaned(name, value) if name in rules else value for name, value in parameters.items()}


def storable_arm(text: str) -> str:
    """Arms cannot hold secrets, since two that set the same option would share its variable."""
    return text if all(_storable_override(override) == override for override in split_arm(text)[1]) else _REMOVED


def _storable_override(override: str) -> str:
    try:
        if may_hold_secrets(override):
            return split_secrets([override])[0][0]
        if "prompt" not in override.partition("=")[0]:
            without_secrets(re.sub(r"[{,]", " ", override).replace(": ", "="))
            if any(map(may_hold_a_secret, re.findall(r"\w+://\S+", override))):
                return _REMOVED
    except (BadInput, ValueError):
        return _REMOVED
    return override


def _storable_url(url: str) -> str:
    """Leave a query in the URL, so that the flow still refuses it."""
    return f"{without_credentials(url)}?removed" if may_hold_a_secret(url) else url


@contextmanager
def holding_parameters() -> Iterator[None]:
    """Give our children a private folder, in memory where there is one, in which each attempt finds its secrets."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="filterloop-", dir=memory) as folder:
        os.environ[_FOLDER_VARIABLE] = folder
        yield


def hold(flow_run: object, parameters: Mapping[str, Any]) -> None:
    if file := _file(flow_run):
        file.write_text(json.dumps(parameters), "utf-8")


def as_given(flow_run: object, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Restore the parameters' held secrets. A parameter that has been edited since stays as it is."""
    file = _file(flow_run)
    held = json.loads(file.read_bytes()) if file and file.exists() else {}
    cleaned = storable(held)
    return {name: held[name] if name in held and cleaned[name] == value else value for name, value in stored.items()}


def _file(flow_run: object) -> Path | None:
    folder = os.environ.get(_FOLDER_VARIABLE)
    return Path(folder, f"{flow_run}.json") if folder else None
