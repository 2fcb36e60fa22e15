"""The reward `reasoning_gym`: the stated answer goes to the task's own grader, in a sandbox."""

import importlib.metadata
import json
import math
import os
from queue import LifoQueue
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from filterloop.config.section import UNKEYED, Section
from filterloop.config.task import GYM_REWARD, RewardPart, service_options
from filterloop.errors import BadInput
from filterloop.records.samples import Sample
from filterloop.rewards.answers import tags
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.gym import server, tasks
from filterloop.rewards.services import ServiceReward
from filterloop.sandbox import Limits, Server, require_sandbox

ENTRY_COLUMN = GYM_REWARD
"""It holds the task's name, and the JSON of the library's entry with its level. A list never becomes a feature."""

# A fork reaches its own limits first, so no answer can end the sandbox.
_LIMITS = Limits(seconds=math.inf, memory_mb=2 * server.GRADE_MEMORY_MB)
_DEFAULT_SANDBOXES = 4


class GymOptions(Section):
    timeout_seconds: Annotated[float, Field(gt=0, le=300)] = 5.0
    concurrency: Annotated[PositiveInt | None, UNKEYED] = None


class GymReward(ServiceReward):
    version = 2
    options: GymOptions
    right_or_wrong = True
    columns = (ENTRY_COLUMN,)

    def __init__(self, part: RewardPart) -> None:
        self.options = service_options(GymOptions, part)
        self.concurrency = self.options.concurrency or min(_DEFAULT_SANDBOXES, os.cpu_count() or 1)
        self._sandboxes: list[Server] = []
        # Last in, first out: a sandbox starts only when all those that have started are busy.
        self._idle: LifoQueue[Server] = LifoQueue()

    def start(self) -> None:
        library_version()
        require_sandbox()
        program, modules = f"from {server.__name__} import main; main()", [tasks.__name__, server.__name__]
        self._sandboxes = [Server(program, _LIMITS, modules) for _ in range(self.concurrency)]
        self._idle = LifoQueue()
        for sandbox in self._sandboxes:
            self._idle.put(sandbox)

    def stop(self) -> None:
        for sandbox in self._sandboxes:
            sandbox.stop()

    def check(self, sample: Sample) -> None:
        _task_and_entry(sample)

    def grade(self, sample: Sample, attempt: Attempt) -> float:
        task, entry = _task_and_entry(sample)
        if not (answer := stated_answer(tags.Turn(attempt.tagged_text, attempt.opening, attempt.is_cut_off))):
            return 0.0
        sandbox = self._idle.get()
        try:
            return float(sandbox.ask(json.dumps([task, entry["level"], answer, entry, self.options.timeout_seconds])))
        finally:
            self._idle.put(sandbox)

    def task_value(self, value: float) -> float:
        return float(value >= tasks.FULL_MARKS)

    def keyed(self) -> dict[str, Any]:
        return super().keyed() | {"library": library_version()}


def library_version() -> str:
    """Raise BadInput if reasoning-gym is not installed. This does not import it."""
    try:
        return importlib.metadata.version("reasoning-gym")
    except importlib.metadata.PackageNotFoundError:
        raise BadInput("reasoning-gym is not installed. It comes with filterloop's `reasoning-gym` extra.") from None


def stated_answer(turn: tags.Turn) -> str:
    """Return the last box or answer block, or else the whole reply. If that was cut off, it states nothing."""

    def marked(text: str) -> str | None:
        said = tags.answer_text(text)
        box = tags.last_box(tags.without_open_box(said) if turn.is_cut_off else said)
        is_a_closed_block = f"<answer>{said}</answer>" in tags.with_plain_tags(text)
        return said if box is None and is_a_closed_block else box

    if (answer := turn.read(marked)) is None:
        answer = "" if turn.is_cut_off else tags.answer_text(turn.reply)
    return answer.strip()


def _task_and_entry(sample: Sample) -> tuple[str, tasks.Entry]:
    match sample.columns.get(ENTRY_COLUMN):
        case [str(task), str(text)] if isinstance(entry := json.loads(text), dict) and "level" in entry:
            return task, entry
    raise ValueError("the row is not from a source reasoning-gym:TASK:N")
