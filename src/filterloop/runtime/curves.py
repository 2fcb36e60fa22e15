"""A run's training curves. They are drawn live, and filled in from the stages that it finds in the store."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from filterloop.config.loading import load_config
from filterloop.privacy import masked
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.events import Event, Steps, reported_steps
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage
from filterloop.store.cache import Workspace
from filterloop.store.tracking.trackers import Curves, Point, TrackedRun, Tracker, usable_trackers

T = TypeVar("T")


class Curve:
    """One stage's part of a curve: a round's steps under `train`, or a supervised stage's under `STAGE/train`."""

    def __init__(self, run: Run, stage: str = "train") -> None:
        self._run = run
        self._name = "train" if stage == "train" else f"{stage}/train"
        self._has_begun = False

    def follow(self, workspace: Workspace, event: Event) -> None:
        steps = {event.done: event.metrics}
        if not self._has_begun:
            self._has_begun = True
            # An outside trainer that goes on from a checkpoint does not repeat its earlier reports.
            steps = {step: old for step, old in reported_steps(workspace.output).items() if step < event.done} | steps
        _curves(self._run).add(workspace.mlflow_run, (Point("", *step) for step in steps.items()))
        self._draw(steps)

    def completed_by(self, described: Stage[T]) -> Stage[T]:
        def read(folder: Path) -> T:
            self.complete(folder)
            return described.read(folder)

        return replace(described, read=read)

    def complete(self, stage: Path) -> None:
        if not self._run.record.summary.mlflow_run:
            return  # a dry run
        self._draw(steps := reported_steps(stage))
        curves = _curves(self._run)
        curves.send()
        if self._run.round is not None:
            curves.steps_by_round[self._run.round] = max([TrainFolder(stage).report.steps, *steps])

    def _draw(self, steps: Steps) -> None:
        curves, number = _curves(self._run), self._run.round
        before, mark = (0, {}) if number is None else (curves.steps_before(number), {"round": number})
        points = (Point(self._name, before + step, metrics | mark) for step, metrics in steps.items())
        curves.add(self._run.mlflow_run, points)


def draw_standing(run: Run, after_rounds: int, **figures: float | None) -> None:
    """Draw the figures after that many rounds, on the axis of the training steps."""
    curves, known = _curves(run), {name: value for name, value in figures.items() if value is not None}
    curves.add(run.mlflow_run, [Point("eval", curves.steps_before(after_rounds), known)])


def _curves(run: Run) -> Curves:
    if run.tracking.curves is None:
        summary, say = run.record.summary, run.display.say
        # Prefect's Retry comes back under the same name, and draws all again.
        name = summary.run if summary.attempt <= 1 else f"{summary.run}-attempt-{summary.attempt}"
        settings = load_config(str(run.record.files.config)).model_dump(mode="json")  # a stage may see others
        tracked = TrackedRun(name, run.mlflow_run, run.home.folder, masked(settings))
        trackers = [Tracker(kind, tracked, say) for kind in usable_trackers(run.config.report_to)]
        run.tracking.curves = Curves(run.mlflow_run, run.tracking.log_points, trackers, say)
    return run.tracking.curves
