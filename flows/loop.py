"""The filter loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from prefect import flow

from filterloop.config.loading import needs_ptx
from filterloop.curriculum.adaptive.policy import needs_similarity
from filterloop.errors import StopRequested
from filterloop.flows.deployed import deployed_flow, never_reuse_earlier_attempts, shorten_first_pauses
from filterloop.flows.fork import inherit, save_state
from filterloop.flows.preflight import after_preflight
from filterloop.records.checkpoints import Checkpoint
from filterloop.runtime.lifetime import open_run
from filterloop.runtime.preflight import loop_stages
from filterloop.runtime.reporting import report_baseline, report_end, report_round, report_standing
from filterloop.runtime.request import Request
from filterloop.runtime.run import Run
from filterloop.runtime.state import Data, LoopState
from filterloop.runtime.ui.artifacts import show_round
from filterloop.tasks.baseline import baseline
from filterloop.tasks.filter import filter_pool
from filterloop.tasks.infer import infer
from filterloop.tasks.intake import intake
from filterloop.tasks.model import starting_model
from filterloop.tasks.replies import with_ptx
from filterloop.tasks.score import score
from filterloop.tasks.select import first_state, select
from filterloop.tasks.similarity import with_similarity
from filterloop.tasks.test import test
from filterloop.tasks.train import train


@deployed_flow("filter-loop")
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
        resume: An earlier run to go on with, by the 8 characters that end its name. Its settings replace the config.
        from_round: With resume: keep that run's rounds before this one, whatever has changed.
        rerun: Stages to compute although they are cached, each as train or as train:2.
    """
    with open_run(Request(config, overrides or (), resume, from_round, rerun or ())) as run:
        run_loop(run, has_round=lambda number, state: number < run.config.rounds)
    return run.record.summary.model_dump(mode="json")


def run_loop(run: Run, has_round: Callable[[int, LoopState], bool], start: Checkpoint | None = None) -> None:
    shorten_first_pauses()
    never_reuse_earlier_attempts(_round)
    data, fork = intake(run, start or starting_model(run)), run.record.summary.fork
    data = with_ptx(run, data) if needs_ptx(run.config) else data
    data = with_similarity(run, data) if needs_similarity(run.config) else data
    state, number = (inherit(run, data, fork), fork.round) if fork else (_before_training(run, data), 0)
    save_state(run, data, state, before_round=number)
    report_standing(run, state)
    while not state.stop_reason and has_round(number, state):
        state = _round.with_options(flow_run_name=f"round {number}")(run, number, data, state)
        number += 1
    report_end(run, state, test(run, data, state.best))


def _before_training(run: Run, data: Data) -> LoopState:
    if not run.config.baseline.enabled:
        return first_state(run, data, None, None)
    upcoming = partial(loop_stages, run.config, run.placer, data.start, data.report)
    inference = after_preflight(baseline, upcoming)(run, data)
    pool = filter_pool(run, data, score(run, data, inference)) if run.config.baseline.score_pool else None
    report_baseline(run, inference)
    return first_state(run, data, inference.validation, pool)


@flow(name="round", validate_parameters=False, persist_result=False)
def _round(loop: Run, number: int, data: Data, before: LoopState) -> LoopState:
    run = loop.in_round(number)
    upcoming = partial(loop_stages, loop.config, loop.placer, data.start, data.report, number)
    try:
        candidate = after_preflight(train, upcoming)(run, data, before.checkpoint, before.pool)
        inference = infer(run, data, candidate, before.pool)
        pool = filter_pool(run, data, score(run, data, inference))
        after = select(run, before, candidate, inference.validation, pool)
    except StopRequested as halt:
        return replace(before, stop_reason=str(halt))
    save_state(run, data, after, before_round=number + 1)
    report_round(run, before, after, candidate, inference, pool)
    show_round(run, before.pool, pool)
    return after
