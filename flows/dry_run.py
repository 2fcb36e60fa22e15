"""A dry run: the stages in the flow's order, each looked up and none computed.

It repeats that order, since it must go on past results that it does not have. Tests compare it with real runs.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from filterloop.config.align_defaults import sft_data, trains_reward_model
from filterloop.config.loading import needs_ptx
from filterloop.curriculum.adaptive.policy import needs_similarity
from filterloop.flows.fork import inherited_state
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.summary import Fork, PlannedStage, RunSummary
from filterloop.runtime.reads import changed_read
from filterloop.runtime.request import Order
from filterloop.runtime.run import Run
from filterloop.runtime.stage import StageTask
from filterloop.runtime.state import LoopState
from filterloop.store.home import Home
from filterloop.store.hub import TINY_MODELS, find_model
from filterloop.store.key_changes import explain_miss
from filterloop.store.runs import RunRecord
from filterloop.tasks.baseline import baseline, revalidate_best, revalidate_current
from filterloop.tasks.filter import filter_pool
from filterloop.tasks.fit import reward_model, sft
from filterloop.tasks.infer import infer
from filterloop.tasks.intake import intake
from filterloop.tasks.model import tiny_model
from filterloop.tasks.replies import examples, preferences, with_ptx
from filterloop.tasks.score import score
from filterloop.tasks.select import first_state, select
from filterloop.tasks.similarity import with_similarity
from filterloop.tasks.test import test_best, test_start
from filterloop.tasks.train import train


@dataclass(frozen=True)
class _Unknown:
    """Stands for the result of a stage that would be computed, and for anything that is made from it."""

    origin: str

    def __getattr__(self, name: str) -> "_Unknown":
        return self


def plan_run(order: Order, home: Home) -> list[PlannedStage]:
    summary = RunSummary(run="dry-run", config=order.config_name, started="", resumes=order.resumes, fork=order.fork)
    record = RunRecord(home, summary)
    run = Run(order.config, home, record, order.reruns, log=lambda message: None)
    with closing(run.placer):
        run.placer.require_all_rounds(order.config)
        planner = _Planner()
        planner.walk(run, order.fork)
    return planner.stages


class _Planner:
    def __init__(self) -> None:
        self.stages: list[PlannedStage] = []

    def walk(self, run: Run, fork: Fork | None) -> None:
        config, visit = run.config, self._visit
        start = visit(tiny_model, run) if config.model in TINY_MODELS else find_model(config)
        run, start = self._align(run, start)
        data = visit(intake, run, start)
        data = visit(with_ptx, run, data) if needs_ptx(config) else data
        data = visit(with_similarity, run, data) if needs_similarity(config) else data
        state, checkpoint, pool = self._inherit(run, data, fork) if fork else self._begin(run, data)
        for number in range(fork.round if fork else 0, config.rounds):
            if isinstance(state, LoopState) and state.stop_reason:
                break
            now = run.in_round(number)
            candidate = visit(train, now, data, checkpoint, pool)
            inference = visit(infer, now, data, candidate, pool)
            kept = visit(filter_pool, now, data, visit(score, now, data, inference))
            # Select's key holds no pool, so it can be cached while the state that it gives is not known.
            selected = visit(select, now, state, candidate, inference.validation, pool if _is_unknown(kept) else kept)
            state = kept if _is_unknown(kept) and not _is_unknown(selected) else selected
            checkpoint, pool = state.checkpoint, state.pool
        if config.test.enabled and config.data.test is not None:
            visit(test_start, run, data, data.start)
            if _is_unknown(state) or state.best != data.start:
                visit(test_best, run, data, state.best)

    def _align(self, run: Run, start: Any) -> tuple[Run, Any]:
        """The loop's run, and its starting model, which stands for all that is not known of either."""
        if not (settings := run.config.align):
            return run, start
        visit = self._visit
        pairs = visit(preferences, run, start) if settings.preferences else None
        run, start = (run, pairs) if _is_unknown(pairs) else (run.with_pairs(pairs) if pairs else run, start)
        if settings.sft.enabled:
            own = sft_data(run.config)
            tuned = visit(sft, run, start, visit(examples, run, start, own, "align.sft.data") if own else pairs)
            start = _derive(lambda folder: Checkpoint(model=folder), tuned.model)
        if trains_reward_model(run.config):
            judge = visit(reward_model, run, start, pairs)
            return (run, judge) if _is_unknown(judge) else (run.with_reward_model(judge.model), start)
        return run, start

    def _begin(self, run: Run, data: Any) -> tuple[Any, Any, Any]:
        """The first state; and its checkpoint and pool, which may be known where it is not."""
        settings, visit = run.config.baseline, self._visit
        inference = visit(baseline, run, data) if settings.enabled else None
        filtered = visit(filter_pool, run, data, visit(score, run, data, inference)) if settings.score_pool else None
        state = _derive(first_state, run, data, inference.validation if inference else None, filtered)
        return state, data.start, _derive(first_state, run, data, None, filtered).pool

    def _inherit(self, run: Run, data: Any, fork: Fork) -> tuple[Any, Any, Any]:
        if _is_unknown(data):
            return data, data, data
        state, scores_still_hold = inherited_state(run, data, fork)
        if scores_still_hold:
            return state, state.checkpoint, state.pool
        self._visit(revalidate_current, run, data, state.checkpoint)
        if state.best != state.checkpoint:
            self._visit(revalidate_best, run, data, state.best)
        return _Unknown("the new validation scores"), state.checkpoint, state.pool

    def _visit(self, task: StageTask[..., Any], run: Run, *arguments: Any) -> Any:
        entry = task.entry(run)

        def note(state: str, why: list[str]) -> None:
            self.stages.append(PlannedStage.model_validate(entry.model_dump() | {"state": state, "why": why}))

        described = _derive(task.describe, run, *arguments)
        if run.reruns.from_scratch(entry.name, entry.round):
            note("compute", ["--rerun asks for it"])
        elif isinstance(described, _Unknown):
            note("depends", [f"it follows from {described.origin}"])
            return described
        else:
            since = run.reruns.since(entry.name, entry.round)
            key = described.key(entry.name)
            has_progress = run.cache.work_folder(key).exists()
            notes: list[str] = []
            if not has_progress or not run.home.is_locked(key.name):
                with run.cache.reserved(key):
                    found, notes = task.find(described, run, *arguments)
                if found:
                    note("cached", notes)
                    return described.read(found.folder)
            why = ["it is unfinished, and goes on from its progress"] if has_progress else []
            if has_progress and (change := changed_read(run, run.cache.unfinished_output(key))):
                why = [f"it is unfinished, and starts without its progress: {change}"]
            why += ["an unfinished --rerun asks for it"] if since else []
            note("compute", why or notes or explain_miss(run.home, entry.title, key))
        return _Unknown(entry.title)


def _is_unknown(value: Any) -> bool:
    return isinstance(value, _Unknown)


def _derive(function: Callable[..., Any], *arguments: Any) -> Any:
    return next(filter(_is_unknown, arguments), None) or function(*arguments)
