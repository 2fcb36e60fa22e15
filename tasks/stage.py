"""How a stage becomes a Prefect task that is skipped when MLflow knows its key."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed

from filterloop.errors import StageFailed
from filterloop.records.summary import StageSummary
from filterloop.report.text import duration_text
from filterloop.store.cache import Key, Workspace
from filterloop.tasks.run import Run

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class Stage(Generic[T]):
    version: int
    """Raise it whenever a change to the code changes the stage's result."""
    inputs: dict[str, Any]
    """All that the result depends on: settings by value, files by digest."""
    compute: Callable[[Workspace], None]
    read: Callable[[Path], T]
    """Gives the result from the published folder, whether it was computed now or before."""


def stage(
    name: str, subject: str | None = None
) -> Callable[[Callable[Concatenate[Run, P], Stage[T]]], Callable[Concatenate[Run, P], T]]:
    """Turns a function that describes a stage into one that gives its result."""

    def decorate(describe: Callable[Concatenate[Run, P], Stage[T]]) -> Callable[Concatenate[Run, P], T]:
        @functools.wraps(describe)
        def call(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
            entry = StageSummary(round=run.round, name=name, subject=subject, state="running")
            results: list[T] = []

            @task(name=name, task_run_name=entry.title, cache_policy=NO_CACHE, persist_result=False)
            def as_task() -> object:
                result, was_cached = _find_or_compute(run, entry, lambda: describe(run, *args, **kwargs))
                results.append(result)
                return Completed(name="Cached") if was_cached else None

            as_task()
            return results[0]

        return call

    return decorate


def _find_or_compute(run: Run, entry: StageSummary, describe: Callable[[], Stage[T]]) -> tuple[T, bool]:
    started = time.monotonic()
    run.record.add_stage(entry)
    try:
        with run.display.working_on(entry.title):
            described = describe()
            key = Key(entry.name, described.version, described.inputs)

            def build(workspace: Workspace) -> None:
                run.record.update_stage(path=str(workspace.output))
                described.compute(workspace)
                if changed := [name for name, value in describe().inputs.items() if value != key.inputs[name]]:
                    raise StageFailed(f"The {' and '.join(changed)} changed while {entry.title} ran. Run again.")

            with run.cache.reserved(key):
                found = run.cache.find(key)
                published = found or run.cache.compute(key, entry.title, run.mlflow_run, build)
        result = described.read(published.folder)
    except BaseException:
        run.record.update_stage(state="failed", seconds=time.monotonic() - started)
        raise
    seconds = time.monotonic() - started
    run.record.update_stage(state="cached" if found else "computed", path=str(published.folder), seconds=seconds)
    run.tracking.tag(run.mlflow_run, f"filterloop.stage.{entry.title}", published.mlflow_run)
    run.display.say(f"{entry.title}: {'cached' if found else f'computed in {duration_text(seconds)}'}")
    return result, found is not None
