"""Reads and compares time spans, in seconds."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, pairwise

from filterloop.rewards.answers.statements import first_sentence, may_guess, stated_answers, without_text_commands
from filterloop.rewards.answers.tags import answer_text, last_answer_block

_UNITS = {
    r"hours?|hrs?|h|小时": 3600.0,
    r"minutes?|mins?|m|分钟?|['\u2032](?= ?\d\d?[\"\u2033])": 60.0,
    r"seconds?|secs?|s|秒|(?<=['\u2032]\d\d)[\"\u2033]": 1.0,
    r"milliseconds?|ms": 0.001,
}
_UNIT = rf" ?(?:{'|'.join(f'({names})' for names in _UNITS)})(?![a-z])"
# A time is not part of a name or of a longer number, and is not a step's number.
_START = r"(?:(?<![a-z\d.])(?<![a-z\d]_)(?<!step )|(?<=\dto)|(?<=\d[hm]))"
_PIECES = {
    commas: re.compile(rf"{_START}((?:\d+:){{0,2}}{number})(?:{_UNIT})?", re.IGNORECASE)
    for commas, number in ((False, r"(?:\d+(?:\.\d+)?|\.\d+)"), (True, r"(?:\d+(?:,\d+)?(?:\.\d+)?|\.\d+)"))
}
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}|.*\..*")
_WITHIN_A_TIME = ("", " ", ", ", " and ")

Span = tuple[float, float]

_JOINS = re.compile(
    r"[\s.*_$>]*+(?:to|until|till|through|(?P<and>and)|-+>|[-\u2010-\u2015~\u2192到至]++)"
    r"[\s*_$<]*+(?:(?:about|around|approximately)\s+|t ?= ?)?",
    re.IGNORECASE,
)
_LABEL = re.compile(
    r"(?<![a-z])(?:(?P<start>start|begin)|end|stop|finish)[a-z]*(?:[ _]time)?\W*+(?:(?:at|is|about|around)\W++)*+$",
    re.IGNORECASE,
)
_MINUS = re.compile(r"(?:^\s*|[\[(]|from )[-\u2212]$")
_LONGEST_LEAD = 30
_TIME_R1_PAIR = re.compile(r"(?<![\d.:])(\d+(?:\.\d*)?) (?:to|and) (\d+(?:\.\d*)?)(?![\d:])")
_TIME_R1_NUMBER = re.compile(r"(?<![\d.])(?<!\d:)\d++(?:\.\d++)?+(?!:\d)")


def read_span(text: str, is_cut_off: bool = False) -> Span | None:
    """Return the stated span, or else the last span, or else the text's only two times."""
    answer = answer_text(text) if may_guess(text, is_cut_off) else ""
    sure = (said for said in stated_answers(text, is_cut_off) if not (answer and said.may_start_reasoning))
    stated = (first_sentence(said.text) for said in sure)
    if span := next(filter(None, map(_marked_span, chain(stated, [answer]))), None):
        return span
    times = times_in(_plain(answer))
    return _span(*times) if len(times) == 2 else None


def read_span_like_time_r1(text: str) -> Span | None:
    """Time-R1's training parser, except that digits are never cut out of a clock time or a longer number."""
    return _last_pair((last_answer_block(text) or "").lower())


def read_span_like_time_r1_eval(text: str) -> Span | None:
    """Time-R1's inference parser, except that text after the answer block never overrides the block."""
    return _last_pair(text.rpartition("</answer>")[0]) or _last_pair(text)


def read_span_like_time_r1_difficulty(text: str) -> Span | None:
    """Time-R1's inference parser, falling back on the first two numbers of the answer block, or else of the text."""
    numbers = _TIME_R1_NUMBER.findall(last_answer_block(text) or text)
    fallback = (float(numbers[0]), float(numbers[1])) if len(numbers) > 1 else None
    return read_span_like_time_r1_eval(text) or fallback


SPAN_READERS: dict[str, Callable[[str], Span | None]] = {
    "default": read_span,
    "time-r1": read_span_like_time_r1,
    "time-r1-eval": read_span_like_time_r1_eval,
    "time-r1-difficulty": read_span_like_time_r1_difficulty,
}


