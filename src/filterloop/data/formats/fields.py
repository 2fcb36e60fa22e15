"""Looks up a row's columns, whatever their case and spacing."""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from filterloop.records.literals import parsed

Fields = dict[str, Any]

PROMPT_KEYS = ("messages", "prompt", "question")
ANSWER_KEYS = ("answer", "ground_truth", "solution")
RESPONSE_KEYS = ("response", "completion", "output")
ID_KEYS = ("id", "qid")
SOURCE_KEYS = ("data_source", "source")

MEDIA_KEYS = {"image": ("images", "image"), "video": ("videos", "video")}
_STEP = re.compile(r"""\[(-?\d+)\]|\[["']?([^\]]*?)["']?\]|\.?([^.\[]+)""")


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """Normalise a heading: `Ground Truth` becomes `ground_truth`."""
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def find_key(row: Fields, names: tuple[str, ...]) -> str | None:
    """Return the row's key for the first name that has a value. A blank value is the last resort."""
    # If a row has both `Answer` and `answer`, the exact spelling wins.
    spelled = {column_name(key): key for key, value in row.items() if value is not None}
    spelled |= {name: name for name in names if row.get(name) is not None}
    return min((spelled[name] for name in names if name in spelled), key=lambda key: is_blank(row[key]), default=None)


def is_blank(value: Any) -> bool:
    """NaN is blank too, since pandas writes it for a missing value."""
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))


def get_field(row: Fields, names: tuple[str, ...]) -> Any:
    key = find_key(row, names)
    return None if key is None else row[key]


def has_column(row: Fields, names: tuple[str, ...]) -> bool:
    """A column counts even if its value is None."""
    return any(column_name(key) in names for key in row)


def value_at(row: Fields, path: str) -> Any:
    """Return the value at a path such as `extra_info.tests[0]`, or None. A heading equal to the path wins."""
    if (key := path if path in row else find_key(row, (column_name(path),))) is not None:
        return row[key]
    value: Any = row
    for index, *names in _STEP.findall(path):
        value, name = parsed(value), "".join(names) or index
        if isinstance(value, dict):
            value = value[name] if name in value else get_field(value, (column_name(name),))
        elif isinstance(value, list) and index and -len(value) <= int(index) < len(value):
            value = value[int(index)]
        else:
            return None
    return value


@lru_cache(maxsize=1024)
def first_column(path: str) -> str:
    """The name of the column at which a path starts."""
    return column_name(re.split(r"[.\[]", path)[0])


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each leaf of a nested value. Tuples become lists, and keys become strings."""
    if isinstance(value, dict):
        return {str(name): map_leaves(item, change) for name, item in value.items()}
    return [map_leaves(item, change) for item in value] if isinstance(value, list | tuple) else change(value)


def is_plain(leaf: Any) -> bool:
    """Whether the value is a JSON scalar or bytes."""
    return leaf is None or isinstance(leaf, str | int | float | bytes)
