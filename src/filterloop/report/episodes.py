"""An episode turn by turn, shortened to fit, for `why`, `rollouts` and the HTML report."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from filterloop.records.ledger import Episode, Example
from filterloop.records.rollouts import EPISODE_COUNTS, Rollout
from filterloop.records.samples import message_text
from filterloop.report.text import sanitize_all, shortened

_LONGEST_LABEL = 60
_SHORTEST_TEXT = 100
_ENDINGS = {
    "stop": "It ran to its end.",
    "length": "It was cut off at max_completion_tokens, which counts results too.",
    "max_turns": "It was cut off at max_turns.",
}


class Entry(NamedTuple):
    """One part of an episode: a message's text, its reasoning, or one of its calls."""

    turn: int
    """The policy's turn, counted from 1. It is 0 for the observation at reset, and for a gap."""
    kind: Literal["reasoning", "reply", "call", "result", "gap"]
    label: str
    text: str


def episode_of(rollout: Rollout) -> Episode | None:
    if rollout.messages is None:
        return None
    counts = {name: getattr(rollout, name) or 0 for name in (*EPISODE_COUNTS, "observation_tokens")}
    return Episode(messages=rollout.messages, observation=rollout.observation, **counts)


def transcript(episode: Episode) -> str:
    """Return all of an episode as one text, for searching. A call's label has its tool's name."""
    return "\n".join(f"{one.label} {one.text}" if one.kind == "call" else one.text for one in _entries(episode))


def read_entries(episode: Episode) -> list[Entry]:
    """Return the entries without secrets or control characters. Models make up tools' names, so labels are data too."""
    entries = list(_entries(episode))
    labels = sanitize_all([entry.label for entry in entries])
    texts = sanitize_all([entry.text for entry in entries])
    return [
        entry._replace(label=shortened(" ".join(label.split()), _LONGEST_LABEL), text=text.strip())
        for entry, label, text in zip(entries, labels, texts, strict=True)
    ]


def fit_entries(entries: Sequence[Entry], characters: int, longest: int) -> list[Entry]:
    """Shorten the longest texts until all have about `characters` together. Too many entries lose the middle ones."""
    half, kept = characters // _SHORTEST_TEXT // 2, list(entries)
    if len(kept) > 2 * half + 1:
        middle = kept[half:-half]
        first, last = middle[0].turn, middle[-1].turn
        turns = f"turn {first}" if first == last else f"turns {first} to {last}"
        kept[half:-half] = [Entry(0, "gap", "left out", f"{len(middle):,} entries of {turns}")]
    limits = range(_SHORTEST_TEXT, longest + 1)
    fitting = bisect_right(limits, characters, key=lambda limit: sum(min(len(one.text), limit) for one in kept))
    return [one._replace(text=shortened(one.text, limits[max(fitting - 1, 0)])) for one in kept]


def ending_sentence(example: Example) -> str:
    """Say how the episode ended, and what it took. An error may be a tool's or a reward's, so the label has it."""
    episode = example.episode
    assert episode
    if not episode.turns and example.error:
        return "It could not start."
    counts = _count(episode.turns, "turn")
    if episode.tool_calls or episode.failed_calls:
        counts += f", {_count(episode.tool_calls, 'tool call')}, {episode.failed_calls} failed"
    has_failed = example.error and example.finish_reason == "stop"
    return f"{counts}. {'It or its grading ended in an error.' if has_failed else _ENDINGS[example.finish_reason]}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _entries(episode: Episode) -> Iterator[Entry]:
    if episode.observation:
        yield Entry(0, "result", "environment, at reset", episode.observation)
    turn = 0
    for message in json.loads(episode.messages):
        role, text = message["role"], message_text(message, "<media>")
        if role != "assistant":
            label = "environment" if role == "user" else f"{role} {message.get('name') or ''}"
            yield Entry(turn, "result", label, text)
            continue
        turn, calls = turn + 1, message.get("tool_calls") or ()
        if reasoning := str(message.get("reasoning_content") or message.get("thinking") or "").strip():
            yield Entry(turn, "reasoning", "reasoning", reasoning)
        if text.strip() or not (calls or reasoning):
            yield Entry(turn, "reply", "assistant", text)
        for function in (call.get("function", call) for call in calls):
            yield Entry(turn, "call", f"call {function.get('name') or ''}", _arguments(function.get("arguments", {})))


def _arguments(arguments: Any) -> str:
    """Return JSON, unless an argument has several lines, as code does, which JSON would make unreadable."""
    if not (isinstance(arguments, dict) and any(map(_has_lines, arguments.values()))):
        return json.dumps(arguments, ensure_ascii=False)
    return "\n".join(
        f"{name}:\n{value}" if _has_lines(value) else f"{name}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in arguments.items()
    )


def _has_lines(value: object) -> bool:
    return isinstance(value, str) and "\n" in value
