"""Select: what the next round starts from, the best checkpoint so far, and whether to stop."""

from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

from filterloop.curriculum.evaluation import paired_scores
from filterloop.curriculum.rules import why_pool_is_too_small
from filterloop.curriculum.selection import Rival, Standing, Verdict, judge
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.summary import Evaluation
from filterloop.runtime.executor import Unknown, derived
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, stage
from filterloop.runtime.state import Data, LoopState, Pool
from filterloop.store.cache import Workspace


@derived
def first_state(run: Run, data: Data, pool: Pool) -> LoopState:
    return LoopState(data.start, pool, Standing(), best=data.start, stop_reason=shortage(run, pool))


def with_baseline(state: LoopState, validation: Evaluation) -> LoopState:
    """Round 0 can be planned before the baseline is known, so only the standing waits for it."""
    if isinstance(state, Unknown):
        return state
    if isinstance(validation, Unknown):
        return replace(state, standing=cast(Standing, validation))
    score, files = validation.score, dict.fromkeys(get_args(Rival), validation.rollouts) if validation.rollouts else {}
    return replace(state, standing=Standing(current=score, best=score, last_gain=score), validations=files)


@stage("select", parts=["round"])
def select(run: Run, before: LoopState, candidate: Checkpoint, validation: Evaluation) -> Stage[Verdict]:
    paired = _paired_gains(run, before, validation)

    def compute(workspace: Workspace) -> None:
        verdict = judge(validation.score, before.standing, run.config.select, paired)
        verdict.write(workspace.output / "verdict.json")
        run.tracking.log_metrics(workspace.mlflow_run, {"validation": validation.score, "accepted": verdict.accepted})

    def read(folder: Path) -> Verdict:
        if "best" in paired:
            gain = f"{paired['best']:+.3f}"
            run.display.say(f"On the validation samples graded for both, it differs from the best so far by {gain}.")
        return Verdict.read(folder / "verdict.json")

    inputs = {
        "weights": run.digests.weights(candidate),
        "validation": validation.score,
        "standing": before.standing.model_dump(),
        "select": run.config.select.keyed(),
        "round": run.round,
    }
    return Stage(1, inputs | ({"paired gains": paired} if paired else {}), compute, read)


@derived
def next_state(
    run: Run, before: LoopState, verdict: Verdict, candidate: Checkpoint, validation: Evaluation, pool: Pool
) -> LoopState:
    # A refused checkpoint's scores chose the new pool, so that goes with it.
    checkpoint, next_pool = (candidate, pool) if verdict.accepted else (before.checkpoint, before.pool)
    best, best_round = (candidate, run.round) if verdict.is_best else (before.best, before.best_round)
    stop_reason = shortage(run, next_pool) or verdict.stop_reason
    is_gain = verdict.standing.rounds_without_gain == 0
    becomes: dict[Rival, bool] = {"current": verdict.accepted, "best": verdict.is_best, "last_gain": is_gain}
    own = validation.rollouts if validation.score is not None else None
    files = before.validations | {name: own for name, does in becomes.items() if does and own}
    return LoopState(checkpoint, next_pool, verdict.standing, best, best_round, verdict.accepted, stop_reason, files)


def _paired_gains(run: Run, before: LoopState, validation: Evaluation) -> dict[str, float]:
    """Return the gains on samples graded for both, where these differ from the plain differences."""
    gains: dict[str, float] = {}
    for name, file in before.validations.items():
        rival = getattr(before.standing, name)
        if validation.rollouts and validation.score is not None and rival is not None:
            ours, theirs = paired_scores([validation.rollouts, file], run.config.select.sets)
            if ours is not None and theirs is not None and (ours, theirs) != (validation.score, rival):
                gains[name] = round(ours - theirs, 12)
    return gains


def shortage(run: Run, pool: Pool) -> str | None:
    return why_pool_is_too_small(pool.size, pool.dropped, run.config.filter.min_samples)
