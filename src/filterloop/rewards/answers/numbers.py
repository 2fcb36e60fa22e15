"""Reads the final number of a worked solution, in any common spelling."""

import math
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

from filterloop.rewards.answers.statements import (
    StatedAnswer,
    first_sentence,
    may_guess,
    stated_answers,
    without_text_commands,
)
from filterloop.rewards.answers.tags import answer_text

SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE_WORD = re.compile(rf" ?\b({'|'.join(SCALES)})s?\b", re.IGNORECASE)

_LATEX_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?!\d)")

_Replacement = str | Callable[[re.Match[str]], str]

_CURRENCIES = "$€£¥₹"
_NUMBER = re.compile(
    rf"""(?P<sign>(?<![\w)])-)?(?:[{_CURRENCIES}](?P<late_sign>-)?)?
        (?<![\d.])(?P<value>(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d\d?(?:,\d\d){{1,3}},\d{{3}}(?!\d)|\d+)(?:\.\d+)?|\.\d+)
        (?: (?P<exponent>[eE][-+]?\d{{1,3}})(?!\d)
          | (?:\ (?P<numerator>\d+))?/(?P<divisor>0*[1-9]\d*+)(?!\.\d)
        )?
        (?:\ +(?P<scale>(?ai:{"|".join(SCALES)}))\b)?""",
    re.VERBOSE,
)
_OPERATOR = r"(?:[-+*/\u00d7\u00f7]|\*\*|\\times|\\cdot|\\div)"
# These patterns find a number that is part of something else, such as the 2 of 2^5, of \sqrt{2} or of "2 or 3".
_GOES_ON = re.compile(
    rf"""\ ?(?:\^|[\u00b1-\u00b3\u00b9\u2070-\u207b\u03c0\u221a]|\\(?:pi|pm|sqrt|[dt]?frac)|(?:squared|cubed)\b)
       | [abijknqxyz]\b | \ ?pi\b | [:,.'_]\d
       | \ ?(?:{_OPERATOR}|or|to|x|plus|minus|times)\ ?[(\\$]*-?\d | (?:(?:,|,?\ and)\ ?-?\d[\d.]*+)++$""",
    re.VERBOSE,
)
_LED_UP_TO = re.compile(
    r"""(?: [\^\u221a\u00b1] | \w_ | sqrt | \\(?:pm|times|cdot|div) | frac\{[^{}]*\} | \bnot | \d\ (?:or|x|plus|minus)
          | (?:[\d)}]|\b[a-z])(?:\ ?[+*/\u00d7\u00f7]|\ -(?=\ ))
        )\ ?[{(]?$ | \d[,']$ | \b[a-z]-$ | (?:^|[#:]\ |\bis\ )[<>\u2264\u2265]=?\ ?$""",
    re.VERBOSE,
)
_SOME = rf"[-{_CURRENCIES}]*\d[\d.,/]*+"
# No number in these phrases is an answer by itself. "2 hours, or 120 minutes" does not match: it is one value.
_UNSETTLED = re.compile(
    rf"""{_SOME}(?P<unit>(?:\ [a-z]+|%)?),?\ or\ (?:(?:maybe|perhaps|possibly)\ )?{_SOME}(?P=unit)(?![a-z])
       | \bbetween\ {_SOME}(?:\ [a-z]+)?\ and\ {_SOME}
       | {_SOME}(?:\ [a-z]+)?\ or\ (?:more|less|fewer)\b | \b(?:more|less|fewer|greater)\ than\ {_SOME}
       | {_SOME}\ (?:hour|minute|foot|feet|pound|dollar)s?,?\ (?:and\ )?\d+\ (?:minute|second|inch|ounce|cent)""",
    re.VERBOSE | re.IGNORECASE,
)
_NEIGHBOURHOOD = 60
_CALCULATION = re.compile(
    rf"""(?: [a-z] | (?:[\d\s.,()$^x]|{_OPERATOR})++
           | {_SOME}(?:\ [a-z]+){{1,2}}\ ?{_OPERATOR}\ ?[$(]?\d[^=,]{{0,80}}
         )\ ?=\ ?""",
    re.VERBOSE,
)
_ORNAMENTS = re.compile(
    rf"""(?:[\s`"'_+,\u2248{_CURRENCIES}]|(?:about|approximately|exactly|roughly|equal to|therefore|thus)\b)*+"""
)
_IN_BRACKETS = re.compile(r"(?:[(\[<{] ?)++(-?\$?[\d./]+)(?: ?[)\]>}])++\.?|\{(-?\$?[\d.,]+)\}")
_REASON = re.compile(r",? (?:because|since)\b")
# "Which is 6 times 7" and "out of 30" explain an answer. "25% of 80" and "which is 20" are still on the way to it.
_MORE_WORKING = re.compile(
    rf"""= | \b(?:so|thus|therefore|hence|than|giv\w+|mak\w+)\b.*\d | ^%\ of\ \$?\d
       | \b(?:which|of\ .*\b(?:is|or)|total\ of)\b\D*+{_SOME}(?!\ ?(?:{_OPERATOR}|times|plus|minus|x\b|divided))""",
    re.VERBOSE,
)
_OUT_OF = re.compile(r"%?(?: [a-z]+)? out of (?:the |a total of )?")
_SEVERAL_CLAIMS = re.compile(r"[<>!]$|[,;]\s|\b(?:or|and)\b")
_SENTENCE_END = re.compile(r"[.!?]\s|\n")
_BOLD = re.compile(rf"(?<=\S )\*\*({_SOME}[^*:\d]{{0,30}})\*\*(?!:)")
_UNIT_WORDS = re.compile(rf"(?:[^\W\d_]|[\s%/.'`\"*:{_CURRENCIES}-]|\([^\W\d_]+\))*")
_QUALIFIER = re.compile(r"\b(?:not|or|than|least|most)\b", re.IGNORECASE)
_VERL_STRICT = re.compile(r"#### (-?[\d.,]+)")
_VERL_FLEXIBLE = re.compile(r"-?[\d.,]+")
_LONGEST_NUMBER = 400


