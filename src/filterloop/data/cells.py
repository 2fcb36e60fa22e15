"""What the text in a table's cell stands for. Nothing is guessed from its looks alone, so `007` and `NA` stay text."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from filterloop.config.task import RewardPart
from filterloop.data.fields import ANSWER_KEYS, ID_KEYS, SOURCE_KEYS, Fields
from filterloop.plugins import is_reference

_NUMBER_COLUMNS = ("duration", "video_start", "video_end", "start", "end", "prior_score", "difficulty")
_NUMBER = re.compile(r"[-+]?(\d{1,18}([.,]\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}(?:(,)\d{3}\.|(\.)\d{3},|(\s)\d{3}[.,]?)\d*")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""", re.IGNORECASE)
_OPTION = re.compile(r"a\d")
_LONGEST_LITERAL = 1 << 20


def may_grade_spans(parts: Iterable[RewardPart]) -> bool:
    """To the other built-in rewards, `[2, 5]` in a cell is text, such as an interval."""
    return any(is_reference(part.name) or part.name.startswith("iou") for part in parts)


def read_cells(cells: Fields, roles: dict[str, str], *, reads_spans: bool) -> Fields:
    """`roles` has the usual name of each column that `data.columns` maps. Raises ValueError for an unclear cell."""
    return {name: text and _value(roles.get(name, name), text, reads_spans) for name, text in cells.items()}


def is_a_list_of_texts(cell: Any) -> bool:
    value = _structure(cell) if isinstance(cell, str) else None
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _value(column: str, text: str, reads_spans: bool) -> Any:
    if column in ("messages", "prompt", "question", "completion"):
        if not (_STARTS_AS_MESSAGES.match(text) or (column == "messages" and text.lstrip().startswith("["))):
            return text
        if (messages := _structure(text)) is None:
            raise ValueError(f"its {column} cell starts as a list of messages, but is not valid JSON")
        return messages
    text = text.strip()
    if column in _NUMBER_COLUMNS:
        grouped = _GROUPED.fullmatch(text)
        digits = text.replace("".join(grouped.groups("")), "") if grouped else text
        return _number(column, digits) if _NUMBER.fullmatch(digits) else text
    if column in (*ID_KEYS, *SOURCE_KEYS, "sentence") or _OPTION.fullmatch(column):
        return text
    value = _structure(text)
    return text if value is None or (column in ANSWER_KEYS and not (reads_spans and _is_span(value))) else value


def _number(column: str, text: str) -> int | float:
    if _MAY_BE_THOUSANDS.fullmatch(text):
        raise ValueError(f"the comma in its {column} may mark decimals or thousands; write 1.234 or 1234")
    return int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))


def _is_span(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(type(end) in (int, float) for end in value)


def _structure(text: str) -> Any:
    """A list or mapping, in JSON or as pandas writes one. None for other text."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > _LONGEST_LITERAL:
        return None
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Python joins neighbours that have no comma between them, as in NumPy's ['a' 'b'], which does not come back.
        if repr(value := ast.literal_eval(text)) == text:
            return json.loads(json.dumps(value))
    return None
