"""Finds where a completion states its answer: in a box, after ####, or after words such as "the answer is"."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from filterloop.rewards.answers.tags import (
    answer_text,
    last_answer_block,
    last_boxes,
    with_plain_tags,
    without_open_box,
)

_LONGEST_LINE = 1000
_MOST_OF_A_KIND = 20
_LINE = re.compile(rf"[\s*:#]*+([^\n]{{0,{_LONGEST_LINE}}})")
_END_OF_BOLD = re.compile(r"(?<=\S)\*\*(?![\w(-])")
_BOX_OPENER = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BARE_BOX = re.compile(r"\\boxed +(-?\w+(?:\.\d+)?)")
_EMPTY_BOX = re.compile(r"\\boxed\{\s*+\}")
_MARK = re.compile(r"(?<!#)#{4,}+")
_PHRASE = re.compile(
    r"""(?P<final>\bfinal[ _])?(?<![^\W_])(?:answer|ans(?=[ .]?[:=-])|(?P<choice>choice|option))"""
    r"""(?:[ *]*+(?:(?P<verb>is|would be)\b|:|(?=\n)|[-=\u2013]?>?(?=[ *]*+\(?(?-i:[A-Z])[)*.]*+ *+(?:\n|$)))"""
    r"""|(?P<key>"\s?:))|(?P<chinese>答案[是为:\uff1a])""",
    re.IGNORECASE,
)
_FINAL_FORMULA = re.compile(r"final answer is \$([^$\n]+)\$(?:\.|$)", re.IGNORECASE)
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*+)"|(\[[^\]]*\]|[^,}]*)')
_TITLE = re.compile(r"[^\W\d_]{2}")
_NUMBERED_TITLE = re.compile(r"(\d{1,2})[.):][ *]+[^\W\d_]")
_SECOND_ITEM = re.compile(r"\n[ *#]*+2[.):][ *]")
_LEAD_TO_A_CHOICE = re.compile(r"(?:^|[\n.*]|\b(?:the|my)) ?(?:(?:correct|right|best) )?\Z", re.IGNORECASE)
_LONGEST_LEAD = 20
_SUPPOSING = re.compile(r"\b(?:if|maybe|perhaps|suppose|assume|assuming|whether)(?: that)? (?:the )?\Z", re.IGNORECASE)
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|[\n\u3002]")
# These show that a line was past its answer when it was cut off: a reason, further words, or a closing mark.
_PAST_THE_ANSWER = re.compile(
    r"[.!?]\s|\u3002|\b(?:because|since|which)\b|^(?!.*\bor\b).*\S [a-z]{2,},? [a-z]+ |\w(?:\)|\*\*|\"|\}?\$)\.?$"
)


@dataclass(frozen=True)
class StatedAnswer:
    kind: Literal["box", "mark", "phrase"]
    text: str
    """The contents of the box, or the rest of the line."""
    may_start_reasoning: bool = False
    """Whether the text follows a plain "Answer:", where a whole sentence more likely starts the reasoning."""


def may_guess(completion: str, is_cut_off: bool) -> bool:
    """Whether an unmarked value, such as the last number, may count as the answer. In truncated text it may not."""
    return not is_cut_off or last_answer_block(with_plain_tags(completion)) == answer_text(completion)


def stated_answers(completion: str, is_cut_off: bool = False, *, of_a_choice: bool = False) -> Iterator[StatedAnswer]:
    """Yield the most explicit answers first: the last box and #### marks, then phrases, each from last to first."""
    answer = _BOX_OPENER.sub(r"\\boxed{", answer_text(completion))
    if not may_guess(completion, is_cut_off):
        answer = _without_unfinished_end(answer)
    answer = _EMPTY_BOX.sub("", _BARE_BOX.sub(r"\\boxed{\1}", answer))
    found = [(position, StatedAnswer("mark", line)) for position, line in _marked_lines(answer)][-_MOST_OF_A_KIND:]
    if boxes := dict.fromkeys(map(str.strip, last_boxes(answer))):
        found.append((answer.rfind("\\boxed{"), StatedAnswer("box", ", ".join(boxes))))
        found += [
            (last.start(), StatedAnswer("box", last[1])) for last in _FINAL_FORMULA.finditer(answer, found[-1][0])
        ]
    yield from (statement for _, statement in sorted(found, key=lambda entry: -entry[0]))
    # In a word problem, "the first option is $5" states no answer.
    phrases = [phrase for phrase in _PHRASE.finditer(answer) if of_a_choice or not phrase["choice"]]
    if is_cut_off:
        phrases = [
            one for one in phrases if not _SUPPOSING.search(answer, max(0, one.start() - _LONGEST_LEAD), one.start())
        ]
    for phrase in sorted(phrases[-_MOST_OF_A_KIND:], key=lambda phrase: (_is_an_aside(phrase), -phrase.start())):
        line, line_end = _line_at(answer, phrase.end())
        if _opens_a_list(line, answer[line_end:]):
            continue
        if phrase["key"] and (value := _JSON_VALUE.match(line)):
            line = (value[1] or value[2] or "").strip()
        if line:
            yield StatedAnswer("phrase", line, may_start_reasoning=not any(phrase.groups()))


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def without_text_commands(text: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", text)


def _without_unfinished_end(answer: str) -> str:
    """Drop a truncated last line, since "the answer is 4" may have been on its way to 42."""
    answer = without_open_box(answer)
    line_start = answer.rfind("\n") + 1
    openers = (one for opener in (_MARK, _PHRASE, _BARE_BOX) for one in opener.finditer(answer, line_start))
    start = max((opener.start() for opener in openers), default=line_start)
    rest = _PHRASE.sub("", answer[start:])
    return answer if "\\boxed{" in rest or _PAST_THE_ANSWER.search(rest) else answer[:start]


def _is_an_aside(phrase: re.Match[str]) -> bool:
    """An aside, such as "a tempting option is", counts only if nothing else is stated."""
    start = phrase.start()
    return bool(phrase["choice"]) and not _LEAD_TO_A_CHOICE.search(phrase.string, max(0, start - _LONGEST_LEAD), start)


def _opens_a_list(line: str, rest: str) -> bool:
    numbered = _NUMBERED_TITLE.match(line)
    return bool(numbered and numbered[1] == "1" and _SECOND_ITEM.search(rest))


def _marked_lines(answer: str) -> Iterator[tuple[int, str]]:
    """In Markdown #### starts a heading, such as "Step 2" or the second of "1. Add" and "2. Divide"."""
    end = len(answer.rstrip())
    headings = 0
    for mark in _MARK.finditer(answer):
        line, line_end = _line_at(answer, mark.end())
        numbered = _NUMBERED_TITLE.match(line)
        if line_end < end and numbered and int(numbered[1]) == headings + 1:
            headings += 1
        elif line and not (_TITLE.match(line) and (line_end < end or _PHRASE.search(line))):
            yield mark.start(), line


def _line_at(text: str, position: int) -> tuple[str, int]:
    """Return the next line that is not blank, and the position of its end."""
    line = _LINE.match(text, position)
    assert line is not None
    return _END_OF_BOLD.sub("", line[1]).strip(), line.end()
