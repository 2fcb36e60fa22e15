"""The filter loop."""

from typing import Any

from prefect import flow

from filterloop.tasks.baseline import baseline
from filterloop.tasks.filter import filter_pool
from filterloop.tasks.infer import infer
from filterloop.tasks.intake import intake
from filterloop.tasks.model import starting_model
from filterloop.tasks.report import report_end, report_round, report_start
from filterloop.tasks.run import Run, open_run
from filterloop.tasks.score import score
from filterloop.tasks.select import first_state, select
from filterloop.tasks.state import Data, LoopState
from filterloop.tasks.test import test
from filterloop.tasks.train import train


@flow(name="filter-loop", persist_result=False)
def filter_loop(config: str = "demo", overrides: list[str] | None = None) -> dict[str, Any]:
    """Train, score and filter for a number of rounds, and return the run's summary.

    Args:
        config: A recipe's name, or the path of a YAML file on the worker's machine.
        overrides: Settings to change, each as key=value, such as rounds=5.
    """
    with open_run(config, overrides or ()) as run:
        data = intake(run, starting_model(run))
        state = _before_training(run, data)
        for number in range(run.config.rounds):
            if state.stop_reason:
                break
            state = _round.with_options(flow_run_name=f"round {number}")(run.in_round(number), data, state)
        return report_end(run, state, test(run, data, state.best))


def _before_training(run: Run, data: Data) -> LoopState:
    inference = baseline(run, data) if run.config.baseline.enabled else None
    pool = filter_pool(run, data, score(run, inference)) if inference and run.config.baseline.score_pool else None
    state = first_state(run, data, inference.validation if inference else None, pool)
    report_start(run, state)
    return state


@flow(name="round", validate_parameters=False, persist_result=False)
def _round(run: Run, data: Data, before: LoopState) -> LoopState:
    candidate = train(run, data, before.checkpoint, before.pool)
    inference = infer(run, data, candidate, before.pool)
    pool = filter_pool(run, data, score(run, inference))
    after = select(run, before, candidate, inference.validation, pool)
    report_round(run, before, after, candidate, inference.validation, pool)
    return after
