"""Paths in a config are relative to the file that holds them. A setting's mark says whether it is one."""

import re
import shutil
from pathlib import Path
from typing import Any

from filterloop import plugins
from filterloop.config.fields import FIELDS, general
from filterloop.config.section import HELD_OUT, HOOK, MODEL, PATH, PROGRAM, SOURCES, USER_CODE
from filterloop.config.task import AUTO, HELD_OUT_AS_TEXT, is_generated, is_url
from filterloop.config.training import NEW_CRITIC
from filterloop.files import expand_home


def anchored(key: str, value: Any, folder: Path) -> Any:
    """Return `value` with any path in it made absolute. Values of the wrong shape are left for validation."""
    if isinstance(value, list):
        return [anchored(key, item, folder) for item in value]
    if isinstance(value, dict):
        return {name: anchored(f"{key}.{name}", item, folder) for name, item in value.items()}
    if not isinstance(value, str) or not value or is_generated(value):
        return value
    marks = _marks(key)
    if USER_CODE in marks or HOOK in marks:
        return plugins.anchor(value, folder)
    if PROGRAM in marks:
        return _absolute(value, folder) if "/" in value else shutil.which(value) or value
    if HELD_OUT in marks and HELD_OUT_AS_TEXT.fullmatch(value):
        is_a_path = (folder / value).is_file()
    elif value == AUTO and key.startswith("data.validation"):
        is_a_path = (folder / value).exists()
    elif HELD_OUT in marks or SOURCES in marks:
        is_a_path = not is_url(value)
    elif MODEL in marks and (key, value) != ("train.ppo.critic", NEW_CRITIC):
        is_a_path = value.startswith((".", "~")) or (folder / value).is_dir()
    else:
        is_a_path = PATH in marks
    return _absolute(value, folder) if is_a_path else value


def _marks(key: str) -> list[object]:
    """A suite's reward is read as the config's own, and a named validation set as `data.validation`."""
    key = re.sub(r"^evaluate\.suites\.NAME\.(?=reward)|(?<=^data\.validation)\..*", "", general(key))
    return FIELDS[key].metadata if key in FIELDS else []


def _absolute(path: str, folder: Path) -> str:
    # A virtual environment's python is a symlink that works only under its own name, so links are not resolved.
    return str((folder / expand_home(path)).absolute())