def true_span(answer: object) -> Span:
    """Convert a sample's answer to a span, or raise ValueError."""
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


@dataclass(frozen=True)
class Time:
    text: str
    """The whole text in which the time was found."""
    start: int
    end: int
    seconds: float
    units: tuple[float, ...]
    """The length in seconds of each unit that the time names. Clock time counts as seconds."""

    @property
    def is_bare(self) -> bool:
        return not self.units

    @property
    def only_unit(self) -> float:
        return self.units[0] if len(self.units) == 1 else 1


def times_in(text: str, *, commas: bool = False) -> list[Time]:
    """Find times such as "65", "1:05" or "1 min 5 s". With `commas`, a comma may mark thousands or decimals."""
    times: list[Time] = []
    for piece in _PIECES[commas].finditer(text):
        written, *names = piece.groups()
        unit = next((size for size, name in zip(_UNITS.values(), names, strict=True) if name), None)
        if not unit and times and times[-1].units and times[-1].end == piece.start():
            unit = times[-1].units[-1] / 60  # 1m05
        unit = 1.0 if ":" in written else unit
        time = Time(text, *piece.span(), _number(written) * (unit or 1), (unit,) if unit else ())
        if times and _goes_on(earlier := times[-1], time):
            times[-1] = Time(text, earlier.start, time.end, earlier.seconds + time.seconds, earlier.units + time.units)
        else:
            times.append(time)
    return times


def _goes_on(earlier: Time, later: Time) -> bool:
    if earlier.is_bare or later.is_bare or ":" in later.text[later.start : later.end]:
        return False
    is_a_part = later.units[0] < earlier.units[-1] and later.seconds < earlier.units[-1]
    return is_a_part and later.text[earlier.end : later.start] in _WITHIN_A_TIME


def _number(written: str) -> float:
    digits = written.replace(",", "" if _THOUSANDS.fullmatch(written) else ".")
    return sum(float(part) * 60.0**place for place, part in enumerate(reversed(digits.split(":"))))


def _marked_span(text: str) -> Span | None:
    """Return the last "a to b", or else a labelled start and end, "[a, b]" or "a and b". Ends are never swapped."""
    text = _plain(text)
    # In "12,5 to 17,8" the commas are within numbers. In "[100,200]" and "3 to 9,10 to 12" they are not.
    if len(times := times_in(text, commas=True)) != 2 or not _JOINS.fullmatch(text, times[0].end, times[1].start):
        times = times_in(text)
    joined = [(a, b, join["and"]) for a, b in pairwise(times) if (join := _JOINS.fullmatch(text, a.end, b.start))]
    listed = [(a, b) for a, b in pairwise(times) if _are_in_brackets(a, b)]
    # In "3 to 9 and 2 people", "and" joins clauses; it is only believed when nothing stronger is there.
    pairs = [(a, b) for a, b, weak in joined if not weak] or _labelled(times) or listed or [one[:2] for one in joined]
    return _span(*pairs[-1]) if pairs else None


def _plain(text: str) -> str:
    return " ".join(without_text_commands(text).split())


def _labelled(times: list[Time]) -> list[tuple[Time, Time]]:
    labels = ((time, _LABEL.search(time.text, max(0, time.start - _LONGEST_LEAD), time.start)) for time in times)
    last = {bool(label["start"]): time for time, label in labels if label}
    return [(last[True], last[False])] if len(last) == 2 else []


def _are_in_brackets(a: Time, b: Time) -> bool:
    around = a.text[a.start - 1 : a.start] + a.text[b.end : b.end + 1]
    return around in ("[]", "()") and a.text[a.end : b.start].strip() == ","


def _span(start: Time, end: Time) -> Span:
    sign = -1 if _MINUS.search(start.text, max(0, start.start - _LONGEST_LEAD), start.start) else 1
    # In "1 to 2 minutes", both are minutes.
    return sign * start.seconds * (end.only_unit if start.is_bare else 1), end.seconds


def _last_pair(text: str) -> Span | None:
    pairs = _TIME_R1_PAIR.findall(text)
    return (float(pairs[-1][0]), float(pairs[-1][1])) if pairs else None
