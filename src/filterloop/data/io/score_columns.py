"""Reads scores from a data file: from a column beside the samples, or by id, as `filterloop score` writes them."""

import math
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filterloop.data.formats.builtin import number_of, score_of
from filterloop.data.formats.fields import Fields, column_name, get_field
from filterloop.data.formats.layouts import find_column
from filterloop.data.io.cells import number_in_cell, read_cells
from filterloop.data.io.data_files import DataFile
from filterloop.data.io.rows import Row
from filterloop.errors import BadInput, did_you_mean

DIFFICULTY = "difficulty"
USUAL_COLUMNS = (DIFFICULTY, "prior_score")


def whole_rows(file: DataFile) -> Iterator[Row]:
    """Raise BadInput for an unreadable row, which would otherwise vanish from the file that replaces this one."""
    for row in file.rows():
        if row.problem:
            raise BadInput(f"{file.path}, row {row.number}: {row.problem}.")
        yield row


def scores_in_column(file: DataFile, named: str | None) -> tuple[str | None, dict[int, float]]:
    """Return the score column's name, if there is one, and the scores by row number. A missing score is NaN."""
    found: dict[str, dict[int, Any]] = {column: {} for column in ([named] if named else USUAL_COLUMNS)}
    numbers, keys = [], set[str]()
    for row in whole_rows(file):
        numbers.append(row.number)
        keys.update(map(column_name, row.fields))
        for column, values in found.items():
            if (value := _value(row.fields, column)) is not None:
                values[row.number] = value
    if not numbers:
        raise BadInput(f"{file.path} has no rows.")
    if not (chosen := next((column for column, values in found.items() if values), None)):
        if named:
            raise BadInput(f"{file.path} has no row with a value in {named!r}. {did_you_mean(named, keys - {named})}")
        return None, dict.fromkeys(numbers, math.nan)
    return chosen, {number: _score(file, number, chosen, found[chosen].get(number)) for number in numbers}


def scores_by_id(path: Path) -> list[Fields]:
    """Return rows with an `id` and a `score`. Their other columns are kept for a user's filter policy."""
    file, rows = DataFile(path, ["score"]), dict[str, Fields]()
    for row in whole_rows(file):
        fields = {column_name(key): value for key, value in row.fields.items()}
        if (given := get_field(fields, ("id",))) is None or "score" not in fields:
            raise BadInput(f"{path}, row {row.number}: it needs an id and a score, as `filterloop score --out` writes.")
        if (name := str(given).strip() if file.header else str(given)) in rows:
            raise BadInput(f"{path}, row {row.number}: the id {name!r} has a score already.")
        rows[name] = fields | {"id": name, "score": _score(file, row.number, "score", fields["score"])}
    if not rows:
        raise BadInput(f"{path} has no rows.")
    return list(rows.values())


def _value(fields: Fields, column: str) -> Any:
    if "." not in column:
        return next((value for key, value in fields.items() if column_name(key) == column_name(column)), None)
    try:
        # A table holds a mapping as text.
        texts = {key: value for key, value in fields.items() if isinstance(value, str) and value.startswith("{")}
        return find_column(fields | read_cells(texts, {}, reads_spans=False), column)
    except ValueError:
        return None


def _score(file: DataFile, number: int, column: str, value: Any) -> float:
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).strip()
        try:
            value = number_in_cell(DIFFICULTY, text.removesuffix("%"))
        except ValueError:
            raise BadInput(f"{file.path}, row {number}: write its {column} {value!r} with a decimal point.") from None
        # A difficulty is in percent already.
        if text.endswith("%") and column_name(column) != DIFFICULTY and isinstance(value, int | float):
            value /= 100
    if column_name(column) == DIFFICULTY:
        return score_of(value)
    # A column on another scale would otherwise leave just its zeros and ones.
    if (score := number_of(value)) < 0 or score > 1:
        raise BadInput(f"{file.path}, row {number}: its {column} is {value}, but a score runs from 0 to 1.")
    return score
