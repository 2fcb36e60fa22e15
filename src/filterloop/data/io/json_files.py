"""Reading JSON Lines and JSON lists, a row at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from filterloop.data.io.rows import LARGEST_ROW, TOO_DEEP, TOO_LARGE, Row
from filterloop.data.io.text_files import TextFile
from filterloop.errors import BadInput

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()
_READ_CHARACTERS = 1 << 20


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def is_json_list(head: list[str]) -> bool:
    """Tell a JSON list from a JSON Lines file whose first line happens to be a list."""
    first, *others = [line for line in head if line.strip()] or [""]
    return first.lstrip().startswith("[") and not (others and is_json(first))


def read_json_rows(file: TextFile, head: list[str]) -> Iterator[Row]:
    if is_json_list(head):
        return _ListReader(file).rows()
    lines = [line for line in head if line.strip()]
    # One object may be spread over many lines.
    if len(lines) > 1 and lines[0].lstrip().startswith("{") and not is_json(lines[0]):
        with suppress(ValueError, RecursionError):
            return iter([_row(1, json.loads("".join(file.head(LARGEST_ROW))))])
    return _line_rows(file)


def _line_rows(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if line is None:
            yield Row(number, {}, TOO_LARGE)
        # Files that were joined together carry a byte-order mark at each joint.
        elif line := line.strip().removeprefix("\ufeff"):
            try:
                yield _row(number, json.loads(line))
            except RecursionError:
                yield Row(number, {}, f"not valid JSON ({TOO_DEEP})")
            except ValueError as error:
                yield Row(number, {}, f"not valid JSON ({getattr(error, 'msg', error)})")


def _row(number: int, value: object) -> Row:
    return Row(number, value) if isinstance(value, dict) else Row(number, {}, "not a JSON object")


class _ListReader:
    """Hands the json module one member after another, from a window that moves over the file."""

    def __init__(self, file: TextFile) -> None:
        self._path = file.path
        self._pieces = file.pieces()
        self._window = ""
        self._place = 0
        self._lines_passed = 0

    def rows(self) -> Iterator[Row]:
        self._take("[")
        if not self._take("]"):
            for number in count(1):
                yield _row(number, self._member(number))
                if self._take("]"):
                    break
                if not self._take(","):
                    raise self._malformed("Expecting ',' or ']'", self._place)
        if self._peek():
            raise self._malformed("Text follows its end", self._place)

    def _member(self, number: int) -> object:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._place)
            except RecursionError:
                raise BadInput(f"{self._path}, row {number}: {TOO_DEEP}.") from None
            except ValueError as error:
                # No token spans lines, so more text cannot mend a fault that has a line's end after it.
                place = getattr(error, "pos", self._place)
                is_final = self._window.find("\n", place) >= 0
                if not is_final and len(self._window) - self._place > LARGEST_ROW:
                    raise BadInput(f"{self._path}, row {number}: {TOO_LARGE}, or is malformed.") from None
                if is_final or not self._extend_window():
                    raise self._malformed(getattr(error, "msg", str(error)), place) from None
            else:
                # A number at the window's edge may go on beyond it.
                if end < len(self._window) or not self._extend_window():
                    self._place = end
                    return value

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._place += found
        return found

    def _peek(self) -> str:
        """The next character that is not space, or nothing at the end of the file."""
        while True:
            if space := _SPACE.match(self._window, self._place):
                self._place = space.end()
            if self._place < len(self._window) or not self._extend_window():
                return self._window[self._place : self._place + 1]

    def _extend_window(self) -> bool:
        """Double the window, so that a large row is parsed only a few times. Return False at the end of the file."""
        held = len(self._window) - self._place
        wanted, added = max(_READ_CHARACTERS, min(held, LARGEST_ROW - held)), []
        while wanted > 0 and (piece := next(self._pieces, "")):
            added.append(piece)
            wanted -= len(piece)
        if added:
            self._lines_passed += self._window.count("\n", 0, self._place)
            self._window, self._place = "".join([self._window[self._place :], *added]), 0
        return bool(added)

    def _malformed(self, cause: str, place: int) -> BadInput:
        line = 1 + self._lines_passed + self._window.count("\n", 0, place)
        return BadInput(f"{self._path}, line {line}: this JSON list is malformed: {cause}.")
