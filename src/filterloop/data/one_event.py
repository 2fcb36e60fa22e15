"""Generated questions about a single event, and answers to such questions whose two steps are labelled."""

import random
from collections.abc import Iterator
from typing import Any

from filterloop.data.timeline import EVENTS

VERSION = 1
"""Part of cache keys: raise it whenever the rows change."""

_STARTS, _ENDS = range(10), range(10, 26)
_NEAR = 2


def one_event_rows(count: int, seed: str) -> Iterator[dict[str, Any]]:
    return (_question(random.Random(f"{seed}/{index}"), "Ann") | {"id": f"{seed}-{index}"} for index in range(count))


def labelled_step_rows(count: int, seed: str) -> Iterator[dict[str, Any]]:
    """A start or an end is good if it is near the true one. They are of another person, so no question is shared."""
    for index in range(count):
        rng = random.Random(f"{seed}/steps/{index}")
        row, guesses = _question(rng, "Bo"), [rng.choice(_STARTS), rng.choice(_ENDS)]
        labels = [abs(guess - truth) <= _NEAR for guess, truth in zip(guesses, row["answer"], strict=True)]
        yield row | {"id": f"{seed}-{index}", "completions": list(map(str, guesses)), "labels": labels}


def _question(rng: random.Random, name: str) -> dict[str, Any]:
    event, start, end = rng.choice(EVENTS), rng.choice(_STARTS), rng.choice(_ENDS)
    question = f"{name} {event.replace(' ', 's ', 1)} from {start} to {end}.\nWhen does {name} {event}?"
    return {"prompt": question, "answer": [start, end]}
