"""A dry run: each stage of the flow is looked up in the store, and none is computed."""

from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from filterloop.flows.order import run_alignment, run_loop
from filterloop.launch.placement import Placer
from filterloop.records.summary import PlannedStage, RunSummary
from filterloop.runtime.executor import Executor, Unknown, unknown_among
from filterloop.runtime.lookup import find_stored
from filterloop.runtime.reads import changed_read
from filterloop.runtime.request import Order
from filterloop.runtime.run import Run
from filterloop.runtime.stage import StageTask
from filterloop.store.home import Home
from filterloop.store.key_changes import explain_miss
from filterloop.store.runs import RunRecord
from filterloop.tasks.model import starting_model


def plan_run(order: Order, home: Home) -> list[PlannedStage]:
    started = datetime.now(UTC).isoformat()
    summary = RunSummary(
        run="dry-run", config=order.config_name, started=started, resumes=order.resumes, fork=order.fork
    )
    planner = _Planner()
    with closing(Placer(home.subfolder("links"))) as placer:
        run = Run(order.config, home, RunRecord(home, summary), planner, placer, order.reruns, lambda message: None)
        run.open_store()
        placer.require_all_rounds(order.config)
        (run_alignment if order.config.align else run_loop)(run, starting_model(run))
    return planner.stages


class _Planner(Executor):
    def __init__(self) -> None:
        self.stages: list[PlannedStage] = []

    def stage(self, task: StageTask[..., Any], run: Run, /, *args: Any, **kwargs: Any) -> Any:
        entry = task.entry(run)

        def note(state: str, why: list[str]) -> None:
            self.stages.append(PlannedStage.model_validate(entry.model_dump() | {"state": state, "why": why}))

        if run.reruns.from_scratch(entry.name, entry.round):
            note("compute", ["--rerun asks for it"])
            return Unknown(entry.title)
        if (unknown := unknown_among(run.waits_for, *args, *kwargs.values())) is not None:
            note("depends", [f"it follows from {unknown.origin}"])
            return unknown
        described = task.describe(run, *args, **kwargs)
        key, notes = described.key(entry.name), list[str]()
        has_progress = run.cache.work_folder(key).exists()
        if not has_progress or not run.home.is_locked(key.name):
            with run.cache.reserved(key):
                found, notes = find_stored(task, described, run, *args, **kwargs)
            if found:
                note("cached", notes)
                return described.read(found.folder)
        why = ["it is unfinished, and goes on from its progress"] if has_progress else []
        if has_progress and (change := changed_read(run, run.cache.unfinished_output(key))):
            why = [f"it is unfinished, and starts without its progress: {change}"]
        why += ["an unfinished --rerun asks for it"] if run.reruns.since(entry.name, entry.round) else []
        note("compute", why or notes or explain_miss(run.home, entry.title, key))
        return Unknown(entry.title)
