"""Reading the final number of a worked solution."""

import re
from fractions import Fraction

from filterloop.rewards.tags import answer_text, last_box

_NUMBER = re.compile(
    r"""(?P<sign>(?<![\w)])-)?\\?[$€£]?
        (?<![\d.])(?P<value>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)
        (?:/(?P<divisor>0*[1-9]\d*))?""",
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?!\d)")
_VERL_STRICT = re.compile(r"#### (-?[\d.,]+)")
_VERL_FLEXIBLE = re.compile(r"-?[\d.,]+")
_LONGEST_NUMBER = 400


def read_number(text: str) -> Fraction | None:
    """The number on the last #### line, else in the last box, else the last one of the answer."""
    answer = _normalised(answer_text(text))
    # "#### Step 2" is a Markdown heading, so the number has to come first.
    for marked in reversed(answer.split("####")[1:]):
        if match := _NUMBER.match(marked.lstrip(" \t\r\n*:#")):
            return _value(match)
    if (box := last_box(answer)) is not None:
        numbers = list(_NUMBER.finditer(box.rpartition("=")[2]))
        return _value(numbers[0]) if len(numbers) == 1 else None
    numbers = list(_NUMBER.finditer(answer))
    return _value(numbers[-1]) if numbers else None


def true_number(answer: object) -> Fraction:
    """A sample's answer as a number. Raises ValueError if it is none."""
    if type(answer) in (int, float):
        return Fraction(str(answer))
    text = _normalised(answer.rpartition("####")[2]) if isinstance(answer, str) else ""
    numbers = list(_NUMBER.finditer(text))
    if len(numbers) != 1 or (value := _value(numbers[0])) is None:
        raise ValueError("the answer is not a number")
    return value


def read_number_like_verl(text: str, *, strict: bool) -> str | None:
    """verl's parser, except that commas and a closing full stop are never kept."""
    found = (_VERL_STRICT if strict else _VERL_FLEXIBLE).findall(text[-300:])
    if not strict:
        found = [run for run in found if run != "."]
    return found[-1].replace(",", "").rstrip(".") if found else None


def without_separators(text: str) -> str:
    """Without the commas, plain or LaTeX, between a number's thousands."""
    return _GROUPED.sub(lambda number: number[0].replace(",", ""), _LATEX_SEPARATOR.sub(",", text))


def _normalised(text: str) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", _LATEX_SEPARATOR.sub(",", text.replace("\u2212", "-")))


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _LONGEST_NUMBER:
        return None
    value = Fraction(match["value"].replace(",", "")) / int(match["divisor"] or 1)
    return -value if match["sign"] else value
