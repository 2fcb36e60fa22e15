"""Running a system's table over a command line: the settings, and what became of each argument."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, get_args

from filterloop.config.defaults import DEPENDENT_DEFAULTS
from filterloop.config.fields import FIELDS
from filterloop.config.loading import validate
from filterloop.config.secrets import hide_secrets
from filterloop.errors import BadInput
from filterloop.migration.command_line import Argument, read_arguments, typed
from filterloop.migration.table import Row, Settings, System, Values, Verdict, assign
from filterloop.privacy import holds_a_password, secrets_in_setting

_UNNAMED: dict[str, tuple[Verdict, str]] = {
    "command": ("needless", "It is the command that filterloop replaces"),
    "environment": ("needless", "Export it as before. `compute.env` passes variables to other hosts"),
    "": ("unsupported", "It is neither a flag nor a flag's value"),
}


@dataclass(frozen=True)
class Outcome:
    """What became of one argument. It never holds the argument's value, which may be a secret."""

    argument: str
    verdict: Verdict
    detail: str


@dataclass(frozen=True)
class Conversion:
    system: System
    settings: Settings
    origins: dict[str, list[str]]
    """The arguments behind each setting. It has none if it carries over a default."""
    outcomes: list[Outcome]
    notes: list[str]


def convert(system: System, words: Sequence[str]) -> Conversion:
    if not words:
        raise BadInput(f"There is nothing to convert. Put the arguments of your {system.title} script after `--`.")
    arguments = _with_files(system, list(read_arguments(system, words)))
    named = {argument.flag: argument for argument in arguments if argument.flag not in _UNNAMED}
    values = Values(system, {flag: _value(system, one) for flag, one in named.items() if _is_mapped(system, flag)})
    settings: Settings = {}
    origins: dict[str, list[str]] = {}
    own: dict[str, list[str]] = {}
    borrowed: dict[str, list[str]] = {}
    for row in system.rows:
        found = _apply(row, values, named)
        owned = [flag for flag in named if flag in values.read and _row_of(system, flag) is row]
        for key, value in found.items():
            # A default that is ours too would only lengthen the config.
            if not row.flags or owned or key in DEPENDENT_DEFAULTS or value != FIELDS[key].default:
                origins[key] = list(map(system.spelled, owned))
                settings[key] = _without_secrets(key, value, origins[key], values)
        for flag in values.read:
            (own if flag in owned else borrowed).setdefault(flag, []).extend(found)
    if "data.validation" not in settings:  # The other system trains on every row.
        settings["data.validation"], origins["data.validation"] = None, []
    outcomes = [_outcome(system, one, values, own.get(one.flag) or borrowed.get(one.flag)) for one in arguments]
    for flag in values.refused.keys() - named.keys():
        values.note(f"{system.spelled(flag)}: {values.refused[flag]}.")
    conversion = Conversion(system, settings, origins, list(dict.fromkeys(outcomes)), values.notes)
    _require_a_valid_config(conversion)
    return conversion


def _with_files(system: System, arguments: list[Argument]) -> list[Argument]:
    """Put the flags of a config file first, so that the command line overrides them."""
    in_file = system.from_file({one.flag: _value(system, one) for one in arguments if _is_mapped(system, one.flag)})
    names = {name: re.sub(r"[^\w.-]", "?", str(name)) for name in in_file}
    return [*(Argument(names[name], system.canonical(names[name]), item) for name, item in in_file.items()), *arguments]


def _row_of(system: System, flag: str) -> Row | None:
    found = system.find(flag)
    return found and found[0]


def _is_mapped(system: System, flag: str) -> bool:
    row = _row_of(system, flag)
    return row is not None and row.verdict == "mapped"


def _value(system: System, argument: Argument) -> Any:
    kind = system.kind(argument.flag)
    if isinstance(argument.value, str) and system.syntax == "hydra" and "${" in argument.value:
        raise BadInput(f"{argument.shown} refers to another value with ${{...}}. Write the value out.")
    value = typed(argument, kind)
    return system.default(argument.flag) if value is None else value


