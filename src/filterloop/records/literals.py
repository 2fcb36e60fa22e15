"""Parses the lists and mappings that a file holds as text."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_LONGEST_LITERAL = 1 << 20
# `datasets` and pandas write a list into a CSV file as NumPy prints it: without commas, and perhaps as array(…).
_NUMPY = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d}\]])(?P<gap>\s++(?=[-\d'"{\[]))?|\barray(?=\()|,\s*+dtype=\w+"""
)


def parsed(value: Any) -> Any:
    """Parse a list or a mapping that is held as text, also in NumPy's style. Any other value is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if (structure := structure_in(value)) is None and len(value) <= _LONGEST_LITERAL:
        with _if_it_is_a_literal():
            return json.loads(json.dumps(ast.literal_eval(_NUMPY.sub(_as_python, value.strip()))))
    return value if structure is None else structure


def structure_in(text: str) -> Any:
    """Parse a list or a mapping, in JSON or as pandas writes one. Other text gives None."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > _LONGEST_LITERAL:
        return None
    with _if_it_is_a_literal():
        # Python joins adjacent strings, as in NumPy's ['a' 'b'], so the value must print as the text did.
        if repr(value := ast.literal_eval(text)) == text:
            return json.loads(json.dumps(value))
    return None


def _as_python(found: re.Match[str]) -> str:
    return found["item"] + ("," if found["gap"] else "") if found["item"] else ""


@contextmanager
def _if_it_is_a_literal() -> Iterator[None]:
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