def read_number(text: str, is_cut_off: bool = False) -> Fraction | None:
    """Return the stated answer, or else the last number. It is None if that is in a formula, or one of several."""
    for statement in stated_answers(text, is_cut_off):
        if statement.kind == "box":
            return _only_number(statement.text)
        if number := _opening_number(statement):
            return _value(number)
    number = _closing_number(normalised(answer_text(text))) if may_guess(text, is_cut_off) else None
    return _value(number) if number else None


def true_number(answer: object) -> Fraction:
    """Convert a sample's answer to a number, or raise ValueError."""
    if isinstance(answer, int | float) and not isinstance(answer, bool) and abs(answer) < math.inf:
        return Fraction(str(answer))
    if isinstance(answer, str):
        stated = next((statement.text for statement in stated_answers(answer) if statement.kind != "phrase"), None)
        stated = answer_text(answer) if stated is None else stated
        if (number := _only_number(stated)) is not None:
            return number
    raise ValueError("the answer is not a number")


def bare_number(text: str) -> Fraction | None:
    """The value of a text that is a number and nothing else."""
    number = _NUMBER.fullmatch(normalised(text).removesuffix("."))
    return _value(number) if number else None


def read_number_like_verl(text: str, *, strict: bool) -> str | None:
    """verl's parser, except that commas and a closing full stop are never kept."""
    found = (_VERL_STRICT if strict else _VERL_FLEXIBLE).findall(text[-300:])
    if not strict:
        found = [run for run in found if run != "."]
    return found[-1].replace(",", "").rstrip(".") if found else None


def normalised(text: str) -> str:
    text = without_text_commands(text).strip()
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip()


def without_separators(text: str) -> str:
    """Remove thousands separators, plain or LaTeX."""
    return _GROUPED.sub(lambda number: number[0].replace(",", ""), _LATEX_SEPARATOR.sub(",", text))


def in_the_questions_scale(text: str, question: str) -> str:
    """Drop the scale words that the question uses: if it asks "how many million?", "5 million" becomes 5."""
    asked = {word.lower() for word in SCALE_WORD.findall(question)}
    return SCALE_WORD.sub(lambda word: "" if word[1].lower() in asked else word[0], text)


def _with_commas(number: re.Match[str]) -> str:
    return number[0].replace(" ", ",")


def _typed_fraction(character: re.Match[str]) -> str:
    return " " + unicodedata.normalize("NFKC", character[0].strip()).replace("\u2044", "/")


def _repeating_decimal(number: re.Match[str]) -> str:
    start, repeated = number["start"], number["repeated"]
    tail = Fraction(int(repeated), (10 ** len(repeated) - 1) * 10 ** len(start.partition(".")[2]))
    return str(Fraction(f"0{start}0") + tail)


