"""The folder in which an outside trainer works. It outlasts a failure, and is not published."""

import json
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filterloop.records.rollouts import Rollout

JOB_VARIABLE = "FILTERLOOP_JOB"


@dataclass(frozen=True)
class OutsideFolder:
    folder: Path

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @property
    def data(self) -> Path:
        return self.folder / "data"

    @property
    def merged_start(self) -> Path:
        return self.folder / "model"

    @property
    def finished_mark(self) -> Path:
        return self.folder / "finished"

    def begin_attempt(self) -> None:
        (self.folder / "rollouts" / f"{len(self._attempts()):06d}").mkdir(parents=True)

    def new_rollout_file(self) -> Path:
        """Each process has its own file, since appending to one file from several hosts loses lines."""
        return self._attempts()[-1] / f"{uuid.uuid4().hex}.jsonl"

    def rollouts(self) -> list[Rollout]:
        """Return the rollouts in step order. Those of a step that a later attempt took again count once."""
        kept: list[Rollout] = []
        for attempt in self._attempts():
            if made := [rollout for file in attempt.iterdir() for rollout in _read(file)]:
                first = min(rollout.step for rollout in made)
                kept = [rollout for rollout in kept if rollout.step < first] + made
        return sorted(kept, key=lambda rollout: (rollout.step, rollout.sample_id, rollout.index, rollout.text))

    def _attempts(self) -> list[Path]:
        return sorted(self.folder.glob("rollouts/*"))


def append_rollouts(file: Path, rollouts: Iterable[Rollout]) -> None:
    with file.open("a") as lines:
        lines.write("".join(json.dumps(vars(rollout)) + "\n" for rollout in rollouts))


def _read(file: Path) -> Iterator[Rollout]:
    with file.open() as lines:
        for line in lines:
            with suppress(ValueError):  # a kill can cut a line short
                yield Rollout(**json.loads(line))
