"""Looks up the synthetic data sets, which are named `generated:NAME:N` or `reasoning-gym:TASK:N`."""

import re
from collections.abc import Iterator
from typing import Any

from filterloop.config.task import GYM
from filterloop.data import word_lists  # Stored configs name its reward by this path, so it cannot move.
from filterloop.data.gym import gym_rows, gym_version
from filterloop.errors import BadInput
from filterloop.toys import clips, directory, timeline

_SETS = {
    "timeline": (timeline.VERSION, timeline.timeline_rows),
    "clips": (clips.VERSION, clips.clip_rows),
    "blank-clips": (clips.VERSION, clips.blank_clip_rows),
    "unanswerable": (timeline.VERSION, timeline.unanswerable_rows),
    "one-event": (timeline.ONE_EVENT_VERSION, timeline.one_event_rows),
    "one-event-steps": (timeline.ONE_EVENT_VERSION, timeline.labelled_step_rows),
    "directory": (directory.VERSION, directory.directory_rows),
    "word-lists": (word_lists.VERSION, word_lists.word_list_rows),
}


def generated_version(source: str) -> object:
    """Return what the rows depend on, beside the source's name, as JSON would store it."""
    return gym_version(source) if source.startswith(GYM) else _SETS[_name_and_count(source)[0]][0]


def generated_rows(source: str, seed: str) -> Iterator[dict[str, Any]]:
    if source.startswith(GYM):
        return gym_rows(source, seed)
    name, count = _name_and_count(source)
    return _SETS[name][1](count, seed)


def _name_and_count(source: str) -> tuple[str, int]:
    match = re.fullmatch(r"generated:([\w-]+):([1-9]\d*)", source)
    if not match or match[1] not in _SETS:
        choices = " or ".join(f"generated:{name}:N" for name in _SETS)
        raise BadInput(f"{source!r} is no generated data set. Write {choices} for N questions.")
    return match[1], int(match[2])
