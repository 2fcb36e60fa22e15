"""Checks whether a boxed answer, such as 2\\sqrt{3} or 48^\\circ, is the true one."""

import math
import re
from unittest import mock

from filterloop.rewards.answers.numbers import without_separators

_LONGEST = 1000
_UNIT = (
    r"(?:deg(?:ree)?s?|units?|[mck]?m|(?:milli|centi|kilo)?met(?:er|re)s?"
    r"|in(?:ch(?:es)?)?|ft|f[eo]{2}t|yd|yards?|mi(?:les?)?)"
)
_SPELLINGS = str.maketrans({"\u2212": "-", "\u00d7": "*", "\u00b7": "*", "\u03c0": " pi ", "\u221a": " sqrt "})
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"\\(?:left|right|displaystyle|quad|[ ,;:!])|\\?[$%]|~", " "),
        (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree|\u00b0", ""),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\(?:cdot|times)", "*"),
        (r"\\div", "/"),
        (r"\u00b2", "^2"),
        (r"\u00b3", "^3"),
        # A lone m straight after a number is an unknown, not metres.
        (rf"(?<=[\d)}} ])(?:(?<= )|(?!m\b))(?:square |sq\.? |cubic )?{_UNIT}\s*(?:\^\s*\{{?[23]\}}?)?[\s.]*$", ""),
        (r"\\frac(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(\d+)\s*(\\frac\s*\{\s*\d+\s*\}\s*\{\s*\d+\s*\})", r"(\1+\2)"),
        (r"(\d+) +(\d+/\d+)", r"(\1+\2)"),
        (r"\.\s*$", ""),
    )
]
_IDLE_SPACE = re.compile(r"(?<!\d)\s+|\s+(?![\s\d])")
# This matches the quantity that is asked for, such as "x =" or "m \angle ABC =".
_SUBJECT = re.compile(r"[a-z\\{}_\s\u2220]+(?:_\{?\d+\}?\s*)?=")


def true_formula(answer: object) -> str:
    """A sample's answer as text. Raise ValueError if it has none."""
    is_missing = math.isnan(answer) if isinstance(answer, float) else not str(answer).strip()
    if type(answer) not in (str, int, float) or is_missing:
        raise ValueError("the answer is not a number or a formula")
    return str(answer)


def matches(given: str, truth: str) -> bool:
    """Compare by exact value, ignoring units and notation."""
    from filterloop.rewards.answers.arithmetic import have_equal_values

    if len(given) > max(_LONGEST, 2 * len(truth)):
        return False
    given, truth = _plain(given), _plain(truth)
    if (subject := _SUBJECT.match(given)) and "=" not in truth:
        given = given[subject.end() :]
    elif (subject := _SUBJECT.match(truth)) and "=" not in given:
        truth = truth[subject.end() :]
    if _IDLE_SPACE.sub("", given) == _IDLE_SPACE.sub("", truth):
        return True
    # As products of unknowns, "on" would equal "no".
    is_a_word = any(
        text.strip().isalpha() and text.strip() != "pi" and len(text.strip()) > 1 for text in (given, truth)
    )
    return not is_a_word and have_equal_values(given, truth)


def matches_like_mathruler(given: str, truth: str) -> bool:
    """Return mathruler's verdict, but our parser replaces its last step, which would run text as code."""
    from mathruler import grader

    from filterloop.rewards.answers.arithmetic import have_equal_values

    def are_equal(one: str, other: str) -> bool:
        return bool(grader.should_allow_eval(f"({one})-({other})")) and have_equal_values(one, other)

    if len(given) > max(_LONGEST, 2 * len(truth)):
        return False
    with mock.patch.object(grader, "are_equal_under_sympy", are_equal):
        return bool(grader.grade_answer(given, truth))


def _plain(formula: str) -> str:
    text = without_separators(formula).lower().translate(_SPELLINGS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text
