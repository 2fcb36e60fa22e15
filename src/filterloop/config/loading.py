"""Loading and saving a Config: a recipe or a file, its `extends:` chain and overrides, and errors by setting."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from filterloop import plugins
from filterloop.config.align_defaults import with_implied, without_implied
from filterloop.config.curriculum import RolloutPlan
from filterloop.config.defaults import DEPENDENT_DEFAULTS, with_defaults, without_undecided
from filterloop.config.fields import FIELDS, general, is_block, is_text, marked
from filterloop.config.paths import anchored
from filterloop.config.schema import Config
from filterloop.config.secrets import hide_secrets, may_hold_secrets, references_in
from filterloop.config.section import PER_ROUND, WHOLE_LOOP
from filterloop.config.suggestions import suggest
from filterloop.config.task import ENVIRONMENT_REWARD, GYM, GYM_REWARD, DataConfig, as_list
from filterloop.config.yaml_text import parse_yaml, yaml_text
from filterloop.errors import BadInput, did_you_mean
from filterloop.files import expand_home, write_text
from filterloop.recipes import RECIPES

Assignment = tuple[str, Any]

_EXCLUDES = {"train.epochs": "train.steps", "train.steps": "train.epochs"}
_BAND_BOUNDS = {"filter.low", "filter.high"}
_FIXED_SCORING = {"score.over", *(f"score.{name}" for name in RolloutPlan.model_fields)}


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file or a recipe, and apply `key=value` overrides."""
    return load_config_and_secrets(name, overrides)[0]


def load_config_to_run(name: str, overrides: Sequence[str] = ()) -> Config:
    """Load a config, and export the secrets in its options to the environment, where its functions get them."""
    config, secrets = load_config_and_secrets(name, overrides)
    os.environ.update(secrets)
    return config


def load_config_and_secrets(name: str, overrides: Sequence[str] = ()) -> tuple[Config, dict[str, str]]:
    """Return the config, and its secrets by the variables that the config names in their place."""
    document, secrets = _document(name, overrides)
    config = validate(document, name)
    _require_a_policy_for_bounds(config)
    if _asks_for_fixed_scoring(config):
        _assign(document, "score.plan", "fixed")
        config = validate(document, name)
    config = with_defaults(config, document)
    for number in config.per_round:
        for_round(config, number)
    return config, {variable: secrets[variable] for variable in references_in(document) & secrets.keys()}


def left_to_default(name: str, overrides: Sequence[str]) -> list[str]:
    """Return the settings with a dependent default that neither a valid config nor its overrides set."""
    document, _ = _document(name, overrides)
    settings = (key.split(".") for key in DEPENDENT_DEFAULTS)
    return [f"{block}.{setting}" for block, setting in settings if setting not in (document.get(block) or {})]


