"""The --column option."""

from collections.abc import Sequence

from filterloop.errors import BadInput


def column_mapping(options: Sequence[str]) -> dict[str, str | None]:
    return dict(map(_role_and_column, options))


def _role_and_column(option: str) -> tuple[str, str | None]:
    role, equals, column = option.partition("=")
    if not equals:
        raise BadInput(f"--column {option!r} should look like prompt=problem.")
    return role.strip(), None if column in ("", "null") else column
