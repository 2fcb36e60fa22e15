"""The executor of a real run: each stage is a Prefect task, skipped if it is cached and retried on a RetryableError."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import prefect
from prefect.cache_policies import NO_CACHE
from prefect.client import base
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.runtime import task_run
from prefect.states import Completed

from filterloop.errors import RetryableError, StopRequested
from filterloop.launch.launchers import cancel_left_jobs
from filterloop.records.summary import StageSummary
from filterloop.report.text import duration_text
from filterloop.runtime.executor import Executor
from filterloop.runtime.lookup import find_stored
from filterloop.runtime.reads import changed_read, storing_reads
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, StageTask
from filterloop.runtime.state import LoopState, Pool
from filterloop.runtime.ui.artifacts import show_round
from filterloop.runtime.ui.live import streaming_to_ui
from filterloop.store.cache import Published, Workspace

T = TypeVar("T")
_Find = Callable[[Stage[T]], tuple[Published | None, list[str]]]
_SOONER: dict[float, float] = {2: 0.1, 4: 0.5}


class PrefectExecutor(Executor):
    computes = True

    def __init__(self) -> None:
        shorten_first_pauses()
        never_reuse_earlier_attempts(_round)

    def stage(self, task: StageTask[..., Any], run: Run, /, *args: Any, **kwargs: Any) -> Any:
        entry, started = task.entry(run), time.monotonic()
        run.record.add_stage(entry)
        try:
            result, was_cached = _as_task(
                run,
                entry,
                lambda: task.describe(run, *args, **kwargs),
                lambda described: find_stored(task, described, run, *args, **kwargs),
            )
        except BaseException as error:
            with suppress(OSError):  # The disk may be full.
                seconds = time.monotonic() - started
                run.record.update_stage(state="failed", interrupted=isinstance(error, StopRequested), seconds=seconds)
            raise
        seconds = time.monotonic() - started
        run.record.update_stage(state="cached" if was_cached else "computed", seconds=seconds)
        run.display.say(f"{entry.title}: {'cached' if was_cached else f'computed in {duration_text(seconds)}'}")
        return result

    def round(self, number: int, work: Callable[[], LoopState]) -> LoopState:
        return _round.with_options(flow_run_name=f"round {number}")(number, work)

    def show_round(self, run: Run, before: Pool, after: Pool) -> None:
        show_round(run, before, after)

    def show_shard(self, run: Run, name: str, folder: Path, outcome: Future[bool]) -> Callable[[], None]:
        return _shard.with_options(task_run_name=lambda: name).submit(run, folder, outcome).wait


@prefect.flow(name="round", validate_parameters=False, persist_result=False)
def _round(number: int, work: Callable[[], LoopState]) -> LoopState:
    return work()


@prefect.task(name="shard", cache_policy=NO_CACHE, persist_result=False)
def _shard(run: Run, folder: Path, has_run_to_its_end: Future[bool]) -> State[None] | None:
    run.shard_loggers[folder] = prefect.get_run_logger()
    return None if has_run_to_its_end.result() else Completed(name="Interrupted")


def _as_task(run: Run, entry: StageSummary, describe: Callable[[], Stage[T]], find: _Find[T]) -> tuple[T, bool]:
    recovery = run.config.recovery
    outcomes: list[tuple[T, bool] | StopRequested] = []

    @prefect.task(
        name=entry.name,
        task_run_name=lambda: entry.title,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=recovery.retries,
        retry_delay_seconds=recovery.retry_seconds,
        retry_condition_fn=lambda task, task_run, state: isinstance(
            state.result(raise_on_failure=False), RetryableError
        ),
    )
    def attempt() -> State[None] | None:
        try:
            result, was_cached = _find_or_compute(run, entry, describe, find, is_first_attempt=task_run.run_count <= 1)
        except StopRequested as halt:
            outcomes.append(halt)
            return Completed(name="Interrupted", message=str(halt))
        except Exception as error:
            if isinstance(error, RetryableError) and task_run.run_count <= recovery.retries:
                cause = str(error).partition("\n")[0]
                run.display.say(f"{entry.title}: {cause}\nRetry {task_run.run_count} of {recovery.retries} follows.")
                raise
            raise run.failure(error)  # noqa: B904 (it sets the cause itself)
        outcomes.append((result, was_cached))
        return Completed(name="Cached") if was_cached else None

    attempt()
    if isinstance(outcomes[0], StopRequested):
        raise outcomes[0]
    return outcomes[0]


def _find_or_compute(
    run: Run, entry: StageSummary, describe: Callable[[], Stage[T]], find: _Find[T], *, is_first_attempt: bool
) -> tuple[T, bool]:
    with run.display.working_on(entry.title):
        described = describe()
        key = described.key(entry.name)

        def build(workspace: Workspace) -> None:
            run.record.update_stage(path=str(workspace.output))
            try:
                with storing_reads(run, workspace.output):
                    with streaming_to_ui(run, entry, workspace.output):
                        described.compute(workspace)
                    # An earlier run's shards would write into what is about to be published.
                    cancel_left_jobs(workspace.output, run.launcher, run.config.recovery.grace_seconds)
            finally:
                describe()  # This raises if an input has been edited in the meantime.

        with run.cache.reserved(key, run.stop_if_due):
            if is_first_attempt and run.reruns.from_scratch(entry.name, entry.round):
                run.cache.discard_progress(key)
            found, notes = find(described)
            for note in notes:
                run.display.say(f"{entry.title} is {note}." if found else f"{entry.title} is computed again: {note}.")
            if not found and (change := changed_read(run, unfinished := run.cache.unfinished_output(key))):
                run.display.say(f"{entry.title} starts without its earlier progress: {change}.")
                cancel_left_jobs(unfinished, run.launcher, run.config.recovery.grace_seconds)
                run.cache.discard_progress(key)
            published = found or run.cache.compute(key, entry.title, run.mlflow_run, build)
            # The stage is still reserved here, so `gc` never sees it unclaimed.
            run.record.update_stage(path=str(published.folder), mlflow_run=published.mlflow_run)
    with run.unless_mlflow_fails():
        run.tracking.tag(run.mlflow_run, f"filterloop.stage.{entry.title}", published.mlflow_run)
    return described.read(published.folder), found is not None


@cache
def shorten_first_pauses() -> None:
    """On SQLite, the server refuses a write that meets another, as a round's start often does. The other takes
    milliseconds, but the client pauses for 2, 4, 8… seconds, and has no setting for that."""
    if with_jitter := vars(base).get("clamped_poisson_interval"):
        vars(base)["clamped_poisson_interval"] = lambda pause, jitter: with_jitter(_SOONER.get(pause, pause), jitter)


def never_reuse_earlier_attempts(subflow: prefect.Flow[..., Any]) -> None:
    """Prefect matches a retry's subflows to the earlier ones by their count, and 3.7 then asks those for results that
    we do not store. Counting on from a fresh number gives each attempt its own, whose stages are found in our cache."""
    context = FlowRunContext.get()
    # Resume does not raise Prefect's count of attempts, so a deployment's run may be a later one at any count.
    if context and context.flow_run and (context.flow_run.deployment_id or context.flow_run.run_count > 1):
        context.task_run_dynamic_keys[prefect.Task(fn=subflow.fn).task_key] = time.time_ns()
