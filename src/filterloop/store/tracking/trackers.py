"""Sending metric curves to MLflow, TensorBoard and Weights & Biases. A tracker's failure never stops training.

TensorBoard and Weights & Biases each run in a child process, which can hang or die harmlessly.
"""

import atexit
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filterloop.child import Child, ChildDied, ChildTimedOut
from filterloop.errors import BadInput, FilterloopError, RetryableError, explain
from filterloop.files import expand_home

_TITLES = {"tensorboard": "TensorBoard", "wandb": "Weights & Biases"}
_NEEDING_NO_KEY = ("offline", "dryrun", "disabled")
_WANDB_SECONDS = 60
_SECONDS_BETWEEN_TRIES = 120


@dataclass(frozen=True)
class Point:
    curve: str
    """The curve's name, such as `train`. Its metrics share one count of steps."""
    step: int
    metrics: Mapping[str, float]

    @property
    def named(self) -> dict[str, float]:
        return {f"{self.curve}/{name}" if self.curve else name: value for name, value in self.metrics.items()}


@dataclass(frozen=True)
class TrackedRun:
    name: str
    id: str
    home: Path
    config: Mapping[str, Any]

    @property
    def tensorboard_folder(self) -> Path:
        return expand_home(os.environ.get("TENSORBOARD_LOGGING_DIR") or self.home / "tensorboard") / self.name


StampedPoint = tuple[Point, float]
"""A point and its time stamp. MLflow recognises a repeated point only if the time stamp is equal too."""
_Request = Sequence[Point] | int
"""A request holds the points to add, or the run's exit status."""
_Reply = tuple[str | None, str | None]
"""A reply holds the curves' location, the first time only, and any error."""


def usable_trackers(report_to: Sequence[str]) -> list[str]:
    """Raise BadInput if a named tracker cannot be used. `all` takes only those that can."""
    obstacles = {name: _obstacle(name) for name in _TITLES if name in report_to or "all" in report_to}
    if problems := [obstacle for name, obstacle in obstacles.items() if obstacle and name in report_to]:
        raise BadInput(f"report_to: {' '.join(problems)}")
    return [name for name, obstacle in obstacles.items() if not obstacle]


def _obstacle(name: str) -> str | None:
    # A folder called wandb or tensorboard in the working directory is a package without an origin.
    if not ((package := find_spec(name)) and package.origin):
        return f'{name} is not installed. Add it with `pip install {name}`, or as the extra "filterloop[{name}]".'
    if name == "wandb" and not os.environ.get("WANDB_API_KEY") and os.environ.get("WANDB_MODE") not in _NEEDING_NO_KEY:
        return "wandb needs WANDB_API_KEY in the environment, or WANDB_MODE=offline."
    return None


class Tracker:
    """A tracker in a child process. If it fails, the user is told and it gets no more points."""

    timeout_seconds: float = 2 * _WANDB_SECONDS

    def __init__(self, name: str, run: TrackedRun, say: Callable[[str], None]) -> None:
        self._title = _TITLES[name]
        self._say = say
        self._child: Child[_Request, _Reply] | None = Child(self._title, partial(_TrackerProcess, name, run))

    def add(self, points: Sequence[Point]) -> None:
        self._ask(points)

    def close(self, *, has_failed: bool) -> None:
        self._ask(int(has_failed))
        self._give_up()

    def _ask(self, request: _Request) -> None:
        if not self._child:
            return
        try:
            place, fault = self._child.ask(request, self.timeout_seconds)
        except ChildTimedOut:
            place, fault = None, f"it has not answered for {self.timeout_seconds:g} s"
        except (ChildDied, RetryableError):
            place, fault = None, "its process has died"
        if fault:
            self._give_up()
            self._say(
                f"{self._title} gets no more of this run: {fault.rstrip('.')}. Training is not affected, and "
                "`filterloop resume` later sends the whole curves."
            )
        elif place:
            self._say(f"{self._title}: {place}")

    def _give_up(self) -> None:
        if self._child:
            self._child.stop()
        self._child = None


