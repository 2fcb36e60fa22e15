"""Checks whether a short answer is, word for word, one of the true ones."""

import math
import re
import unicodedata
from typing import Any

from filterloop.rewards.answers.numbers import bare_number, true_number
from filterloop.rewards.answers.statements import first_sentence, may_guess, stated_answers, without_text_commands
from filterloop.rewards.answers.tags import answer_text

_WRAPPERS = ("**", "__", '""', "''", "``", "$$")
_STRAIGHT_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")
# Only a number in canonical form is compared by value. The zeros of 007 and 1.10 may mean something.
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,17})(?:\.0|\.\d{0,17}[1-9])?")

Truth = str | int | float


def true_texts(answer: object) -> list[Truth]:
    """Return a sample's acceptable answers as a list. Raise ValueError if it has none."""
    answers: list[Any] = answer if isinstance(answer, list) else [answer]
    if not answers or not all(map(_is_usable, answers)):
        raise ValueError("the answer is not a text, a number or a list of them")
    return [str(one) if isinstance(one, bool) else one for one in answers]


def _is_a_number(truth: Truth) -> bool:
    return not isinstance(truth, str) or bool(_PLAIN_NUMBER.fullmatch(truth.strip()))


def is_one_of(completion: str, truths: list[Truth], is_cut_off: bool = False) -> bool:
    """A number is compared by value, also where a table has made it text. "007" is not 7."""
    readings = [answer_text(completion)] if may_guess(completion, is_cut_off) else []
    if statement := next(stated_answers(completion, is_cut_off), None):
        readings += [statement.text] if statement.kind == "box" else [statement.text, first_sentence(statement.text)]
    return any(
        bare_number(said) == true_number(truth) if _is_a_number(truth) else said == plain_text(str(truth))
        for said in map(plain_text, readings)
        for truth in truths
    )


def plain_text(text: str) -> str:
    """Fold case, and strip repeated spaces, a closing full stop, and quotes or emphasis around the whole."""
    text = " ".join(unicodedata.normalize("NFC", without_text_commands(text)).casefold().split())
    text = text.translate(_STRAIGHT_QUOTES)
    start, end = 0, len(text)
    while end - start > 1:
        if text[end - 1] == ".":
            end -= 1
        elif end - start > 2 and text[start] + text[end - 1] in _WRAPPERS:
            start, end = start + 1, end - 1
        else:
            break
    return text[start:end].strip()


def _is_usable(answer: object) -> bool:
    if isinstance(answer, str):
        return bool(answer.strip())
    return isinstance(answer, int | float) and abs(answer) < math.inf
