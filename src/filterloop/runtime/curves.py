"""Watching a run's training: its curves, drawn live or from cached stages, and its warnings, by step and by round."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from filterloop.config.loading import load_config
from filterloop.curriculum.warnings import (
    RECENT_STEPS,
    about_rollouts,
    collapsing_pool,
    destroyed,
    has_fallen,
    headline,
    no_update,
    read_outcomes,
    reward_without_gain,
    step_rewards,
    tally_rollouts,
    tally_steps,
    tally_training,
)
from filterloop.privacy import masked
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.events import Event, Steps, reported_steps
from filterloop.records.intake import Splits
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage
from filterloop.runtime.state import Inference, LoopState, Pool
from filterloop.store.cache import Workspace
from filterloop.store.tracking.trackers import Curves, Point, TrackedRun, Tracker, usable_trackers

T = TypeVar("T")
_FEWEST_STEPS = 3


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
            curves.steps_by_round[self._run.round] = max(steps, default=0) or TrainFolder(stage).report.steps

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


class StepWatch:
    def __init__(self, run: Run, pool: Pool) -> None:
        self._run = run
        self._pool = pool
        self._steps: deque[Event] = deque(maxlen=RECENT_STEPS)

    def see(self, event: Event) -> None:
        run, steps = self._run, self._steps
        if steps and event.done <= steps[-1].done:
            steps.clear()  # another attempt has begun
        steps.append(event)
        if len(steps) >= _FEWEST_STEPS:
            where = f"in round {run.round}'s steps {steps[0].done} to {event.done}"
            tally = tally_steps([step.metrics for step in steps], run.config.train, self._pool.size, where)
            warn(run, about_rollouts([tally], run.config))


def warn(run: Run, warnings: Iterable[str]) -> None:
    """Show and record each kind of warning once in a round."""
    for warning in warnings:
        if headline(warning) not in map(headline, said := run.record.summary.warnings):
            run.record.update(warnings=[*said, warning])
            run.display.say(f"Warning: {warning}")


def round_warnings(run: Run, before: LoopState, trained: TrainFolder, inference: Inference, pool: Pool) -> list[str]:
    """Return a round's warnings from stored files alone, so that a cached round has the same as a computed one."""
    assert run.round is not None
    config = run.config
    files = {"scoring": inference.train_rollouts, "validation": inference.train_rollouts.with_stem("validation")}
    tallies = [
        *tally_training(trained, config.train, before.pool.size, run.round),
        *(
            tally_rollouts(read_outcomes([file]), f"in round {run.round}'s {name}", is_of_training=False)
            for name, file in files.items()
        ),
    ]
    others = (
        no_update(tallies[0], config, has_updated=trained.report.has_updated),
        destroyed(run.round, trained.report.loss_over_guessing, config),
        collapsing_pool(run.round, before.pool.size, pool.size, pool.dropped, config),
        _reward_without_gain(run, before, inference.validation.score),
    )
    return [*about_rollouts(tallies, config), *filter(None, others)]


def trainings(run: Run) -> dict[int, TrainFolder]:
    """Return the train stages' folders by round, including those that a fork has inherited."""
    stages = (stage for stage in run.record.summary.stages if stage.name == "train" and stage.mlflow_run)
    return {stage.round: TrainFolder(Path(str(stage.path))) for stage in stages if stage.round is not None}


def _reward_without_gain(run: Run, before: LoopState, now: float | None) -> str | None:
    assert run.round is not None
    best, last, summary = before.standing.best, before.standing.current, run.record.summary
    if best is None or last is None or now is None or now >= last:
        return None
    intake = next(stage for stage in summary.stages if stage.name == "intake")
    sizes = Splits(Path(str(intake.path))).report.validation
    samples = sum(sizes.get(name, 0) for name in run.config.select.sets or sizes)
    if not has_fallen(best, now, samples):
        return None
    first = 0 if before.best_round is None else before.best_round + 1
    refused = {row.round for row in summary.rounds if not row.accepted}
    since = [folder for number, folder in sorted(trainings(run).items()) if number >= first and number not in refused]
    rewards = [reward for folder in since for reward in step_rewards(folder)]
    return reward_without_gain(run.round, rewards, best, now, samples, run.config)
