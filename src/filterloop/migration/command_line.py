"""Reading a command line in Hydra's or argparse's syntax. No error here shows a value, since it may be a secret."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from filterloop.config.fields import flatten
from filterloop.config.yaml_text import parse_yaml
from filterloop.errors import BadInput
from filterloop.files import expand_home
from filterloop.migration.table import System

_OPTION = re.compile(r"(?:--([A-Za-z][\w.:-]*)|-(m))(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([a-z_]\w*(?:\.[\w-]+)+|[a-z_]+)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"([A-Z]+(?:_[A-Z0-9]+)*)=(?!=).*", re.DOTALL)
_PROGRAM = re.compile(r"(.*/)?(python[\d.]*|torchrun|deepspeed|accelerate|trl|[\w.-]+\.py)|launch|grpo|-u")
_TRUTH = re.compile(r"true|false|yes|no|[tfyn01]", re.IGNORECASE)
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", dict: "a mapping", str: "one value"}


@dataclass(frozen=True)
class Argument:
    shown: str
    """The name as it was typed, without the value."""
    flag: str
    """The name in the system's table. It is `command` for the program, and empty for a word that has no name."""
    value: Any = None


def read_arguments(system: System, words: Sequence[str]) -> Iterator[Argument]:
    place = 0
    while place < len(words):
        word, place = words[place], place + 1
        if option := _OPTION.fullmatch(word):
            flag = system.canonical((option[1] or "module").replace("-", "_"))
            texts = [] if option[3] is None else [option[3]]
            following = [] if texts else _values_after(system, flag, words[place:])
            place += len(following)
            yield _from_option(system, word.partition("=")[0], flag, texts + following)
        elif system.syntax == "hydra" and (override := _OVERRIDE.fullmatch(word)):
            yield from _from_override(system, override[1], override[2])
        elif variable := _VARIABLE.fullmatch(word):
            yield Argument(variable[1], "environment")
        elif _PROGRAM.fullmatch(word):
            yield Argument(Path(word).name, "command")
        elif word.strip():
            yield Argument(f"word {place}", "")


def read_settings_file(name: str, flag: str) -> dict[str, Any]:
    """Read the YAML file that a flag names."""
    try:
        settings = parse_yaml(expand_home(name).read_bytes())
    except OSError as error:
        raise BadInput(f"{flag}: cannot read its file: {error.strerror}. Run this where the script runs.") from None
    except ValueError as error:
        raise BadInput(f"{flag}: its file is not YAML ({str(error).partition(':')[0]}).") from None
    if not isinstance(settings, dict):
        raise BadInput(f"{flag}: its file should hold names with their values.")
    return settings


def typed(argument: Argument, kind: type) -> Any:
    """Return the value as the type that the table has for its flag."""
    value = argument.value
    if value is None or (isinstance(value, str) and value in ("null", "None")):
        return None
    if kind is str and isinstance(value, str):
        return _unquoted(value) or None
    if kind is list:
        items = _literal(value)
        return [_literal(item) for item in items] if isinstance(items, list) else [items]
    if kind is object:
        return _literal(value)
    try:
        return TypeAdapter(kind, config={"allow_inf_nan": False}).validate_python(_checked(_literal(value), kind))
    except (ValidationError, TypeError):
        raise BadInput(f"{argument.shown} takes {_KINDS[kind]}.") from None


def _checked(value: Any, kind: type) -> Any:
    """A flag without a value is true, which pydantic would take for the number 1."""
    if isinstance(value, bool) and kind is not bool:
        raise TypeError
    return value


def _values_after(system: System, flag: str, words: Sequence[str]) -> list[str]:
    kind, values = system.kind(flag), list[str]()
    for word in words:
        is_a_flag = _OPTION.fullmatch(word) or (system.syntax == "hydra" and _OVERRIDE.fullmatch(word))
        is_the_script = word.endswith(".py") and (kind is not str or values)
        if is_a_flag or is_the_script or (kind is bool and not _TRUTH.fullmatch(word)):
            break
        values.append(word)
        if kind not in (list, object):
            break
    return values


def _from_option(system: System, shown: str, flag: str, texts: list[str]) -> Argument:
    if texts:
        return Argument(shown, flag, texts[0] if len(texts) == 1 else texts)
    # transformers' parser gives each switch that is on by default a --no_ form.
    if not system.find(flag) and flag.startswith("no_") and system.find(flag[3:]):
        return Argument(shown, flag[3:], False)
    return Argument(shown, flag, [] if system.kind(flag) is list else True)


def _from_override(system: System, name: str, text: str) -> Iterator[Argument]:
    value = _literal(text) if text.startswith("{") and system.kind(system.canonical(name)) is not str else text
    for key, item in flatten({name: value}):
        yield Argument(key, system.canonical(key), item)


def _literal(value: Any) -> Any:
    """Read text as a number, a truth value, a list or a mapping. Other text stays as it is: YAML would change `no`."""
    if not isinstance(value, str):
        return value
    text = _unquoted(value.strip())
    if not re.fullmatch(r"[\[{].*|-?[\d.][\d._eE+-]*|true|false|True|False", text, re.DOTALL):
        return text
    try:
        # Hydra needs no space after a key's colon, and YAML does.
        return parse_yaml(re.sub(r"([{,]\s*\w+):(?![\s/])", r"\1: ", text) if text.startswith("{") else text)
    except ValueError:
        return text


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
