"""Lists and mappings that a file holds as text."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from string import ascii_uppercase
from typing import Any

_LONGEST_LITERAL = 1 << 20
# `datasets` and pandas write a list into a CSV file as NumPy prints it: without commas, and perhaps as array(…).
_NUMPY = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d}\]])(?P<gap>\s++(?=[-\d'"{\[]))?|\barray(?=\()|,\s*+dtype=\w+"""
)


def parsed(value: Any) -> Any:
    """Files often hold a list or a mapping as text, also as NumPy prints it. Any other value stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if (structure := structure_in(value)) is None and len(value) <= _LONGEST_LITERAL:
        with _if_it_is_a_literal():
            return json.loads(json.dumps(ast.literal_eval(_NUMPY.sub(_as_python, value.strip()))))
    return value if structure is None else structure


def _as_python(found: re.Match[str]) -> str:
    return found["item"] + ("," if found["gap"] else "") if found["item"] else ""


@contextmanager
def _if_it_is_a_literal() -> Iterator[None]:
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def structure_in(text: str) -> Any:
    """A list or mapping, in JSON or as pandas writes one. None for other text."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > _LONGEST_LITERAL:
        return None
    with _if_it_is_a_literal():
        # Python joins neighbours that have no comma between them, as in NumPy's ['a' 'b'], which does not come back.
        if repr(value := ast.literal_eval(text)) == text:
            return json.loads(json.dumps(value))
    return None


# MERGED: The options of a multiple-choice question as a column holds them, for the prompt and for the grader.
_LABEL = re.compile(r"(?:^|(?<=[\s,;]))\(?([A-Za-z](?= ?[.):])|\d\d?(?=\)|[.:]\s)) ?[.):]")
_LETTERS = list(ascii_uppercase)
_NUMBERS = [str(number) for number in range(1, 100)]


def labelled_options(value: Any) -> list[tuple[str | None, str]]:
    """Each option's own label, if it has one, and its text. Empty if the value is no list of options."""
    value = parsed(value)
    if isinstance(value, dict):
        named = {str(key).upper(): item for key, item in value.items() if item is not None}
        texts, labels = named.get("TEXT"), named.get("LABEL")
        if not isinstance(texts, list):
            labels = [label for label in (_LETTERS if "A" in named else ["0", *_NUMBERS]) if label in named]
            texts = [named[label] for label in labels]
        labels = labels if isinstance(labels, list) and len(labels) == len(texts) else [None] * len(texts)
        value = [{"label": label, "text": text} for label, text in zip(labels, texts, strict=True)]
    if isinstance(value, str):
        value = _split_at_labels(value.strip()) or (
            [] if value.lstrip().startswith("[") else value.strip().splitlines()
        )
    items = [one if isinstance(one, dict) else {"text": one} for one in value] if isinstance(value, list) else []
    if len(items) < 2 or not all(isinstance(item.get("text"), str | int | float) for item in items):
        return []
    texts = [str(item["text"]).strip() for item in items]
    found = [label for text in texts if (label := _LABEL.match(text))]
    if [label[1].upper() for label in found] in (_LETTERS[: len(texts)], _NUMBERS[: len(texts)]):
        return [(label[1].upper(), label.string[label.end() :].strip()) for label in found]
    return [
        (None if (own := one.get("label")) is None else str(own), text) for one, text in zip(items, texts, strict=True)
    ]


def option_texts(value: Any) -> list[str]:
    return [text for _, text in labelled_options(value)]


def lettered(options: list[str]) -> str:
    """A line for each. A list that is longer than the alphabet has dashes instead."""
    labels = [f"{letter}." for letter in _LETTERS] if len(options) <= len(_LETTERS) else ["-"] * len(options)
    return "\n".join(f"{label} {option}" for label, option in zip(labels, options, strict=False))


def _split_at_labels(text: str) -> list[str]:
    """As in "A) oak B) tin". A later label has the form of the first, so that "set B." in an option ends nothing."""
    if not (first := _LABEL.match(text)) or first[1] not in "Aa1":
        return []
    starts = [0]
    for label in _LABEL.finditer(text, first.end()):
        if label[0] == first[0].replace(first[1], chr(ord(first[1]) + len(starts))):
            starts.append(label.start())
    return [text[start:end].rstrip(" ,;") for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
