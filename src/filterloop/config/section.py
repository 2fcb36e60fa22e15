"""The base of every block of settings, and the marks that a setting can carry."""

from enum import Enum, auto
from typing import Any

from pydantic import BaseModel, ConfigDict


class Mark(Enum):
    UNKEYED = auto()
    """The value stays out of cache keys: it changes no result, or a digest of what it names stands in for it."""
    PATH = auto()
    """The setting names files or folders. A relative path starts at the file that holds the setting."""
    SOURCES = auto()
    """The setting names data, by a path or a URL."""
    HELD_OUT = auto()
    """The setting names data, or a count or share of rows to hold out."""
    MODEL = auto()
    """The setting names a model's folder, or a model on the Hub."""
    PROGRAM = auto()
    """The setting names a program, by its path or by its name on PATH."""
    USER_CODE = auto()
    """The setting may name code as `file.py:name`. What that code reads can outdate a stage."""
    HOOK = auto()
    """The setting may name code as `file.py:name`, on which no result depends."""
    PER_ROUND = auto()
    """This block's settings may differ from round to round."""
    WHOLE_LOOP = auto()
    """The setting is the same in every round, since a change would make one round's results unusable in the next."""


UNKEYED, PATH, SOURCES, HELD_OUT, MODEL, PROGRAM, USER_CODE, HOOK, PER_ROUND, WHOLE_LOOP = Mark


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def keyed(self) -> dict[str, Any]:
        """Return the settings that enter a cache key: all that are not marked UNKEYED.

        Defaults are left out, so that adding a setting keeps old keys valid. A field's default must therefore never
        change. To change what users get, see `defaults.py`.
        """
        values: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if UNKEYED in field.metadata or value == field.get_default(call_default_factory=True):
                continue
            if not isinstance(value, Section):
                values[name] = value
            elif (nested := value.keyed()) or field.default is None:
                values[name] = nested
        return values
