"""Resume points: all that training needs to go on after a step.

Sample order, learning rate and every random draw are functions of the step, so its number is all of their state.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError
from torch import Tensor

from filterloop.records.checkpoints import TrainFolder
from filterloop.records.rollouts import Rollout, read_rollouts, write_rollouts
from filterloop.records.stored import Document
from filterloop.rollouts.groups import Group, read_groups, write_groups
from filterloop.training.optimizer import Optimizer, save_tensors

_INDEX = "index.json"
_WEIGHTS = "weights.safetensors"
_OPTIMIZER = "optimizer.safetensors"
_ROLLOUTS = "rollouts.parquet"
_AHEAD = "ahead.json"


@dataclass(frozen=True)
class Progress:
    metrics: list[dict[str, float]] = field(default_factory=list)
    """The metrics of each step taken."""
    saved_steps: list[int] = field(default_factory=list)
    unsaved: list[Rollout] = field(default_factory=list)
    """The rollouts since the last of `saved_steps`."""
    first_loss: float | None = None
    """`loss_over_guessing` before the first update."""
    ahead: list[Group] | None = None
    """With overlap, the next step's groups. The weights that sampled them are gone, so they cannot be made again."""

    @property
    def steps(self) -> int:
        return len(self.metrics)


class _Index(Document):
    """A resume point's index. It is written last, once the files that it lists are on disk."""

    metrics: list[dict[str, float]]
    saved_steps: list[int]
    first_loss: float | None = None
    own_sizes: dict[str, int]
    output_sizes: dict[str, int]
    """The sizes of the files that training had saved by then, and will not save again."""


class ResumePoints:
    def __init__(self, folder: Path, output: Path) -> None:
        self._folder = folder
        self._output = output
        folder.mkdir(parents=True, exist_ok=True)
        self._ownership = FileLock(folder / "owner.lock")

    def claim(self, say: Callable[[str], None]) -> Path | None:
        """Become the only training of this stage, and return its newest whole point."""
        try:
            self._ownership.acquire(blocking=False)
        except Timeout:
            say("Waiting for an earlier training worker to keep its progress and exit.")
            self._ownership.acquire()
        with self._writing():
            for point in self._newest_first():
                if not (damage := self._find_damage(point)):
                    return point
                say(f"The checkpoint {point.name} is not used: {damage}. Training goes back to the one before.")
                shutil.rmtree(point)
        return None

    def restore(self, point: Path, optimizer: Optimizer) -> Progress:
        optimizer.load_weights(point / _WEIGHTS)
        optimizer.load(point / _OPTIMIZER)
        index = _Index.read(point / _INDEX)
        ahead = read_groups(point / _AHEAD) if _AHEAD in index.own_sizes else None
        return Progress(index.metrics, index.saved_steps, read_rollouts(point / _ROLLOUTS), index.first_loss, ahead)

    def write(self, progress: Progress, weights: dict[str, Tensor], adam_state: dict[str, Tensor]) -> None:
        """The point before stays, in case this one does not come out whole."""
        point = self._folder / f"step-{progress.steps:06d}"
        with self._writing():
            whole = [other for other in self._newest_first() if not self._find_damage(other)]
            if point in whole:
                return
            for stale in set(self._newest_first()) - set(whole[:1]):
                shutil.rmtree(stale)
            try:
                save_tensors(weights, point / _WEIGHTS)
                save_tensors(adam_state, point / _OPTIMIZER)
                write_rollouts(point / _ROLLOUTS, progress.unsaved)
                if progress.ahead:
                    write_groups(point / _AHEAD, progress.ahead)
                saved = [file for step in progress.saved_steps for file in TrainFolder(self._output).files(step)]
                _Index(
                    metrics=progress.metrics,
                    saved_steps=progress.saved_steps,
                    first_loss=progress.first_loss,
                    own_sizes=_sizes(sorted(point.iterdir()), point),
                    output_sizes=_sizes(saved, self._output),
                ).write(point / _INDEX)
            except Exception:
                shutil.rmtree(point, ignore_errors=True)
                raise

    def _writing(self) -> FileLock:
        return FileLock(self._folder / "writing.lock")

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-*"), reverse=True)

    def _find_damage(self, point: Path) -> str | None:
        try:
            index = _Index.read(point / _INDEX)
        except (OSError, ValidationError):
            return "it is half written"
        for folder, sizes in ((point, index.own_sizes), (self._output, index.output_sizes)):
            for name, size in sizes.items():
                if not (folder / name).is_file():
                    return f"{name} is missing"
                if (folder / name).stat().st_size != size:
                    return f"{name} is half written"
        return None


def _sizes(files: list[Path], folder: Path) -> dict[str, int]:
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