_REWRITES: tuple[tuple[str, _Replacement], ...] = (
    (r"[\u2010-\u2013\u2212\uff0d]", "-"),
    (r"\bnegative (?=\d)|(?:^|(?<=\bis )|(?<=[=:] ))minus (?=\d)", "-"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\[, ]|[\xa0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    # Within a sentence, "day 3 100 people" is two numbers, but none starts with 0.
    (r"^[-$]*+\d{1,3}(?: \d{3})++(?![\d/-])|(?<![\d.,])\d{1,3} 0\d\d(?: \d{3})*+(?!\d)", _with_commas),
    (r"\^ ?\{?\\circ\}?|\u00b0|\\[()\[\]!]|\\(?=[$%])|\\displaystyle|\\(?:text)?color\{\w+\}", ""),
    (r"\\[ ,;:]|\\q?quad|[~\xa0\u2009\u202f]", " "),
    (r"(\b(?:[mck]?m|ft|in|yd|units?|feet|inches|meters))(?:\^\{?[23]\}?|[\u00b2\u00b3])", r"\1"),
    (r"(?<=\d) ?(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac ?\{ ?(-?\d+) ?\} ?\{ ?(\d+) ?\}", r"\1/\2"),
    (r"\\[dt]?frac(\d)(\d)", r"\1/\2"),
    (r" ?[\u00bc-\u00be\u2150-\u215e]", _typed_fraction),
    (r"(?<=\d) / (?=\d)", "/"),
    (r"(?<![\d.,])(?P<start>\d{0,20}\.\d{0,20})\\overline\{(?P<repeated>\d{1,20})\}", _repeating_decimal),
)
_SPELLINGS = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]


def _opening_number(statement: StatedAnswer) -> re.Match[str] | None:
    sentence = first_sentence(normalised(statement.text))
    if statement.kind == "mark":  # elsewhere, a dash may start an item of a list
        sentence = _unwrapped(sentence)
    if statement.may_start_reasoning and _CALCULATION.match(sentence):
        return None
    while calculation := _CALCULATION.match(sentence):
        sentence = sentence[calculation.end() :]
    ornaments = _ORNAMENTS.match(sentence)
    number = _NUMBER.match(sentence, ornaments.end() if ornaments else 0)
    if not number or statement.kind == "mark":
        return number
    rest = _REASON.split(sentence[number.end() :], maxsplit=1)[0]
    is_working = _MORE_WORKING.search(rest) or (statement.may_start_reasoning and len(rest.split()) > 1)
    return None if is_working or (number["divisor"] and re.match(r" of \$?\d", rest)) else number


def _closing_number(text: str) -> re.Match[str] | None:
    """Return the last number, unless its sentence has one other in bold, or it is the 30 of "12 out of 30"."""
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    start = max((stop.end() for stop in _SENTENCE_END.finditer(text, 0, numbers[-1].start())), default=0)
    bold = list(_BOLD.finditer(text, start))
    if len(bold) == 1 and "=" not in text[bold[0].end() : numbers[-1].start()]:
        return _NUMBER.search(text, bold[0].start())
    is_the_whole = len(numbers) > 1 and _OUT_OF.fullmatch(text, numbers[-2].end(), numbers[-1].start())
    return numbers[-2 if is_the_whole else -1]


def _only_number(text: str) -> Fraction | None:
    """Read a lone number. It may have words around it, such as a unit, and a left-hand side, but no other terms."""
    left, _, text = normalised(text).rpartition("=")
    text = _unwrapped(text.strip())
    if _SEVERAL_CLAIMS.search(left) or not (number := _NUMBER.search(text)):
        return None
    around = f"{text[: number.start()]} {text[number.end() :]}"
    return _value(number) if _UNIT_WORDS.fullmatch(around) and not _QUALIFIER.search(around) else None


def _unwrapped(text: str) -> str:
    """Strip brackets around a number, a plus before it, or a space after its minus."""
    if inside := _IN_BRACKETS.fullmatch(text):
        return inside[1] or inside[2]
    return f"-{text[2:]}" if text.startswith("- ") else text.removeprefix("+")


def _value(number: re.Match[str]) -> Fraction | None:
    text, (start, end) = number.string, number.span()
    if end - start > _LONGEST_NUMBER or _GOES_ON.match(text, end):
        return None
    earlier = max(0, start - _NEIGHBOURHOOD)
    phrases = _UNSETTLED.finditer(text, earlier, end + _NEIGHBOURHOOD)
    if _LED_UP_TO.search(text, earlier, start) or any(one.start() < end and start < one.end() for one in phrases):
        return None
    value, divisor = Fraction(number["value"].replace(",", "") + (number["exponent"] or "")), number["divisor"] or 1
    value = value + Fraction(int(number["numerator"]), int(divisor)) if number["numerator"] else value / int(divisor)
    value *= SCALES[number["scale"].casefold()] if number["scale"] else 1
    return -value if number["sign"] or number["late_sign"] else value
