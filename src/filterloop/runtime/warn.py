"""Looking for signs that a run is going wrong, step by step and after each round."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from filterloop.curriculum.warnings import (
    FEWEST_STEPS,
    RECENT_STEPS,
    about_rollouts,
    collapsed_entropy,
    collapsing_pool,
    destroyed,
    has_fallen,
    headline,
    no_update,
    read_outcomes,
    reward_without_gain,
    starting_entropy,
    step_rewards,
    tally_rollouts,
    tally_steps,
    tally_training,
)
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.events import Event, Steps, reported_steps
from filterloop.records.intake import Splits
from filterloop.runtime.run import Run
from filterloop.runtime.state import Inference, LoopState, Pool


class StepWatch:
    def __init__(self, run: Run, pool: Pool) -> None:
        self._run = run
        self._pool = pool
        self._steps: Steps = {}

    def see(self, event: Event) -> None:
        run, steps = self._run, self._steps
        assert run.round is not None
        if event.done < next(reversed(steps), 0):
            steps.clear()  # another attempt has begun
        # A step is reported again with its validation.
        steps[event.done] = steps.get(event.done, {}) | event.metrics
        if len(recent := [*steps][-RECENT_STEPS:]) >= FEWEST_STEPS:
            where = f"in round {run.round}'s steps {recent[0]} to {event.done}"
            tally = tally_steps([steps[number] for number in recent], run.config.train, self._pool.size, where)
            collapse = collapsed_entropy(run.round, steps, self._earlier_entropy, run.config)
            warn(run, filter(None, (*about_rollouts([tally], run.config), collapse)))

    @cached_property
    def _earlier_entropy(self) -> float | None:
        return _entropy_before(self._run)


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
            tally_rollouts(read_outcomes([file]), f"in round {run.round}'s {name}", is_training=False)
            for name, file in files.items()
        ),
    ]
    others = (
        no_update(tallies[0], config, has_updated=trained.report.has_updated),
        collapsed_entropy(run.round, reported_steps(trained.folder), _entropy_before(run), config),
        destroyed(run.round, trained.report.loss_over_guessing, config),
        collapsing_pool(run.round, before.pool.size, pool.size, pool.dropped, config),
        _reward_without_gain(run, before, inference.validation.score),
    )
    return [*about_rollouts(tallies, config), *filter(None, others)]


def trainings(run: Run) -> dict[int, TrainFolder]:
    """Return the train stages' folders by round, including those that a fork has inherited."""
    stages = (stage for stage in run.record.summary.stages if stage.name == "train" and stage.mlflow_run)
    return {stage.round: TrainFolder(Path(str(stage.path))) for stage in stages if stage.round is not None}


def _entropy_before(run: Run) -> float | None:
    """Return the entropy with which the earlier rounds began, since a collapse may take several."""
    earlier = (trained for number, trained in sorted(trainings(run).items()) if number < (run.round or 0))
    return starting_entropy(step for trained in earlier for step in reported_steps(trained.folder).values())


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
