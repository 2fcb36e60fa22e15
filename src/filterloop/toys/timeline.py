"""Generated questions about when something happens: temporal grounding without the video."""

import random
from collections.abc import Iterator
from typing import Any

VERSION = 1
"""Part of cache keys: raise it whenever the questions change."""

EVENTS = (
    "read a book",
    "open the door",
    "drink some water",
    "rinse a cup",
    "feed the cat",
    "tie a shoe",
    "answer the phone",
    "sweep the floor",
    "cut an apple",
    "fold a towel",
    "play the piano",
    "write a note",
)

ONE_EVENT_VERSION = 2
"""Part of cache keys: raise it whenever the rows change."""

# The tiny model can learn to tell early from late in a minute. Comparing any two numbers is beyond it.
_TRUE_STARTS, _TRUE_ENDS = (1, 8), (12, 23)
_GUESSED_STARTS, _GUESSED_ENDS = range(10), range(10, 26)
_NEAR = 3
_ASKED_ABOUT = ("Ann", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal")
_LABELLED = ("Ida", "Jo", "Kim", "Lou", "Max", "Ned", "Pam", "Roy", "Sue", "Tom", "Una", "Vic")


def timeline_rows(count: int, seed: str) -> Iterator[dict[str, Any]]:
    """Yield chat rows. Each depends only on the seed and its index, so a longer set extends a shorter one."""
    for index in range(count):
        rng = random.Random(f"{seed}/{index}")
        spans, clock = {}, 0
        for event in rng.sample(EVENTS, rng.randint(2, 5)):
            start = clock + rng.randint(0, 4)
            clock = start + rng.randint(4, 14)
            spans[event] = [start, clock]
        events = list(spans)
        # Looking one event up is soon learnt. Joining two is not, so the filter has both kinds to tell apart.
        count = 2 if index % 4 == 3 else 1
        first = rng.randrange(len(events) - count + 1)
        asked = events[first : first + count]
        lines = "\n".join(f"Ann {event.replace(' ', 's ', 1)} from {a} to {b}." for event, (a, b) in spans.items())
        yield {
            "id": f"{seed}-{index}",
            "messages": [{"role": "user", "content": f"{lines}\nWhen does Ann {' and then '.join(asked)}?"}],
            "answer": [spans[asked[0]][0], spans[asked[-1]][1]],
            "duration": clock,
            "source": "one event" if count == 1 else "two events",
        }


def unanswerable_rows(count: int, seed: str) -> Iterator[dict[str, Any]]:
    """Ask about an event that comes after the text has ended, as where a data set's passages were cut short."""
    for index, row in enumerate(timeline_rows(count, f"{seed}-cut")):
        lines = row["messages"][0]["content"].rpartition("\n")[0]
        start = row["duration"] + 100 + index
        messages = [{"role": "user", "content": f"{lines}\nWhen does Ann go to bed?"}]
        yield row | {"messages": messages, "answer": [start, start + 9], "duration": start + 9, "source": "cut short"}


def one_event_rows(count: int, seed: str) -> Iterator[dict[str, Any]]:
    for index in range(count):
        yield _question(random.Random(f"{seed}/{index}"), _ASKED_ABOUT) | {"id": f"{seed}-{index}"}


def labelled_step_rows(count: int, seed: str) -> Iterator[dict[str, Any]]:
    """Label a guessed start and end as good if near the truth. The names differ from those of `one_event_rows`."""
    for index in range(count):
        rng = random.Random(f"{seed}/steps/{index}")
        row, guesses = _question(rng, _LABELLED), [rng.choice(_GUESSED_STARTS), rng.choice(_GUESSED_ENDS)]
        labels = [abs(guess - truth) <= _NEAR for guess, truth in zip(guesses, row["answer"], strict=True)]
        yield row | {"id": f"{seed}-{index}", "completions": list(map(str, guesses)), "labels": labels}


def _question(rng: random.Random, names: tuple[str, ...]) -> dict[str, Any]:
    name, event, start, end = rng.choice(names), rng.choice(EVENTS), rng.choice(_TRUE_STARTS), rng.choice(_TRUE_ENDS)
    question = f"{name} {event.replace(' ', 's ', 1)} from {start} to {end}.\nWhen does {name} {event}?"
    return {"prompt": question, "answer": [start, end]}
