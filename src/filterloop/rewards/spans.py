"""Reading and comparing time spans, in seconds."""

import json
import math
import re
from itertools import pairwise

from filterloop.rewards.tags import answer_text, last_answer_block

Span = tuple[float, float]

_SECONDS = r"(?:\d+(?:\.\d+)?|\.\d+)"
_MINUTE_UNIT = r"(?:minutes?|mins?|m)(?![a-z])"
_SECOND_UNIT = r"(?:seconds?|secs?|s)(?![a-z])"
_TIME = re.compile(
    rf"""(?<![\w.])(?:
        (?P<minutes>{_SECONDS})\ ?{_MINUTE_UNIT}(?:\ ?(?P<and_seconds>{_SECONDS})\ ?{_SECOND_UNIT})?
      | (?P<clock>(?:\d+:){{0,2}}{_SECONDS})(?:\ ?(?P<unit>{_SECOND_UNIT}))?
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_JOINS = re.compile(r"[\s.*_$]*(?:to|until|till|through|and|->|[-\u2010-\u2015~\u2192]+)[\s*_$]*", re.IGNORECASE)
_TIME_R1_PAIR = re.compile(r"(?<![\d.:])(\d+(?:\.\d*)?) (?:to|and) (\d+(?:\.\d*)?)(?![\d:])")
_TIME_R1_NUMBER = re.compile(r"(?<![\d.])(?<!\d:)\d++(?:\.\d++)?+(?!:\d)")


def read_span(text: str) -> Span | None:
    """The last "a to b" of the answer, or its two times if it has just two. The ends are never swapped."""
    answer = answer_text(text)
    times = list(_TIME.finditer(answer))
    pairs = [(a, b) for a, b in pairwise(times) if _JOINS.fullmatch(answer, a.end(), b.start())]
    # In "3 to 9 and 2 people", "and" joins clauses; it is only believed when nothing stronger is there.
    ranges = [(a, b) for a, b in pairs if "and" not in answer[a.end() : b.start()].lower()] or pairs
    if not ranges and len(times) != 2:
        return None
    start, end = ranges[-1] if ranges else times
    start_shares_minutes = end["minutes"] and not end["and_seconds"] and not (start["minutes"] or start["unit"])
    scale = 60 if start_shares_minutes and ":" not in start["clock"] else 1
    return _seconds(start) * scale, _seconds(end)


def _seconds(time: re.Match[str]) -> float:
    if time["minutes"]:
        return 60 * float(time["minutes"]) + float(time["and_seconds"] or 0)
    return sum(float(part) * 60.0**place for place, part in enumerate(reversed(time["clock"].split(":"))))


def read_span_like_time_r1(text: str) -> Span | None:
    """Time-R1's training parser, except that digits are never cut out of a clock time or a longer number."""
    return _last_pair((last_answer_block(text) or "").lower())


def read_span_like_time_r1_eval(text: str) -> Span | None:
    """Its inference parser, except that what follows the answer block never overrides it."""
    return _last_pair(text.rpartition("</answer>")[0]) or _last_pair(text)


def read_span_like_time_r1_difficulty(text: str) -> Span | None:
    """That, or else the first two numbers: of the answer block if there is one, not of the reasoning."""
    numbers = _TIME_R1_NUMBER.findall(last_answer_block(text) or text)
    fallback = (float(numbers[0]), float(numbers[1])) if len(numbers) > 1 else None
    return read_span_like_time_r1_eval(text) or fallback


def _last_pair(text: str) -> Span | None:
    pairs = _TIME_R1_PAIR.findall(text)
    return (float(pairs[-1][0]), float(pairs[-1][1])) if pairs else None


SPAN_READERS = {
    "default": read_span,
    "time-r1": read_span_like_time_r1,
    "time-r1-eval": read_span_like_time_r1_eval,
    "time-r1-difficulty": read_span_like_time_r1_difficulty,
}


def true_span(answer: object) -> Span:
    """A sample's answer as a span. Raises ValueError if it is none."""
    try:
        ends = answer
        if isinstance(answer, str):
            ends = json.loads(answer) if answer.lstrip().startswith("[") else read_span(answer)
        if not isinstance(ends, list | tuple):
            raise TypeError
        start, end = map(float, ends)
    except (TypeError, ValueError):
        raise ValueError("the answer is not a span [start, end]") from None
    if not (math.isfinite(end - start) and start < end):
        raise ValueError("the answer's span has no length")
    return start, end


def overlap(predicted: Span, truth: Span) -> float:
    """Intersection over union; 0 for a prediction that ends before it starts."""
    shared = min(predicted[1], truth[1]) - max(predicted[0], truth[0])
    return shared / (max(predicted[1], truth[1]) - min(predicted[0], truth[0])) if shared > 0 else 0.0


def alignment(predicted: Span, truth: Span, duration: float) -> float:
    """Time-R1's penalty for misplaced ends, with each factor floored at 0."""
    return math.prod(max(0.0, 1 - abs(guess - end) / duration) for guess, end in zip(predicted, truth, strict=True))
