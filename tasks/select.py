"""Select: what the next round starts from, the best checkpoint so far, and whether to stop."""

from pathlib import Path

from filterloop.curriculum.filtering import why_pool_is_too_small
from filterloop.curriculum.selection import Standing, Verdict, judge
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.summary import Evaluation
from filterloop.store.cache import Workspace
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Data, LoopState, Pool


def first_state(run: Run, data: Data, validation: Evaluation | None, filtered: Pool | None) -> LoopState:
    pool = filtered or data.whole_pool
    score = validation.score if validation else None
    standing = Standing(current=score, best=score, last_gain=score)
    return LoopState(data.start, pool, standing, best=data.start, stop_reason=shortage(run, pool))


@stage("select")
def select(run: Run, before: LoopState, candidate: Checkpoint, validation: Evaluation, pool: Pool) -> Stage[LoopState]:
    def compute(workspace: Workspace) -> None:
        verdict = judge(validation.score, before.standing, run.config.select)
        verdict.write(workspace.output / "verdict.json")
        run.tracking.log_metrics(workspace.mlflow_run, {"validation": validation.score, "accepted": verdict.accepted})

    def read(folder: Path) -> LoopState:
        verdict = Verdict.read(folder / "verdict.json")
        # A refused checkpoint's scores chose the new pool, so that goes with it.
        checkpoint, next_pool = (candidate, pool) if verdict.accepted else (before.checkpoint, before.pool)
        best, best_round = (candidate, run.round) if verdict.is_best else (before.best, before.best_round)
        stop_reason = shortage(run, next_pool) or verdict.stop_reason
        return LoopState(checkpoint, next_pool, verdict.standing, best, best_round, verdict.accepted, stop_reason)

    inputs = {
        "weights": run.digests.weights(candidate),
        "validation": validation.score,
        "standing": before.standing.model_dump(),
        "select": run.config.select.keyed(),
        "round": run.round,
    }
    return Stage(1, inputs, compute, read)


def shortage(run: Run, pool: Pool) -> str | None:
    return why_pool_is_too_small(pool.size, pool.dropped, run.config.filter.min_samples)
