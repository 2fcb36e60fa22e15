"""What a stage is. The run's executor decides what a call of one does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from filterloop.records.summary import StageSummary
from filterloop.runtime.request import STAGE_NAMES, FlowPart
from filterloop.runtime.run import Run
from filterloop.store.cache import Key, Workspace

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class Stage(Generic[T]):
    version: int
    """Raise the version whenever a change to the code changes the stage's result."""
    inputs: dict[str, Any]
    """All that the result depends on: settings by value, files by digest."""
    compute: Callable[[Workspace], None]
    """This writes the result. It may find an earlier attempt's files in the workspace."""
    read: Callable[[Path], T]
    """This reads the result from the published folder, whether it was computed now or before."""
    outdated_by: Callable[[Path], str | None] = lambda folder: None
    """This says which input has changed, of those that only computing the stage reveals and so no key can hold.

    What the user's code has read is checked for every stage, beside this.
    """

    expires: bool = False
    """Whether an input cannot be known at all, so that only this run and those that resume it may reuse the result."""

    def key(self, name: str) -> Key:
        return Key(name, self.version, self.inputs)


@dataclass(frozen=True)
class StageTask(Generic[P, T]):
    """A flow calls this, and gets the stage's result."""

    name: str
    subject: str | None
    describe: Callable[Concatenate[Run, P], Stage[T]]

    def about(self, subject: str) -> Self:
        return replace(self, subject=subject)

    def entry(self, run: Run) -> StageSummary:
        return StageSummary(round=run.round, name=self.name, subject=self.subject, state="running")

    def __call__(self, run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = run.executor.stage(self, run, *args, **kwargs)
        return result


def stage(
    name: str, subject: str | None = None, *, parts: Iterable[FlowPart] = ("loop",)
) -> Callable[[Callable[Concatenate[Run, P], Stage[T]]], StageTask[P, T]]:
    """Turn a function that describes a stage into one that gives its result. `parts` says where it runs."""
    for part in parts:
        STAGE_NAMES[part].add(name)
    return lambda describe: StageTask(name, subject, describe)


def read_once(read: Callable[[Path], T]) -> Callable[[Path], T]:
    """Cache what a stage reads from its output, which it needs both before and after that is published."""
    results: list[T] = []

    def remembering(folder: Path) -> T:
        if not results:
            results.append(read(folder))
        return results[0]

    return remembering


def side_effect(function: Callable[Concatenate[Run, P], None]) -> Callable[Concatenate[Run, P], None]:
    """Mark a flow's step that reports or saves. A dry run and a check pass over it."""

    @wraps(function)
    def in_a_real_run(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if run.executor.computes:
            function(run, *args, **kwargs)

    return in_a_real_run
