"""How a stage becomes a Prefect task that is skipped when MLflow knows its key, and retried when its fault may pass."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.runtime import task_run
from prefect.states import Completed

from filterloop.config.schema import Config
from filterloop.config.section import Section
from filterloop.errors import RetryableError, StopRequested
from filterloop.launch.launchers import cancel_left_jobs
from filterloop.records.summary import StageSummary
from filterloop.report.text import duration_text
from filterloop.runtime.reads import changed_read, read_check, storing_reads
from filterloop.runtime.run import Run
from filterloop.runtime.ui.live import shown_live
from filterloop.runtime.upgrade import key_before_upgrade
from filterloop.store.cache import Key, Published, Workspace

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class Stage(Generic[T]):
    version: int
    """Raise it whenever a change to the code changes the stage's result."""
    inputs: dict[str, Any]
    """All that the result depends on: settings by value, files by digest."""
    compute: Callable[[Workspace], None]
    """May find an earlier attempt's files in the workspace."""
    read: Callable[[Path], T]
    """Gives the result from the published folder, whether it was computed now or before."""
    outdated_by: Callable[[Path], str | None] = lambda folder: None
    """For inputs that only computing it reveals, and that no key can hold: which has changed since, if any.

    What the user's code has read is checked for every stage, beside this.
    """

    def key(self, name: str) -> Key:
        return Key(name, self.version, self.inputs)


@dataclass(frozen=True)
class StageTask(Generic[P, T]):
    """Calling it gives the stage's result."""

    name: str
    subject: str | None
    describe: Callable[Concatenate[Run, P], Stage[T]]

    def about(self, subject: str) -> Self:
        return replace(self, subject=subject)

    def entry(self, run: Run) -> StageSummary:
        return StageSummary(round=run.round, name=self.name, subject=self.subject, state="running")

    def find(
        self, described: Stage[T], run: Run, /, *args: P.args, **kwargs: P.kwargs
    ) -> tuple[Published | None, list[str]]:
        """Its stored result, with a note if that has an older key; or else what has outdated the latest one."""
        key, since, changes = described.key(self.name), run.reruns.since(self.name, run.round), []
        check_reads = read_check(run)

        def is_current(folder: Path) -> bool:
            changes.append(described.outdated_by(folder) or check_reads(folder))
            return changes[-1] is None

        def key_with(config: Config) -> Key:
            return self.describe(run.seeing(config), *args, **kwargs).key(self.name)

        # An evaluation derives each stage's settings and arguments from its arms and suites.
        has_own_settings = run.requested.evaluate or any(isinstance(arg, Section) for arg in (*args, *kwargs.values()))
        # The run's own result comes first, since its later stages were computed from it.
        earlier = key_before_upgrade(run, self.entry(run).title, key, None if has_own_settings else key_with)
        if earlier and (found := run.cache.find(earlier[0], since, is_current)):
            return found, [earlier[1]]
        found = run.cache.find(key, since, is_current)
        return found, [] if found else list(filter(None, changes[:1]))

    def __call__(self, run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
        entry, started = self.entry(run), time.monotonic()
        run.record.add_stage(entry)
        try:
            result, was_cached = _as_task(
                run,
                entry,
                lambda: self.describe(run, *args, **kwargs),
                lambda described: self.find(described, run, *args, **kwargs),
            )
        except BaseException as error:
            with suppress(OSError):  # the disk may be full
                seconds = time.monotonic() - started
                run.record.update_stage(state="failed", interrupted=isinstance(error, StopRequested), seconds=seconds)
            raise
        seconds = time.monotonic() - started
        run.record.update_stage(state="cached" if was_cached else "computed", seconds=seconds)
        run.display.say(f"{entry.title}: {'cached' if was_cached else f'computed in {duration_text(seconds)}'}")
        return result


def stage(
    name: str, subject: str | None = None
) -> Callable[[Callable[Concatenate[Run, P], Stage[T]]], StageTask[P, T]]:
    """Turns a function that describes a stage into one that gives its result."""
    return lambda describe: StageTask(name, subject, describe)


def read_once(read: Callable[[Path], T]) -> Callable[[Path], T]:
    """For what a stage reads from its finished output both before and after that folder is published."""
    results: list[T] = []

    def remembering(folder: Path) -> T:
        if not results:
            results.append(read(folder))
        return results[0]

    return remembering


_Find = Callable[[Stage[T]], tuple[Published | None, list[str]]]


def _as_task(run: Run, entry: StageSummary, describe: Callable[[], Stage[T]], find: _Find[T]) -> tuple[T, bool]:
    recovery = run.config.recovery
    outcomes: list[tuple[T, bool] | StopRequested] = []

    @task(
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
                    with shown_live(run, entry, workspace.output):
                        described.compute(workspace)
                    # Such as the shards of an earlier run, which would write into what is about to be published.
                    cancel_left_jobs(workspace.output, run.launcher, run.config.recovery.grace_seconds)
            finally:
                describe()  # raises if an input has been edited in the meantime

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
            # While it is still reserved, so that `gc` never sees it unclaimed.
            run.record.update_stage(path=str(published.folder), mlflow_run=published.mlflow_run)
    with run.unless_mlflow_fails():
        run.tracking.tag(run.mlflow_run, f"filterloop.stage.{entry.title}", published.mlflow_run)
    return described.read(published.folder), found is not None
