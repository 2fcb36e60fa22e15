"""Scoring a config's model on its training samples, for use beside any trainer."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from filterloop.api.subcommand import run_subcommand
from filterloop.errors import StageFailed
from filterloop.records.stored import read_table
from filterloop.report.tables import require_writable, write_scores
from filterloop.runtime.request import Request
from filterloop.store.home import Home


@dataclass(frozen=True)
class Scored:
    id: str
    score: float | None
    """The mean score from 0 to 1, or None if no rollout could be run and graded."""
    low: float | None
    high: float | None
    """`low` and `high` bound the score's confidence interval."""
    status: str
    """`trainable`, `too_hard`, `too_easy` or `broken`."""
    rollouts: int
    graded: int
    truncated_share: float | None
    """The share that was cut off at the limit on tokens or turns."""


def score(
    config: str | Path, overrides: Sequence[str] = (), *, out: str | Path | None = None, rerun: bool = False
) -> list[Scored]:
    """A result for each training sample, in order. `out` gets them too, as `filter` reads them.

    Raise BadInput or StageFailed. Progress goes to stderr. Any thread may call it, any number of times.
    """
    if out:
        require_writable(Path(out), Request.to_score(str(config), overrides).resolve(Home.locate()).config)
    with TemporaryDirectory() as scratch:
        scores = Path(scratch, "scores.parquet")
        options = [f"--out={scores}", *(["--rerun"] if rerun else [])]
        run_subcommand("score", str(config), overrides, options, Path(scratch))
        if not scores.exists():
            raise StageFailed("Scoring was stopped. It goes on from where it was when it is called again.")
        if out:
            write_scores(scores, Path(out))
        columns = [field.name for field in dataclasses.fields(Scored)]
        return [Scored(**row) for row in read_table(scores, columns).to_pylist()]
