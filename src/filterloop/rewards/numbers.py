"""Reading the final number of a worked solution."""

import math
import re
from fractions import Fraction

from filterloop.rewards.statements import Statement, first_sentence, statements, without_text_commands
from filterloop.rewards.tags import answer_text

_NUMBER = re.compile(
    r"""(?P<sign>(?<![\w)])-)?(?:\\?[$€£](?P<late_sign>-)?)?
        (?<![\d.])(?P<value>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)
        (?: (?P<exponent>[eE][-+]?\d{1,3})(?!\d)
          | (?:\ (?P<numerator>\d+))?/(?P<divisor>0*[1-9]\d*+)(?!\.\d)
        )?""",
    re.VERBOSE,
)
_OPERATOR = r"(?:[-+*/\u00d7\u00f7]|\*\*|\\times|\\cdot|\\div)"
# What makes a number a piece of something else, such as the 2 of 2^5, of \sqrt{2} or of "2 or 3".
_GOES_ON = re.compile(
    rf"""\ ?(?:\^|[\u00b2\u00b3\u03c0\u221a]|\\(?:pi|sqrt|[dt]?frac)) | [xyz]\b | :\d
       | \ ?(?:{_OPERATOR}|or|to)\ ?[(\\$]*-?\d | (?:,\ ?-?\d[\d.]*+)++$""",
    re.VERBOSE,
)
_LED_UP_TO = re.compile(
    r"""(?: [\^\u221a] | \w_ | sqrt | \\(?:pm|times|cdot|div) | frac\{[^{}]*\} | \bnot | \d\ or
          | (?:[\d)}]|\b[a-z])(?:\ ?[+*/\u00d7\u00f7]|\ -(?=\ ))
        )\ ?[{(]?$""",
    re.VERBOSE,
)
_LONGEST_LEAD = 40
_CALCULATION = re.compile(rf"(?:[a-z]|(?:[\d\s.,()$^x]|{_OPERATOR})++) ?= ?")
_UNIT_WORDS = re.compile(r"(?:[^\W\d_]|[\s%/.'$*-])*")
_QUALIFIER = re.compile(r"\b(?:not|or|than|least|most)\b", re.IGNORECASE)
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("\u2212", "-"),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3})", ","),
        (r"\^ ?\{?\\circ\}?|\u00b0|\\[()\[\]!]|\\(?=[$%])", ""),
        (r"\\[ ,;:]|~", " "),
        (r"(\b(?:[mck]?m|ft|in|yd|units?|feet|inches|meters))(?:\^\{?[23]\}?|[\u00b2\u00b3])", r"\1"),
        (r"(?<=\d) ?(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
        (r"\\[dt]?frac(\d)(\d)", r"\1/\2"),
    )
]
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?: \d{3})+\.?")
_LATEX_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?!\d)")
_VERL_STRICT = re.compile(r"#### (-?[\d.,]+)")
_VERL_FLEXIBLE = re.compile(r"-?[\d.,]+")
_LONGEST_NUMBER = 400


def read_number(text: str) -> Fraction | None:
    """The number that is stated as the answer, or else the last one. None if that is a formula, or one of several."""
    for statement in statements(text):
        if statement.kind == "box":
            return _only_number(statement.text.rpartition("=")[2])
        if number := _opening_number(statement):
            return _value(number)
    numbers = list(_NUMBER.finditer(_normalised(answer_text(text))))
    return _value(numbers[-1]) if numbers else None


def true_number(answer: object) -> Fraction:
    """A sample's answer as a number. Raises ValueError if it is none."""
    if isinstance(answer, int | float) and not isinstance(answer, bool) and abs(answer) < math.inf:
        return Fraction(str(answer))
    if isinstance(answer, str):
        stated = next((statement.text for statement in statements(answer) if statement.kind != "phrase"), answer)
        if (number := _only_number(stated.rpartition("=")[2])) is not None:
            return number
    raise ValueError("the answer is not a number")


def bare_number(text: str) -> Fraction | None:
    """The value of a text that is a number and nothing else."""
    number = _NUMBER.fullmatch(_normalised(text).removesuffix("."))
    return _value(number) if number else None


def read_number_like_verl(text: str, *, strict: bool) -> str | None:
    """verl's parser, except that commas and a closing full stop are never kept."""
    found = (_VERL_STRICT if strict else _VERL_FLEXIBLE).findall(text[-300:])
    if not strict:
        found = [run for run in found if run != "."]
    return found[-1].replace(",", "").rstrip(".") if found else None


def without_separators(text: str) -> str:
    """Without the commas, plain or LaTeX, between a number's thousands."""
    return _GROUPED.sub(lambda number: number[0].replace(",", ""), _LATEX_SEPARATOR.sub(",", text))


def _opening_number(statement: Statement) -> re.Match[str] | None:
    sentence = first_sentence(_normalised(statement.text))
    while calculation := _CALCULATION.match(sentence):
        sentence = sentence[calculation.end() :]
    number = _NUMBER.match(sentence)
    # After "Answer:", a whole sentence is more likely the start of the working than its result.
    if number and statement.kind == "phrase" and len(sentence[number.end() :].split()) > 1:
        return None
    return number


def _only_number(text: str) -> Fraction | None:
    """Words may stand around it, such as its unit, but no mathematics."""
    text = _normalised(text)
    if not (number := _NUMBER.search(text)):
        return None
    around = f"{text[: number.start()]} {text[number.end() :]}"
    return _value(number) if _UNIT_WORDS.fullmatch(around) and not _QUALIFIER.search(around) else None


def _normalised(text: str) -> str:
    text = without_text_commands(text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    text = text.strip()
    return text.replace(" ", "") if _SPACED_THOUSANDS.fullmatch(text) else text


def _value(number: re.Match[str]) -> Fraction | None:
    text, (start, end) = number.string, number.span()
    if end - start > _LONGEST_NUMBER or _GOES_ON.match(text, end):
        return None
    if _LED_UP_TO.search(text, max(0, start - _LONGEST_LEAD), start):
        return None
    value, divisor = Fraction(number["value"].replace(",", "") + (number["exponent"] or "")), number["divisor"] or 1
    value = value + Fraction(int(number["numerator"]), int(divisor)) if number["numerator"] else value / int(divisor)
    return -value if number["sign"] or number["late_sign"] else value
