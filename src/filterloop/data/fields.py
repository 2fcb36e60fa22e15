"""A row's columns, which are found whatever their case and spacing."""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

Fields = dict[str, Any]

PROMPT_KEYS = ("messages", "prompt", "question")
ANSWER_KEYS = ("answer", "ground_truth", "solution")
ID_KEYS = ("id", "qid")
SOURCE_KEYS = ("data_source", "source")


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """`Ground Truth` is `ground_truth`."""
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def find_key(row: Fields, names: tuple[str, ...]) -> str | None:
    """The first of these keys that has a value. One that is blank counts only if no other does."""
    # Of `Answer` and `answer`, the exact one wins.
    spelled = {column_name(key): key for key, value in row.items() if value is not None}
    spelled |= {name: name for name in names if row.get(name) is not None}
    return min((spelled[name] for name in names if name in spelled), key=lambda key: is_blank(row[key]), default=None)


def is_blank(value: Any) -> bool:
    """pandas writes NaN for what is missing."""
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))


def get_field(row: Fields, names: tuple[str, ...]) -> Any:
    key = find_key(row, names)
    return None if key is None else row[key]


def has_column(row: Fields, names: tuple[str, ...]) -> bool:
    """Even without a value."""
    return any(column_name(key) in names for key in row)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy in JSON's shapes, with each value that holds no others changed."""
    if isinstance(value, dict):
        return {str(name): map_leaves(item, change) for name, item in value.items()}
    return [map_leaves(item, change) for item in value] if isinstance(value, list | tuple) else change(value)


def is_plain(leaf: Any) -> bool:
    """JSON's types, and bytes."""
    return leaf is None or isinstance(leaf, str | int | float | bytes)
