"""Whether a solution ends in the true number, formula, set, interval or matrix."""

import math
import re
from decimal import Decimal

from filterloop.rewards.numbers import bare_number, read_number
from filterloop.rewards.statements import first_sentence, statements, without_text_commands
from filterloop.rewards.tags import answer_text

_LONGEST = 1000
# As in Markdown, "$5 and $6" holds no formula.
_DELIMITED = re.compile(
    rf"\$\$([^$]+)\$\$|(?<!\\)\$(?!\s)([^$\n]+)(?<![\s\\])\$(?!\d)|\\[(\[](.{{1,{_LONGEST}}}?)\\[)\]]", re.DOTALL
)
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|^\*\*|\*\*(?=\.?$)")
_COMMAND = re.compile(
    r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+|\b(?:sqrt|sin|cos|tan|log|ln|pi)\b"
)
_PROSE = re.compile(r"[^\W\d_]{3}|\b(?:is|so|or|to|of|it|we)\b|\n", re.IGNORECASE)
_WORDS = re.compile(r"[^\W\d_]{2}(?:[^\W\d_]|[ '-])*")
_POWER = r"(?:\^\{?[23]\}?)?"
_TEXT_UNIT = re.compile(rf"(?<=[\w}})])(?:\s|\\[ ,;!]|~)*+\\(?:text|mbox|mathrm)\s*\{{([a-zA-Z /.]+)\}}{_POWER}$")
_PLAIN_UNIT = re.compile(rf"(?<=[\d}}]) ((?:[a-zA-Z]{{2,}}|[mgshlL])(?:[ /][a-zA-Z]+)*){_POWER}$")
_NO_UNIT = re.compile(r"\b(?:not|or|than|least|most|pi|[ie])\b|\b[ap]\.?m\b", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d(?![\d:])")
_IN_A_BASE = re.compile(r"\d_\{?\d")
_NUMBERS_SIDE_BY_SIDE = re.compile(r"[\d.]+(?: +[\d.]+)+")
_LAYOUT = re.compile(r"\\[ ,;!]|[\s{}.~]")


def true_mathematics(answer: object) -> str:
    """A sample's answer as a formula, which a whole solution may state. Raises ValueError if it has none."""
    if isinstance(answer, int | float) and not isinstance(answer, bool) and abs(answer) < math.inf:
        return f"{Decimal(str(answer)):f}"
    if isinstance(answer, str):
        stated = next((statement.text for statement in statements(answer) if statement.kind != "phrase"), answer)
        if (formula := _tidied(stated)).strip("#") and formula != "\\boxed{}":
            return formula
    raise ValueError("the answer is not a number or a formula")


def is_solved(completion: str, truth: str) -> bool:
    statement = next(statements(completion), None)
    if statement and statement.kind == "box":
        return _are_equal(statement.text, truth)
    said = first_sentence(statement.text) if statement else answer_text(completion).strip()
    is_prose = _PROSE.search(_COMMAND.sub("", said))
    # A lone $ or \[ opens a formula that is on the next line.
    if not is_prose and _tidied(said):
        return _are_equal(said, truth)
    true_value = bare_number(_without_unit(truth, plain=True))
    if true_value is not None and (value := read_number(completion)) is not None:
        return value == true_value
    if statement and (first := _DELIMITED.match(said)) and not said[first.end() :].startswith((" or ", " and ", ",")):
        return _are_equal(first[0], truth)
    if statement and is_prose:
        return _are_equal(said, truth)
    formulas = [formula[0] for formula in _DELIMITED.finditer(answer_text(completion))]
    return _are_equal(formulas[-1] if formulas else said, truth)


def _are_equal(given: str, truth: str) -> bool:
    given = _tidied(given)
    if not given or len(given) > max(_LONGEST, 2 * len(truth)):
        return False
    if given == truth:
        return True
    # As mathematics, "east" would equal "seat", 4:30 would equal 2:15, and the base of 101_2 would be lost.
    texts = [without_text_commands(text).strip() for text in (given, truth)]
    is_a_word = _WORDS.fullmatch(texts[1]) and (truth != texts[1] or _PROSE.search(truth) or truth.lower() == "no")
    if is_a_word or all(map(_TIME_OF_DAY.match, texts)) or all(map(_IN_A_BASE.search, texts)):
        return _LAYOUT.sub("", texts[0]).casefold() == _LAYOUT.sub("", texts[1]).casefold()
    truth = _without_unit(truth, plain=False)
    has_unknowns = any(map(str.isalpha, _COMMAND.sub("", truth)))
    given = _without_unit(given, plain=not has_unknowns)
    value, true_value = bare_number(given), bare_number(truth)
    if value is not None and true_value is not None:
        return value == true_value
    if value is None and _NUMBERS_SIDE_BY_SIDE.fullmatch(given):
        return False  # math-verify would add them up

    from filterloop.rewards.symbolic import are_equivalent

    return are_equivalent(given, truth)


def _tidied(formula: str) -> str:
    return " ".join(_DELIMITER.sub("", formula.strip()).split()).removesuffix(".").strip()


def _without_unit(formula: str, *, plain: bool) -> str:
    """With `plain`, words outside \\text count as a unit too, and not as a product of unknowns."""
    unit = _TEXT_UNIT.search(formula) or (_PLAIN_UNIT.search(formula) if plain else None)
    return formula[: unit.start()] if unit and not _NO_UNIT.search(unit[1]) else formula
