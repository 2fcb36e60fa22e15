"""`data.columns`: giving a file's own columns the names that are known."""

from collections.abc import Mapping
from typing import Any

from filterloop.config.task import Role
from filterloop.data.fields import ANSWER_KEYS, ID_KEYS, PROMPT_KEYS, SOURCE_KEYS, Fields, column_name
from filterloop.errors import did_you_mean

_KEYS: dict[Role, tuple[str, ...]] = {
    "prompt": PROMPT_KEYS,
    "answer": ANSWER_KEYS,
    "id": ID_KEYS,
    "source": SOURCE_KEYS,
    "image": ("images", "image"),
    "video": ("videos", "video"),
}


def roles_by_column(columns: Mapping[Role, str | None]) -> dict[str, str]:
    return {column_name(column): str(role) for role, column in columns.items() if column}


def map_columns(row: Fields, columns: Mapping[Role, str | None]) -> Fields:
    """The columns that were mapped stay too. Raises ValueError for a row that lacks one."""
    mapped = {role: find_column(row, column) for role, column in columns.items() if column is not None}
    # A column that is looked for first, or in place of an empty cell, must not win over the one that was named.
    rivals = {key for role in columns for key in _KEYS.get(role, (role,))}
    if mapped.get("prompt") is not None:
        rivals.discard("question")
    if mapped.get("answer") is not None:
        rivals -= {"ground_truth", "solution"}
    return {key: value for key, value in row.items() if column_name(key) not in rivals} | {
        str(role): value for role, value in mapped.items()
    }


def find_column(row: Fields, column: str) -> Any:
    """A dot leads into a column that holds a mapping."""
    keys = {column_name(key): key for key in row}
    if (key := column if column in row else keys.get(column_name(column))) is not None:
        return row[key]
    outer, dot, inner = column.partition(".")
    if dot and isinstance(nested := row.get(keys.get(column_name(outer), outer)), dict):
        return find_column(nested, inner)
    raise ValueError(f"it has no column {column!r}, which data.columns names. {did_you_mean(column, row)}")