class Curves:
    def __init__(
        self,
        loop: str,
        log: Callable[[str, Sequence[StampedPoint]], None],
        trackers: Sequence[Tracker],
        say: Callable[[str], None],
    ) -> None:
        """`loop` is the MLflow run whose points the `trackers` get too."""
        self._loop = loop
        self._log = log
        self._trackers = trackers
        self._say = say
        self._last_steps: dict[tuple[str, str, str], int] = {}
        self._unsent: dict[str, list[StampedPoint]] = {}
        self._failed_at: float | None = None
        self._refused: set[str] = set()
        self.steps_by_round: dict[int, int] = {}

    def steps_before(self, round_number: int) -> int:
        """Also counts steps that were refused or came after the chosen checkpoint, so that it never decreases."""
        return sum(steps for number, steps in self.steps_by_round.items() if number < round_number)

    def add(self, run_id: str, points: Iterable[Point]) -> None:
        """A step that a curve has already passed is left as it is, since no tracker can take a point back."""
        if not (new := [fresh for point in points if (fresh := self._new_part(run_id, point)).metrics]):
            return
        self._unsent.setdefault(run_id, []).extend((point, time.time()) for point in new)
        for tracker in self._trackers if run_id == self._loop else ():
            tracker.add(new)
        if self._failed_at is None or time.monotonic() - self._failed_at >= _SECONDS_BETWEEN_TRIES:
            self.send()

    def send(self) -> None:
        try:
            for run_id, points in list(self._unsent.items()):
                self._log_unless_refused(run_id, points)
                del self._unsent[run_id]
            self._failed_at = None
        except RetryableError as fault:
            if self._failed_at is None:
                self._say(f"The curves are kept until MLflow is back. {fault}")
            self._failed_at = time.monotonic()

    def close(self, *, has_failed: bool) -> None:
        for tracker in self._trackers:
            tracker.close(has_failed=has_failed)
        self.send()

    def _log_unless_refused(self, run_id: str, points: Sequence[StampedPoint]) -> None:
        """A run may have been deleted in MLflow's UI, or a token may have expired."""
        try:
            self._log(run_id, points)
        except RetryableError:
            raise
        except FilterloopError as refusal:
            if run_id not in self._refused:
                self._refused.add(run_id)
                self._say(f"The curves in MLflow will have gaps, which does not affect the run. {refusal}")

    def _new_part(self, run_id: str, point: Point) -> Point:
        new = {}
        for name, value in point.metrics.items():
            if point.step > self._last_steps.get(key := (run_id, point.curve, name), -1):
                self._last_steps[key], new[name] = point.step, value
        return replace(point, metrics=new)


class _TrackerProcess:
    """Runs in the child. The first request starts the library, since only requests have a time limit."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run, which then closes us
        self._open = partial(_TensorBoard if name == "tensorboard" else _Wandb, run)
        self._writer: _TensorBoard | _Wandb | None = None

    def __call__(self, request: _Request) -> _Reply:
        is_first = self._writer is None
        try:
            if isinstance(request, int):
                if self._writer:
                    self._writer.close(request)
                return None, None
            self._writer = self._writer or self._open()
            self._writer.add(request)
            return self._writer.place if is_first else None, None
        except Exception as error:
            return None, explain(error).partition("\n")[0]


class _TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.place = str(run.tensorboard_folder.absolute())
        self._file = EventFileWriter(self.place)

    def add(self, points: Sequence[Point]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        for point in points:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in point.named.items()]
            self._file.add_event(Event(wall_time=time.time(), step=point.step, summary=Summary(value=values)))
        self._file.flush()

    def close(self, status: int) -> None:
        self._file.close()


class _Wandb:
    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_DIR", str(run.home))
        os.environ.setdefault("WANDB_PROJECT", "filterloop")
        import wandb

        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=_WANDB_SECONDS,
            finish_timeout=_WANDB_SECONDS,
            finish_timeout_raises=True,
            # These would describe this process and its host, where nothing is trained.
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(id=run.id, name=run.name, config=dict(run.config), resume="allow", settings=settings)
        self.place = self._run.url if not self._run.offline else str(Path(self._run.dir).parent)
        self._curves: set[str] = set()
        atexit.register(self.close, 1)  # reached only if the run was killed

    def add(self, points: Sequence[Point]) -> None:
        for point in points:
            # Its own step can only rise, and each curve here counts from 1.
            axis = f"{point.curve}/global_step"
            if point.curve not in self._curves:
                self._curves.add(point.curve)
                self._run.define_metric(f"{point.curve}/*", step_metric=axis)
            self._run.log(point.named | {axis: point.step})

    def close(self, status: int) -> None:
        self._run.finish(status)
