"""Looking up a row's columns, whatever their case and padding."""

from typing import Any

Fields = dict[str, Any]


def find_key(row: Fields, names: tuple[str, ...]) -> str | None:
    """The first of these keys that has a value."""
    spelled = {key.strip().lower(): key for key, value in row.items() if value is not None}
    return next((spelled[name] for name in names if name in spelled), None)


def get_field(row: Fields, names: tuple[str, ...]) -> Any:
    key = find_key(row, names)
    return None if key is None else row[key]


def has_column(row: Fields, names: tuple[str, ...]) -> bool:
    """Even without a value."""
    return any(key.strip().lower() in names for key in row)
