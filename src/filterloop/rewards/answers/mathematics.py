"""Checks whether a solution ends in the true number, formula, set, interval or matrix."""

import math
import re
from decimal import Decimal
from fractions import Fraction

from filterloop.rewards.answers.numbers import SCALE_WORD, bare_number, read_number
from filterloop.rewards.answers.statements import first_sentence, may_guess, stated_answers, without_text_commands
from filterloop.rewards.answers.tags import answer_text, last_box

LONGEST = 1000
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|^\*\*|\*\*(?=\.?$)|`|\\(?:text)?color\{\w+\}|^\u2248")
_SUPERSCRIPTS = str.maketrans("\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b", "0123456789-")
_POWERS = re.compile(
    r"[\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207b]+|(?<=[\w)]) ?\*\* ?(-?(?:\d[\d.]*|[a-z]\b)|(?=\())"
)
_ROOT = re.compile(r"\u221a ?(?:(\d+(?:\.\d+)?|[a-z])|\(([^()]*)\))")
_POWER = r"(?:\^\{?-?[1-4]\}?)?"
SPACE = r"(?:\s|\\[ ,;:!]|~)"
_TEXT_UNIT = re.compile(
    rf"(?<=[\w}})])((?:(?:{SPACE}|/|\\cdot)*+\\(?:text\w*|mbox|mathrm)\s*\{{[a-zA-Z /.~]+{_POWER}\}}{_POWER})++)$"
)
# Two letters, as in "2 ab", are a product unless they are a known unit.
_UNIT = r"(?:[a-zA-Z]{3,}|[ckm]m|[km]g|m[lLis]|ft|in|yd|lb|oz|hr|sq|cu|nm|Hz|eV|Pa|k[JNW])\b"
_ANY_UNIT = rf"(?:{_UNIT}|[mgshlLJKNVW])(?:[ /][a-zA-Z]+)*"
_AFTER_A_VALUE = r"(?:(?<=[\d}])|(?<=\\pi))"
_IN_BRACKETS = rf" \((?:{_ANY_UNIT}\.?{_POWER}|[a-zA-Z' -]*[a-z]{{4}}[a-z' ]*|\u00b0[CF]?|)\)"
_SET_APART = rf"(?:(?:(?: ?\\[ ,;:]|~)++ ?{_ANY_UNIT}|[ck]m|kg){_POWER}|{_IN_BRACKETS})"
UNIT_IN_WORDS = re.compile(rf"{_AFTER_A_VALUE}( {_UNIT}(?:[ /][a-zA-Z]+)*{_POWER}|{_SET_APART})$")
PLAIN_UNIT = re.compile(rf"{_AFTER_A_VALUE}( {_ANY_UNIT}{_POWER}|{_SET_APART})$")
_NO_UNIT = re.compile(
    r"\b(?:not|or|than|least|most|squared|cubed|pi|sin|cos|tan|log|sqrt|abc|xyz|[ie])\b|\b[ap]\.?m\b", re.IGNORECASE
)
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"{SPACE}*+(?:\\?%|\\text\{{ ?(?:\\?%|percent)\}}|\bpercent\b)", r"\\%"),
        (r"\\(?:text|math)(?:bf|rm)? ?\{ ?\(?(-?[\d.]+)\)? ?\}", r"{\1}"),
        (r"^\{(-?[\d.]+)\}|^\((\d+)\)$", r"\1\2"),
        (r"(?<=[a-zA-Z])_(\w)(?!\w)", r"_{\1}"),
        # A set such as {x | x > 2} is its condition.
        (
            r"^(?:\\left)?\\\{ ?[a-z](?: ?\\in ?\\mathbb ?\{?R\}?)?(?:\\[,;]| )*+(?:\\mid(?:dle\|)?|[|:])"
            r"(?:\\[,;]| )*+(.+?)(?:\\right)?\\\}$",
            r"\1",
        ),
    )
]

# As in Markdown, "$5 and $6" holds no formula.
_DELIMITED = re.compile(
    rf"\$\$([^$]+)\$\$|(?<!\\)\$(?!\d[^$\\]*\s\$)([^$\n]+)(?<!\\)\$(?!\d)|\\[(\[](.{{1,{LONGEST}}}?)\\[)\]]", re.DOTALL
)
_COMMAND = re.compile(
    r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+|\b(?:sqrt|sin|cos|tan|log|ln|pi)\b"
)
_PROSE = re.compile(r"[^\W\d_]{3}|\b(?:is|so|or|to|of|it|we)\b|\n", re.IGNORECASE)
_WORDS = re.compile(r"[^\W\d_]{2}(?:[^\W\d_]|[ '-])*")
_DIRECTION = re.compile(r"(?<![\\a-z])(?:north|south|east|west|left|right|up|down|(?:counter|anti)?-?clockwise)")
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d(?![\d:])")
_IN_A_BASE = re.compile(r"\d_\{?\d")
_NUMBERS_SIDE_BY_SIDE = re.compile(r"[\d.]+(?: +[\d.]+)+")
_LAYOUT = re.compile(r"\\[ ,;!]|[\s{}.~]")
_OPTION = re.compile(rf"\(([A-E])\)(?:{SPACE}|\\q?quad)*+(?!.*\([A-E]\)|[,(^]|and|or)(.+)")
_E_NOTATION = re.compile(r"(?<=[\d.])[eE]\+?(-?\d+)(?![\d.])")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")
_LONGEST_PHRASE = 6
_CLOSING_VALUE = re.compile(
    r"(?:\b(?:is|are|was|be|at|get|gets|gives|obtain|equals|has|have|find|therefore|total of|equal to)|=) "
    r"(\$[^$]+\$|\\\(.+?\\\)|\\?\$?-?\d[\d,./]*(?<![,.])%?)(?: (?!or\b)[a-z]+){0,2}\.?$"
)


def is_solved(completion: str, truth: str, is_cut_off: bool = False) -> bool:
    statement = next(stated_answers(completion, is_cut_off), None)
    if not (statement or may_guess(completion, is_cut_off)):
        return False
    if statement and statement.kind == "box":
        return _are_equal(statement.text, truth)
    said = first_sentence(statement.text) if statement else answer_text(completion).strip()
    is_prose = _PROSE.search(_COMMAND.sub("", said))
    true_value = bare_number(without_unit(truth, PLAIN_UNIT).removesuffix("\\%"))
    is_working = statement and statement.may_start_reasoning and "=" in said and true_value is not None
    # A lone $ or \[ opens a formula that is on the next line.
    if not (is_prose or is_working) and tidied(said):
        return _are_equal(said, truth)
    if true_value is not None and (value := read_number(completion, is_cut_off)) is not None:
        return value == true_value
    if statement and (first := _DELIMITED.match(said)) and not said[first.end() :].startswith((" or ", " and ", ",")):
        return _are_equal(first[0], truth)
    if statement and is_prose:
        return _are_equal(said, truth)
    formulas = [formula[0] for formula in _DELIMITED.finditer(answer_text(completion))]
    return may_guess(completion, is_cut_off) and _are_equal(formulas[-1] if formulas else said, truth)


def true_mathematics(answer: object) -> str:
    """A sample's answer as a formula, which a whole solution may state. Raise ValueError if it has none."""
    if isinstance(answer, int | float) and not isinstance(answer, bool) and abs(answer) < math.inf:
        return f"{Decimal(str(answer)):f}"
    if isinstance(answer, str) and (formula := tidied(_final_value(answer))).strip("#") and formula != "\\boxed{}":
        if last_box(f"\\boxed{{{formula}}}") != formula:
            raise ValueError("the answer's braces do not pair up")
        return formula
    raise ValueError("the answer is not a number or a formula")


def _final_value(answer: str) -> str:
    """A short phrase, such as "all even numbers", is a value. A worked solution must state one, or end in one."""
    if stated := next(stated_answers(answer), None):
        if stated.kind != "phrase":
            return stated.text
        if not _is_a_solution(said := first_sentence(stated.text)) and tidied(said):
            return said
    if not _is_a_solution(answer := answer_text(answer).strip()):
        return answer
    if closing := _CLOSING_VALUE.search(answer[-LONGEST:]):
        return closing[1]
    raise ValueError("the answer is prose without a final value")


def _is_a_solution(text: str) -> bool:
    words = len(_WORD.findall(_COMMAND.sub("", _DELIMITED.sub("", text))))
    return words > _LONGEST_PHRASE or (words > 1 and text.endswith(".") and bool(_CLOSING_VALUE.search(text)))


def _are_equal(given: str, truth: str) -> bool:
    given = tidied(given)
    if not given or len(given) > max(LONGEST, 2 * len(truth)):
        return False
    if given in (truth, tidied(truth)):
        return True
    if any(labelled := [_OPTION.fullmatch(without_text_commands(text).strip()) for text in (given, truth)]):
        return _are_one_option(
            *(one.groups() if one else _alone(text) for one, text in zip(labelled, (given, truth), strict=True))
        )
    # As mathematics, "east" would equal "seat", 4:30 would equal 2:15, and the base of 101_2 would be lost.
    texts = [without_text_commands(text).strip() for text in (given, truth)]
    is_a_word = _WORDS.fullmatch(texts[1]) and (truth != texts[1] or _PROSE.search(truth) or truth.lower() == "no")
    if is_a_word or all(map(_TIME_OF_DAY.match, texts)) or all(map(_IN_A_BASE.search, texts)):
        return _LAYOUT.sub("", texts[0]).casefold() == _LAYOUT.sub("", texts[1]).casefold()
    directions = [_DIRECTION.findall(text.lower()) for text in texts]
    if all(directions) and directions[0] != directions[1]:  # Directions would be dropped as units.
        return False
    as_written = given, truth
    truth = without_unit(truth, UNIT_IN_WORDS)
    has_unknowns = any(map(str.isalpha, SCALE_WORD.sub("", _COMMAND.sub("", _E_NOTATION.sub("", truth)))))
    given = without_unit(given, UNIT_IN_WORDS if has_unknowns else PLAIN_UNIT)
    value, true_value = (bare_number(text.removesuffix("\\%")) for text in (given, truth))
    if value is not None and true_value is not None:
        is_percent, is_true_percent = given.endswith("%"), truth.endswith("%")
        return true_value in (value, value * Fraction(100) ** (is_true_percent - is_percent))
    if value is None and _NUMBERS_SIDE_BY_SIDE.fullmatch(given):
        return False  # math-verify would add them up

    from filterloop.rewards.answers.symbolic import are_equivalent

    # The m of "2\,m" may be an unknown after all, and the e of "2e-1" Euler's number.
    given, truth = (_E_NOTATION.sub(r"\\times 10^{\1}", text) for text in (given, truth))
    return any(are_equivalent(*pair) for pair in dict.fromkeys([(given, truth), as_written]))


def _alone(text: str) -> tuple[str, str]:
    """Return (letter, value) for a text that is only one of the two. The other is empty."""
    letter = without_text_commands(text).strip("() ")
    return (letter, "") if re.fullmatch("[A-E]", letter) else ("", text)


def _are_one_option(given: tuple[str, ...], truth: tuple[str, ...]) -> bool:
    """Compare answers such as "(C) 18". Each has a letter, a value or both, and the parts they share must agree."""
    if given[0] and truth[0] and given[0] != truth[0]:
        return False
    return not (given[1] and truth[1]) or _are_equal(given[1], tidied(truth[1]))


def tidied(formula: str) -> str:
    formula = " ".join(_DELIMITER.sub("", formula.strip()).split()).removesuffix(".").strip()
    for pattern, replacement in _SPELLINGS if len(formula) <= LONGEST else ():
        formula = pattern.sub(replacement, formula)
    return _ROOT.sub(lambda root: f"\\sqrt{{{root[1] or root[2]}}}", _POWERS.sub(_latex_power, formula))


def _latex_power(power: re.Match[str]) -> str:
    exponent = power[0].translate(_SUPERSCRIPTS) if power[1] is None else power[1]
    return f"^{{{exponent}}}" if exponent else "^"


def without_unit(formula: str, plain: re.Pattern[str]) -> str:
    """Strip a trailing unit, but keep a scale such as "million". `plain` matches the units outside \\text."""
    if not (unit := _TEXT_UNIT.search(formula) or plain.search(formula)) or _NO_UNIT.search(unit[1]):
        return formula
    scale = SCALE_WORD.search(unit[1])
    return formula[: unit.start()] + (f" {scale[1]}" if scale else "")
