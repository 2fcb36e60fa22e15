"""A flow's order of stages is written once. An executor says what happens at each: a run, a dry run or a check."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from filterloop.runtime.state import LoopState, Pool

if TYPE_CHECKING:
    from filterloop.runtime.run import Run
    from filterloop.runtime.stage import StageTask

P = ParamSpec("P")
T = TypeVar("T")


class Executor(ABC):
    computes = False
    """Only a real run computes, reports and saves. Other executors give `Unknown` for results that they lack."""

    @abstractmethod
    def stage(self, task: "StageTask[..., Any]", run: "Run", /, *args: Any, **kwargs: Any) -> Any: ...

    def round(self, number: int, work: Callable[[], LoopState]) -> LoopState:
        return work()

    def show_round(self, run: "Run", before: Pool, after: Pool) -> None:  # noqa: B027
        """Show a finished round wherever the run is watched."""

    def show_shard(self, run: "Run", name: str, folder: Path, outcome: Future[bool]) -> Callable[[], None]:
        """Show an inference worker until it has its `outcome`. Return a function that waits until that is done."""
        return lambda: None


@dataclass(frozen=True, eq=False)
class Unknown:
    """Stands for the result of a stage that was not computed, and for any part of it.

    It is false and equal to nothing, so a flow goes on as if no reason to stop or to skip had come up.
    """

    origin: str

    def __getattr__(self, name: str) -> "Unknown":
        return self

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return False


def unknown_among(*values: object) -> Unknown | None:
    """Return the first unknown value, or the first unknown field of one."""
    for value in values:
        if isinstance(value, Unknown):
            return value
        parts = (getattr(value, field.name) for field in fields(value)) if is_dataclass(value) else ()
        if (found := unknown_among(*parts)) is not None:
            return found
    return None


def derived(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a flow's step that works on stages' results. If one of them is unknown, so is its own."""

    @wraps(function)
    def unless_unknown(*args: P.args, **kwargs: P.kwargs) -> T:
        unknown = unknown_among(*args, *kwargs.values())
        return function(*args, **kwargs) if unknown is None else cast(T, unknown)

    return unless_unknown
