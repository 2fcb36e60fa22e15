"""Settings by their dotted keys."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from filterloop.config.schema import Config
from filterloop.config.section import Section


def section_of(field: FieldInfo) -> type[Section] | None:
    """The block of settings that a field holds, alone or in a list."""
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if nested := section_of(field):
            yield from _walk(nested, f"{prefix}{name}." + "NAME." * (get_origin(field.annotation) is dict))


FIELDS = dict(_walk(Config, ""))


def general(key: str) -> str:
    """With NAME in place of the name that a user has given to an arm or a suite."""
    return re.sub(r"^(evaluate\.(?:arms|suites))\.[^.]+", r"\1.NAME", key)


def is_block(key: str) -> bool:
    """Blocks are merged setting by setting. Every other value is replaced whole."""
    return key in FIELDS and section_of(FIELDS[key]) is not None and get_origin(FIELDS[key].annotation) is not list


def is_text(key: str) -> bool:
    is_variable = re.search(r"\bcompute\.(\w+\.)?env\.", key) is not None
    return (
        is_variable or key == "train.outside.command" or (key in FIELDS and FIELDS[key].annotation in (str, str | None))
    )


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested values under dotted names."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
