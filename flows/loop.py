"""The filter loop."""

from dataclasses import replace
from typing import Any

from prefect import flow

from filterloop.errors import Halted
from filterloop.flows.subflows import never_reuse_earlier_attempts
from filterloop.tasks.baseline import baseline
from filterloop.tasks.filter import filter_pool
from filterloop.tasks.fork import inherit, save_state
from filterloop.tasks.infer import infer
from filterloop.tasks.intake import intake
from filterloop.tasks.lifetime import open_run
from filterloop.tasks.model import starting_model
from filterloop.tasks.report import report_baseline, report_end, report_round, report_standing
from filterloop.tasks.request import Request
from filterloop.tasks.run import Run
from filterloop.tasks.score import score
from filterloop.tasks.select import first_state, select
from filterloop.tasks.state import Data, LoopState
from filterloop.tasks.test import test
from filterloop.tasks.train import train


@flow(name="filter-loop", persist_result=False)
def filter_loop(
    config: str = "demo",
    overrides: list[str] | None = None,
    resume: str | None = None,
    from_round: int | None = None,
    rerun: list[str] | None = None,
) -> dict[str, Any]:
    """Train, score and filter for a number of rounds, and return the run's summary.

    Args:
        config: A recipe's name, or the path of a YAML file on the worker's machine.
        overrides: Settings to change, each as key=value, such as rounds=5.
        resume: The name of an earlier run, whose settings are used in place of `config`.
        from_round: With `resume`: keep that run's rounds before this one, whatever has changed.
        rerun: Stages to compute although they are cached, each as train or as train:2.
    """
    never_reuse_earlier_attempts(_round)
    with open_run(Request(config, overrides or (), resume, from_round, rerun or ())) as run:
        data, fork = intake(run, starting_model(run)), run.record.summary.fork
        state = inherit(run, data, fork) if fork else _before_training(run, data)
        first_round = fork.round if fork else 0
        save_state(run, data, state, before_round=first_round)
        report_standing(run, state)
        for number in range(first_round, run.config.rounds):
            if state.stop_reason:
                break
            state = _round.with_options(flow_run_name=f"round {number}")(run, number, data, state)
        report_end(run, state, test(run, data, state.best))
    return run.record.summary.model_dump(mode="json")


def _before_training(run: Run, data: Data) -> LoopState:
    inference = baseline(run, data) if run.config.baseline.enabled else None
    pool = filter_pool(run, data, score(run, inference)) if inference and run.config.baseline.score_pool else None
    validation = inference.validation if inference else None
    report_baseline(run, validation)
    return first_state(run, data, validation, pool)


@flow(name="round", validate_parameters=False, persist_result=False)
def _round(loop: Run, number: int, data: Data, before: LoopState) -> LoopState:
    run = loop.in_round(number)
    try:
        candidate = train(run, data, before.checkpoint, before.pool)
        inference = infer(run, data, candidate, before.pool)
        pool = filter_pool(run, data, score(run, inference))
        after = select(run, before, candidate, inference.validation, pool)
    except Halted as halt:
        return replace(before, stop_reason=str(halt))
    save_state(run, data, after, before_round=number + 1)
    report_round(run, before, after, candidate, inference.validation, pool)
    return after
