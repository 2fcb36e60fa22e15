"""Where a completion says that this is its answer: in a box, after ####, or after words such as "the answer is"."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from filterloop.rewards.tags import answer_text, last_box

_LONGEST_LINE = 1000
_MOST_OF_A_KIND = 20
_LINE = re.compile(rf"[\s*:#]*+([^\n]{{0,{_LONGEST_LINE}}})")
_END_OF_BOLD = re.compile(r"(?<=\S)\*\*(?![\w(-])")
_BOX_OPENER = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MARK = re.compile(r"(?<!#)#{4,}+")
_PHRASE = re.compile(r"\b(?:answer|choice|option)[ *]*+(?:(?:is|would be)\b|:|(?=\n))", re.IGNORECASE)
_TITLE = re.compile(r"[^\W\d_]{2}")
_NUMBERED_TITLE = re.compile(r"(\d{1,2})[.):][ *]+[^\W\d_]")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n")


@dataclass(frozen=True)
class Statement:
    kind: Literal["box", "mark", "phrase"]
    text: str
    """What the box holds, or the rest of the line."""


def statements(completion: str) -> Iterator[Statement]:
    """The most binding first: the last box and the #### marks from the end backwards, then the phrases likewise."""
    answer = _BOX_OPENER.sub(r"\\boxed{", answer_text(completion))
    found = [(position, Statement("mark", line)) for position, line in _marked_lines(answer)][-_MOST_OF_A_KIND:]
    if (box := last_box(answer)) is not None:
        found.append((answer.rfind("\\boxed{"), Statement("box", box.strip())))
    yield from (statement for _, statement in sorted(found, key=lambda entry: -entry[0]))
    lines = (
        _line_at(answer, phrase.end())[0] for phrase in reversed(list(_PHRASE.finditer(answer))[-_MOST_OF_A_KIND:])
    )
    yield from (Statement("phrase", line) for line in lines if line)


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def without_text_commands(text: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", text)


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
    """The next line that says anything, and where it ends."""
    line = _LINE.match(text, position)
    assert line is not None
    return _END_OF_BOLD.sub("", line[1]).strip(), line.end()
