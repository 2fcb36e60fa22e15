"""Paths in a config are relative to the file that holds them."""

import shutil
from pathlib import Path
from typing import Any

from filterloop import plugins
from filterloop.config.fields import general
from filterloop.config.task import GENERATED, HELD_OUT_AS_TEXT, is_url
from filterloop.config.training import NEW_CRITIC
from filterloop.files import expand_home

_REPLY_FILES = ("align.preferences", "align.held_out", "align.sft.data", "train.ppo.ptx.data")
_PATHS = (
    "data.train",
    "data.validation",
    "data.test",
    "data.media_root",
    *_REPLY_FILES,
    "train.ppo.ptx.media_root",
    "reward.files",
    "store.shared_folder",
    "train.server.weights_folder",
    "train.outside.folder",
    "train.outside.files",
    "compute.hostfile",
    "compute.deepspeed",
)
_USER_CODE = (
    "reward",
    "reward.name",
    "filter.policy",
    "filter.similar.embedding",
    "infer.engine",
    "compute.launcher",
    "data.format",
    "notify",
)
# Settings whose paths are read as those of another.
_LIKE = {
    **{f"evaluate.arms.NAME.{name}": "model" for name in ("model", "reward_model", "prm", "prm.model")},
    **{f"evaluate.suites.NAME.{name}": f"data.{name}" for name in ("format", "media_root")},
    **{f"evaluate.suites.NAME.{name}": name for name in ("reward", "reward.name", "reward.model", "reward.files")},
    "evaluate.suites.NAME.data": "data.train",
    "evaluate.suites.NAME.games.clembench": "data.media_root",
    "evaluate.suites.NAME.games.python": "train.python",
    "evaluate.suites.NAME.games.playpen_instances": "data.train",
    "evaluate.train_prm.data": "data.train",
    "evaluate.train_prm.model": "model",
}


def anchored(key: str, value: Any, folder: Path) -> Any:
    """`value`, with any path in it made absolute. Values of the wrong shape are left for validation to explain."""
    if isinstance(value, list):
        return [anchored(key, item, folder) for item in value]
    if key.startswith("evaluate."):
        if (key := general(key)) in _LIKE and not (isinstance(value, dict) and key.endswith(".prm")):
            return anchored(_LIKE[key], value, folder)
        if isinstance(value, dict):
            return {name: anchored(f"{key}.{name}", item, folder) for name, item in value.items()}
    if isinstance(value, dict) and key == "reward":
        return {name: anchored(f"reward.{name}", item, folder) for name, item in value.items()}
    if isinstance(value, dict) and key == "data.validation":
        return {name: anchored(key, item, folder) for name, item in value.items()}
    if not isinstance(value, str) or not value or value.startswith(GENERATED):
        return value
    if key in _USER_CODE:
        return plugins.anchor(value, folder)
    if key.startswith(("data.train", "data.validation", "data.test", *_REPLY_FILES)) and is_url(value):
        return value
    if key.startswith(("data.validation", "data.test", "align.held_out")) and HELD_OUT_AS_TEXT.fullmatch(value):
        return value if not (folder / value).is_file() else _absolute(value, folder)
    if key in _PATHS or key.startswith("data.validation."):
        return _absolute(value, folder)
    if key in ("train.python", "infer.python"):
        return _absolute(value, folder) if "/" in value else shutil.which(value) or value
    is_a_model = key in ("model", "reward.model") or (key == "train.ppo.critic" and value != NEW_CRITIC)
    if is_a_model and (value.startswith((".", "~")) or (folder / value).is_dir()):
        return _absolute(value, folder)
    return value


def _absolute(path: str, folder: Path) -> str:
    # Not resolve(): a virtual environment's python is a symlink, and only works under its own name.
    return str((folder / expand_home(path)).absolute())
