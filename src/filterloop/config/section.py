"""The base of every block of settings, and the marks that a setting can carry."""

from enum import Enum, auto
from typing import Any

from pydantic import BaseModel, ConfigDict


class Mark(Enum):
    UNKEYED = auto()
    """Its value stays out of cache keys: it changes no result, or a digest of what it names stands in for it."""


UNKEYED = Mark.UNKEYED


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def keyed(self) -> dict[str, Any]:
        """The settings that enter a cache key: all that are not marked UNKEYED.

        Defaults are left out, so that adding a setting keeps old keys valid. A default must therefore never change.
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
