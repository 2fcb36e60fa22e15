"""Resume points: all that training needs to go on after a step.

Sample order, learning rate and every random draw are functions of the step, so its number is all of their state.
"""

import shutil
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from filterloop import heartbeat
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.rollouts import Rollout, read_rollouts, write_rollouts
from filterloop.records.stored import Document
from filterloop.rollouts.groups import Group, read_groups, write_groups
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.optimizer import Optimizer
from filterloop.training.tensor_files import save_shards

_INDEX = "index.json"
_WEIGHTS = "weights"
_OPTIMIZER = "optimizer"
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
    ahead: Iterable[Group] | None = None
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
        index = _Index.read(point / _INDEX)
        optimizer.load_weights([point / name for name in index.own_sizes if name.startswith(_WEIGHTS)])
        optimizer.load([point / name for name in index.own_sizes if name.startswith(_OPTIMIZER)])
        ahead = read_groups(point / _AHEAD) if _AHEAD in index.own_sizes else None
        return Progress(index.metrics, index.saved_steps, read_rollouts(point / _ROLLOUTS), index.first_loss, ahead)

    def write(self, progress: Progress, optimizer: Optimizer) -> None:
        """Write a point from one rank that has the whole state."""
        point = self._point_after(progress.steps)
        with self._writing():
            if self._make_room(point):
                with _removed_on_failure(point):
                    self._finish(point, progress, _write_state(point, optimizer))

    def write_shards(self, progress: Progress, optimizer: Optimizer, ranks: Ranks) -> None:
        """Write a point from sharded state, with files of each rank's own. All ranks must call it."""
        point = self._point_after(progress.steps)
        with self._writing() if ranks.is_main else nullcontext():
            if ranks.broadcast(ranks.is_main and self._make_room(point)):
                with _removed_on_failure(point):
                    # A network file system may not yet list the files of other hosts, so each rank tells of its own.
                    sizes = ranks.all_gather([_write_state(point, optimizer, f"-{ranks.rank:05d}")])
                    if ranks.is_main:
                        self._finish(point, progress, dict(ChainMap(*sizes)))

    def _point_after(self, steps: int) -> Path:
        return self._folder / f"step-{steps:06d}"

    def _make_room(self, point: Path) -> bool:
        """Return whether the point is yet to be written. The one before stays, in case it does not come out whole."""
        whole = [other for other in self._newest_first() if not self._find_damage(other)]
        if point in whole:
            return False
        for stale in set(self._newest_first()) - set(whole[:1]):
            shutil.rmtree(stale)
        return True

    def _finish(self, point: Path, progress: Progress, state_sizes: dict[str, int]) -> None:
        write_rollouts(point / _ROLLOUTS, progress.unsaved)
        own = [point / _ROLLOUTS]
        if progress.ahead:
            write_groups(point / _AHEAD, list(progress.ahead))
            own.append(point / _AHEAD)
        saved = [file for step in progress.saved_steps for file in TrainFolder(self._output).files(step)]
        _Index(
            metrics=progress.metrics,
            saved_steps=progress.saved_steps,
            first_loss=progress.first_loss,
            own_sizes=state_sizes | _sizes(own, point),
            output_sizes=_sizes(saved, self._output),
        ).write(point / _INDEX)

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


def _write_state(point: Path, optimizer: Optimizer, suffix: str = "") -> dict[str, int]:
    """Write what this rank holds, and return the files' sizes."""
    files = [point / f"{name}{suffix}.safetensors" for name in (_WEIGHTS, _OPTIMIZER)]
    for file, shards in zip(files, (optimizer.own_weights, optimizer.own_state), strict=True):
        save_shards(shards(), file)
        heartbeat.beat()
    return _sizes(files, point)


@contextmanager
def _removed_on_failure(point: Path) -> Iterator[None]:
    try:
        yield
    except Exception:
        shutil.rmtree(point, ignore_errors=True)
        raise


def _sizes(files: list[Path], folder: Path) -> dict[str, int]:
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
