"""The order of the stages. A run, a dry run and a check all call these functions, each with its own executor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from filterloop.config.align_defaults import sft_data, trains_reward_model
from filterloop.config.loading import needs_ptx
from filterloop.curriculum.policies import needs_similarity
from filterloop.errors import StopRequested
from filterloop.flows.fork import inherit, save_state
from filterloop.records.checkpoints import Checkpoint
from filterloop.runtime.defaults import decide_by_data, decide_by_model, without_automatic_validation
from filterloop.runtime.executor import derived
from filterloop.runtime.preflight import (
    after_preflight,
    loop_stages,
    scoring_stages,
    stages_from_alignment,
)
from filterloop.runtime.reporting import (
    report_baseline,
    report_end,
    report_pairs,
    report_reward_model,
    report_round,
    report_scores,
    report_sft,
    report_standing,
)
from filterloop.runtime.reward_models import critic_for
from filterloop.runtime.run import Run
from filterloop.runtime.state import Data, LoopState
from filterloop.tasks.baseline import baseline
from filterloop.tasks.filter import filter_pool
from filterloop.tasks.fit import reward_model, sft
from filterloop.tasks.infer import infer
from filterloop.tasks.intake import intake
from filterloop.tasks.replies import examples, preferences, with_ptx
from filterloop.tasks.score import score
from filterloop.tasks.select import first_state, next_state, select, with_baseline
from filterloop.tasks.similarity import with_similarity
from filterloop.tasks.test import test
from filterloop.tasks.train import train


def run_loop(run: Run, start: Checkpoint, has_round: Callable[[int, LoopState], bool] | None = None) -> None:
    decide_by_model(run, start)
    data, fork = intake(run, start), run.record.summary.fork
    decide_by_data(run, data.report)
    data = with_ptx(run, data) if needs_ptx(run.config) else data
    data = with_similarity(run, data) if needs_similarity(run.config) else data
    state, number = (inherit(run, data, fork), fork.round) if fork else (_before_training(run, data), 0)
    save_state(run, data, state, before_round=number)
    report_standing(run, state)
    while not state.stop_reason and (has_round(number, state) if has_round else number < run.config.rounds):
        state = run.executor.round(number, partial(_round, run, number, data, state))
        number += 1
    report_end(run, state, test(run, data, state.best))


def _before_training(run: Run, data: Data) -> LoopState:
    if not run.config.baseline.enabled:
        return first_state(run, data, data.whole_pool)
    upcoming = partial(loop_stages, run.config, run.placer, data.start, data.report)
    inference = after_preflight(baseline, upcoming)(run, data)
    pool = filter_pool(run, data, score(run, data, inference)) if run.config.baseline.score_pool else data.whole_pool
    report_baseline(run, inference)
    return with_baseline(first_state(run, data, pool), inference.validation)


def _round(loop: Run, number: int, data: Data, before: LoopState) -> LoopState:
    run = loop.in_round(number)
    upcoming = partial(loop_stages, loop.config, loop.placer, data.start, data.report, number)
    try:
        candidate = after_preflight(train, upcoming)(run, data, before.checkpoint, before.pool)
        inference = infer(run, data, candidate, before.pool)
        pool = filter_pool(run, data, score(run, data, inference))
        verdict = select(run, before, candidate, inference.validation)
    except StopRequested as halt:
        return replace(before, stop_reason=str(halt))
    after = next_state(run, before, verdict, candidate, inference.validation, pool)
    save_state(run, data, after, before_round=number + 1)
    report_round(run, before, after, candidate, inference, pool)
    return after


def run_alignment(run: Run, start: Checkpoint) -> None:
    """Run SFT and train a reward model, as far as the config asks for them, and then run the loop."""
    settings, pairs = run.config.align, None
    assert settings
    decide_by_model(run, start)
    derived(critic_for)(run.config, start, lambda message: None)  # A named critic that is unfit fails before SFT.
    if settings.preferences:
        run = run.with_pairs(pairs := preferences(run, start))
        report_pairs(run, pairs)
    if settings.sft.enabled:
        sft_rows = examples(run, start, own, "align.sft.data") if (own := sft_data(run.config)) else pairs
        assert sft_rows is not None
        upcoming = partial(stages_from_alignment, run.config, run.placer, start, sft_rows, pairs)
        tuned = after_preflight(sft, upcoming)(run, start, sft_rows)
        report_sft(run, tuned)
        start = tuned.checkpoint
    if trains_reward_model(run.config):
        assert pairs is not None
        upcoming = partial(stages_from_alignment, run.config, run.placer, start, None, pairs)
        trained = after_preflight(reward_model, upcoming)(run, start, pairs)
        report_reward_model(run, trained)
        run = run.with_reward_model(trained.model)
    run_loop(run, start)


def run_scoring(run: Run, start: Checkpoint) -> None:
    decide_by_model(run, start)
    run = run.seeing(without_automatic_validation(run.config))  # Every sample is to get its score.
    data = intake(run, start)
    upcoming = partial(scoring_stages, run.config, run.placer, data.start, data.report)
    inference = after_preflight(baseline, upcoming)(run, data)
    report_baseline(run, inference)
    report_scores(run, score(run, data, inference))
