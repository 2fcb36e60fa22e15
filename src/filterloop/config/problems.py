"""Pydantic's findings as sentences that name the key."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from filterloop.config.fields import FIELDS, general, section_of
from filterloop.config.schema import Config
from filterloop.errors import BadInput, did_you_mean


def validate(document: dict[str, Any], origin: str) -> Config:
    try:
        return Config.model_validate(document)
    except ValidationError as error:
        # A value that fits no member of a union is reported once per member; those belong on one line.
        problems: dict[str, list[str]] = {}
        for details in error.errors():
            key, message = _explain(details)
            problems.setdefault(key, []).append(message)
        lines = [f"{key}: {'; or '.join(messages)}" for key, messages in problems.items()]
        raise BadInput("\n  ".join([f"{origin} has settings that cannot be used:", *lines])) from None


def _explain(details: ErrorDetails) -> tuple[str, str]:
    names = [part for part in details["loc"] if isinstance(part, str)]
    if details["type"] == "extra_forbidden":
        return ".".join(names), f"no such setting. {_suggest(names)}"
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


def _suggest(names: list[str]) -> str:
    *parents, name = names
    if elsewhere := [key for key in FIELDS if key.rpartition(".")[2] == name]:
        # These blocks repeat many of the loop's names.
        for block in ("align", "evaluate"):
            elsewhere = [key for key in elsewhere if key.startswith(f"{block}.") == (block in parents)] or elsewhere
        return f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    section = section_of(FIELDS[general(".".join(parents)).removesuffix(".NAME")]) if parents else None
    return did_you_mean(name, (section or Config).model_fields)