def _apply(row: Row, values: Values, named: dict[str, Argument]) -> Settings:
    values.read.clear()
    try:
        found = row.convert(values) if row.convert else {}
    except ZeroDivisionError:
        zero = [named[flag].shown for flag in named if flag in values.read and values[flag] == 0]
        raise BadInput(f"{' and '.join(zero) or 'A batch size'} must be above 0.") from None
    return {key: value for key, value in found.items() if value is not None or _null_turns_off(key)}


def _null_turns_off(key: str) -> bool:
    """For every other setting, a row's None means that there is nothing to set."""
    return FIELDS[key].default is not None and NoneType in get_args(FIELDS[key].annotation)


def _without_secrets(key: str, value: Any, shown: list[str], values: Values) -> Any:
    """Name a variable in place of a secret where the config allows that, and refuse one anywhere else."""
    variables: dict[str, str] = {}
    value = hide_secrets(key, value, variables)
    for variable in variables:
        values.note(f"{key} has a secret, which was not written. Export it as {variable}.")
    for name, text in _texts(key.rpartition(".")[2], value):
        rest = re.sub(r"\$\{FILTERLOOP_SECRET_[\w:]+\}", "", text)
        if rest == text and (holds_a_password(text) or secrets_in_setting(name, text, may_guess=False)):
            raise BadInput(
                f"{' or '.join(shown) or 'An argument'} holds a password or a token, which would be written into "
                f"{key}. Take it out, and give it in the environment."
            )
    return value


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            yield from _texts(str(part), item)


def _outcome(system: System, argument: Argument, values: Values, settings: list[str] | None) -> Outcome:
    shown, flag = argument.shown, argument.flag
    if flag in _UNNAMED:
        return Outcome(shown, *_UNNAMED[flag])
    if not (row := _row_of(system, flag)):
        names = [name for row in system.rows for name in row.flags if "*" not in name]
        close = difflib.get_close_matches(flag, names, n=1, cutoff=0.9)
        hint = f". Its name is close to {system.spelled(close[0])}" if close else ""
        return Outcome(shown, "unsupported", f"filterloop does not know it{hint}")
    if flag in values.refused:
        return Outcome(shown, "unsupported", values.refused[flag])
    if row.verdict == "mapped" and settings:
        return Outcome(shown, "mapped", ", ".join(dict.fromkeys(settings)))
    if row.verdict == "mapped" and not row.convert:
        return Outcome(shown, "mapped", row.text)
    if row.verdict == "mapped":
        return Outcome(shown, "needless", "With these values, there is nothing to set")
    if row.verdict == "unsupported" and typed(argument, system.kind(flag)) in (None, system.default(flag)):
        return Outcome(shown, "needless", "At this value, it does nothing")
    return Outcome(shown, row.verdict, row.text)


def _require_a_valid_config(conversion: Conversion) -> None:
    system, settings = conversion.system, conversion.settings
    refused = [f"{one.argument}: {one.detail}." for one in conversion.outcomes if one.verdict == "unsupported"]
    document: dict[str, Any] = {}
    for key, value in settings.items():
        assign(document, key, value)
    try:
        if missing := [f"{flag} (for {key})" for key, flag in system.required.items() if not settings.get(key)]:
            raise BadInput(f"The arguments lack what every run needs. Add {', '.join(missing)}.")
        validate(document, "The converted config")
    except BadInput as error:
        lines = [_with_origin(line, conversion) for line in str(error).splitlines()]
        lines += ["These arguments are unsupported:", *(f"  {line}" for line in refused)] if refused else []
        raise BadInput("\n".join(lines)) from None


def _with_origin(line: str, conversion: Conversion) -> str:
    origins = conversion.origins.get(line.strip().partition(":")[0])
    return f"{line} (from {', '.join(origins)})" if origins else line