def _document(name: str, overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    document: dict[str, Any] = {}
    secrets: dict[str, str] = {}
    layers = list(_layers(name, Path.cwd(), ()))
    changes = [dict(_assignments(dict([_parse_override(override)]), Path.cwd())) for override in overrides]
    for layer in (*layers, *changes):
        _apply(document, {key: hide_secrets(key, value, secrets) for key, value in layer.items()})
    if document.get("evaluate") is not None and document.get("reward", []) is None:
        del document["reward"]
    _apply(document, _command_folders({key for change in changes for key in change}, Path.cwd()))
    if document.get("environment") and not document.get("reward"):
        document["reward"] = ENVIRONMENT_REWARD
    if _trains_only_on_gym(document) and not document.get("reward"):
        document["reward"] = GYM_REWARD
    return with_implied(document), secrets


def _trains_only_on_gym(document: dict[str, Any]) -> bool:
    data = document.get("data")
    sources = as_list(data.get("train")) if isinstance(data, dict) else None
    return isinstance(sources, list) and bool(sources) and all(str(source).startswith(GYM) for source in sources)


def split_secrets(overrides: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return overrides that are safe to store, and the variables that hold the secrets taken out of them."""
    secrets: dict[str, str] = {}

    def storable(override: str) -> str:
        key, value = _parse_override(override)
        hidden = hide_secrets(key, value, secrets)
        if references_in(hidden) == references_in(value):
            return override
        return f"{key}={json.dumps(hidden, ensure_ascii=False, default=str)}"

    return [storable(override) for override in overrides], secrets


def save_config(config: Config, file: Path) -> None:
    """Write a config that `load_config` reads back the same from any directory."""
    write_text(file, yaml_text(without_undecided(config, without_implied(config))))


def for_round(config: Config, number: int | None) -> Config:
    """Return `config` with that round's own settings applied."""
    if number not in config.per_round:
        return config
    for key in config.per_round[number]:
        if key.partition(".")[0] not in marked(PER_ROUND) or key.startswith(marked(WHOLE_LOOP)):
            raise BadInput(
                f"per_round.{number}: {key} cannot be set for one round. Settings under "
                f"{', '.join(marked(PER_ROUND))} can, except {', '.join(marked(WHOLE_LOOP))}."
            )
    document = config.model_dump()
    _apply(document, config.per_round[number])
    return validate(document, f"per_round.{number}")


def every_round(config: Config) -> list[Config]:
    """Return each set of settings that the loop may run with."""
    return [for_round(config, number) for number in (None, *config.per_round)]


def needs_ptx(config: Config) -> bool:
    return any(settings.train.mixes_in_ptx for settings in every_round(config))


def _given(config: Config) -> set[str]:
    """Return the scoring and filter settings that the user has named, for the whole loop or for one round."""
    given = {f"{block}.{name}" for block in ("filter", "score") for name in getattr(config, block).model_fields_set}
    return given.union(*config.per_round.values())


def _require_a_policy_for_bounds(config: Config) -> None:
    if "filter.policy" not in (given := _given(config)) and (bounds := sorted(given & _BAND_BOUNDS)):
        raise BadInput(f"{bounds[0]} is a bound of `band`, but no policy is named. Add `policy: band` under `filter`.")


def _asks_for_fixed_scoring(config: Config) -> bool:
    """Whether the user has set scoring options that the default policy's own plan would ignore."""
    given = _given(config)
    if given & {"filter.policy", "score.plan"} or not (fixed := sorted(given & _FIXED_SCORING)):
        return False
    if "score.budget" in given:
        raise BadInput(f"{fixed[0]} is for the fixed plan and score.budget for the adaptive one. Set score.plan.")
    return True


def _layers(name: str, folder: Path, visited: tuple[Path, ...]) -> Iterator[dict[str, Any]]:
    """Yield the assignments of each file in the `extends:` chain, the most basic first."""
    file = (folder / expand_home(name)).resolve()
    folder_of_paths = file.parent
    if not file.is_file():
        if name not in RECIPES:
            raise BadInput(f"{name!r} is neither a file in {folder} nor a recipe. {did_you_mean(name, RECIPES)}")
        file, folder_of_paths = RECIPES[name], folder
    if file in visited:
        raise BadInput(f"{file} extends itself.")
    try:
        settings = parse_yaml(file.read_bytes())
    except (ValueError, OSError) as error:
        raise BadInput(f"{file}: {error}") from error
    if not isinstance(settings, dict):
        raise BadInput(f"{file} should hold settings such as `model: NAME`. `filterloop init demo` prints an example.")
    if (parent := settings.pop("extends", None)) is not None:
        yield from _layers(str(parent), folder_of_paths, (*visited, file))
    own = dict(_assignments(settings, folder_of_paths))
    yield own | _command_folders(own, folder_of_paths)


def _command_folders(keys: Collection[str], folder: Path) -> dict[str, str]:
    """An outside trainer runs where its command was given, unless a folder was given with it."""
    implied = (key.removesuffix("command") + "folder" for key in keys if key.endswith("train.outside.command"))
    return {key: str(folder) for key in implied if key not in keys}


def _assignments(settings: dict[Any, Any], folder: Path, prefix: str = "") -> Iterator[Assignment]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key.partition(".")[0] == "per_round":
            yield from _round_assignments(key, value, folder)
        elif is_block(key) and isinstance(value, dict) and value:
            yield from _assignments(value, folder, f"{key}.")
        elif is_block(key) and value is None and FIELDS[key].default is not None:
            continue  # a heading whose settings are all commented out
        else:
            yield key, anchored(key, value, folder)


def _round_assignments(key: str, value: Any, folder: Path) -> Iterator[Assignment]:
    _, *parts = key.split(".", 2)
    if len(parts) == 2:
        for setting, item in _assignments({parts[1]: value}, folder):
            yield f"per_round.{parts[0]}.{setting}", item
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _round_assignments(f"{key}.{name}", item, folder)
    else:
        yield key, {} if value is None else value


def _apply(document: dict[str, Any], assignments: Mapping[str, Any]) -> None:
    for key, value in assignments.items():
        if value is not None and key in _EXCLUDES and _EXCLUDES[key] not in assignments:
            _assign(document, _EXCLUDES[key], None)
        _assign(document, key, value)


def _assign(document: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".", 2 if key.startswith("per_round.") else -1)
    for parent in parents:
        inner = document.get(parent)
        if parent == "reward" and isinstance(inner, str):
            inner = {"name": inner}
        if inner is not None and not isinstance(inner, dict):
            raise BadInput(f"Cannot set {key}: {parent} is {inner!r}, not a block. Set {parent} as a whole.")
        document[parent] = document = inner or {}
    if not (value == {} and is_block(key) and document.get(name)):
        document[name] = value


def _parse_override(override: str) -> Assignment:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise BadInput(f"The override {override!r} should look like key=value, such as train.learning_rate=1e-5.")
    # As YAML, a system prompt such as `Answer: #### N` would lose its end to a comment.
    if is_text(key) and text != "null" and not text.startswith('"'):
        return key, text
    try:
        return key, parse_yaml(text)
    except ValueError as error:
        shown = f"{key}=..." if may_hold_secrets(override) else override
        raise BadInput(f"The value in {shown!r} is not valid YAML: {error}") from error


def data_settings(
    sources: Sequence[str | Path],
    format: str,
    columns: Mapping[str, str | None] | None,
    media_root: str | Path | None = None,
) -> DataConfig:
    """Return the data settings of a command that is given files, and no config."""
    given = {
        "train": anchored("data.train", list(map(str, sources)), Path.cwd()),
        "format": plugins.anchor(format, Path.cwd()),
        "columns": dict(columns or {}),
        "media_root": media_root and str(media_root),
    }
    try:
        return DataConfig.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = "columns" if problem["loc"][0] == "columns" else "files"
        raise BadInput(f"{name}: {problem['msg'].removeprefix('Value error, ')}.") from None


def validate(document: dict[str, Any], origin: str) -> Config:
    # A value that fits no member of a union is reported once for each member, and those belong on one line.
    problems = {key: ["this setting is required"] for key in _missing_for_a_loop(document)}
    try:
        config = Config.model_validate(document)
    except ValidationError as error:
        for key, message in map(_explain, error.errors()):
            problems.setdefault(key, []).append(message)
    if problems:
        lines = [f"{key}: {'; or '.join(messages)}" for key, messages in problems.items()]
        raise BadInput("\n  ".join([f"{origin} has settings that cannot be used:", *lines]))
    return config


def _missing_for_a_loop(document: dict[str, Any]) -> list[str]:
    data = document.get("data", {})
    given = {
        "reward": document.get("reward", []),
        "data.train": data.get("train", []) if isinstance(data, dict) else data,
    }
    return [key for key, value in given.items() if value == [] and document.get("evaluate") is None]


def _explain(details: ErrorDetails) -> tuple[str, str]:
    names = [part for part in details["loc"] if isinstance(part, str)]
    if details["type"] == "extra_forbidden":
        return ".".join(names), f"no such setting. {suggest(names, details['input'])}"
    while len(names) > 1 and general(".".join(names)).removesuffix(".NAME") not in FIELDS:
        names.pop()
    key = ".".join(names)
    if details["type"] == "missing":
        return key, "this setting is required"
    if details["type"] == "value_error":
        return key, details["msg"].removeprefix("Value error, ")
    if details["type"] == "model_type":
        return key, f"should be a block of settings, not {details['input']!r}"
    return key, f"{details['msg'].removeprefix('Input ')}, not {details['input']!r}"
