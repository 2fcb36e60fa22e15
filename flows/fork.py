"""Taking over the first rounds of an earlier run, whatever the settings now say of them."""

from dataclasses import replace
from pathlib import Path
from typing import cast

from filterloop.curriculum.evaluation import paired_scores
from filterloop.curriculum.selection import Rival, Standing
from filterloop.errors import BadInput
from filterloop.files import link_or_copy
from filterloop.files.hashing import digest_of
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import Splits
from filterloop.records.samples import read_ids, write_pool
from filterloop.records.summary import Fork, Rescoring, StageSummary
from filterloop.runtime.executor import derived, unknown_among
from filterloop.runtime.kept_rounds import came_before, restore, splits_of
from filterloop.runtime.keys import reward_inputs, vllm_inputs
from filterloop.runtime.reads import changed_read
from filterloop.runtime.run import Run
from filterloop.runtime.stage import side_effect
from filterloop.runtime.state import Data, LoopState, Pool, SavedState
from filterloop.store.key_changes import without_versions
from filterloop.store.runs import find_run
from filterloop.tasks.baseline import revalidate_best, revalidate_current
from filterloop.tasks.select import shortage


@side_effect
def save_state(run: Run, data: Data, state: LoopState, before_round: int) -> None:
    SavedState(state=state, yardstick=_validation_fingerprint(run, data)).write(
        run.record.files.state_before(before_round)
    )


@derived
def inherit(run: Run, data: Data, fork: Fork) -> LoopState:
    state, scores_still_hold = inherited_state(run, data, fork)
    _take_over(run, fork, scores_still_hold)
    if scores_still_hold:
        return state
    current = revalidate_current(run, data, state.checkpoint).validation
    best = current if state.best == state.checkpoint else revalidate_best(run, data, state.best).validation
    if (unknown := unknown_among(current, best)) is not None:
        return replace(state, standing=cast(Standing, unknown), best=cast(Checkpoint, unknown))
    summary = run.record.summary
    own_round = next((row.round for row in summary.rounds if row.path == str(state.checkpoint.folder)), None)
    scores = {state.best_round: best.score, own_round: current.score}
    rescored = [Rescoring(before_round=fork.round, round=number, validation=score) for number, score in scores.items()]
    run.record.update(rescorings=[*(one for one in summary.rescorings if one.before_round < fork.round), *rescored])
    assert current.rollouts
    assert best.rollouts
    of_current, of_best = paired_scores([current.rollouts, best.rollouts], run.config.select.sets)
    if of_current is not None and of_best is not None and of_current > of_best:
        state, best = replace(state, best=state.checkpoint, best_round=own_round), current
    assert best.rollouts
    files: dict[Rival, Path] = {"current": current.rollouts, "best": best.rollouts, "last_gain": best.rollouts}
    standing = Standing(current=current.score, best=best.score, last_gain=best.score)
    return replace(state, standing=standing, validations=files)


@side_effect
def _take_over(run: Run, fork: Fork, scores_still_hold: bool) -> None:
    earlier = find_run(run.home, fork.run, removed_too=True)
    for number in range(fork.round):
        link_or_copy(earlier.state_before(number), run.record.files.state_before(number))
    run.display.say(f"The rounds before round {fork.round} are kept from run {fork.run}.")
    if not scores_still_hold:
        run.display.say("Validation is now measured differently, so the current and the best model are scored again.")


def inherited_state(run: Run, data: Data, fork: Fork) -> tuple[LoopState, bool]:
    """Return what the fork's first round starts from, and whether its validation scores compare with new ones."""
    earlier = find_run(run.home, fork.run, removed_too=True)
    summary = earlier.summary()
    kept = [stage for stage in summary.stages if came_before(stage, fork.round)]
    own = {stage.path for stage in run.record.summary.stages}
    update = {"state": "cached", "inherited": True, "seconds": 0.0}
    run.record.update(
        baseline=summary.baseline,
        baseline_sources=summary.baseline_sources,
        baseline_metrics=summary.baseline_metrics,
        baseline_scoring=summary.baseline_scoring,
        rounds=summary.rounds[: fork.round],
        rescorings=[one for one in summary.rescorings if one.before_round <= fork.round],
        stages=[*run.record.summary.stages, *(s.model_copy(update=update) for s in kept if s.path not in own)],
    )
    for stage in kept:
        restore(run, fork, stage)
    saved = SavedState.read(earlier.state_before(fork.round))
    pool = _pool_in_the_new_data(run, data, saved.state.pool, splits_of(earlier.owner_of_round(fork.round)))
    state = replace(saved.state, pool=pool, stop_reason=shortage(run, pool))
    return state, saved.yardstick == _validation_fingerprint(run, data) and not _reads_have_changed(run, kept)


def _reads_have_changed(run: Run, kept: list[StageSummary]) -> bool:
    """Whether the reward would read something else than it did for the validation scores that are kept."""
    measured = [stage for stage in kept if stage.name in ("baseline", "infer")]
    # If that run is a fork too, it has checked or replaced the scores that it inherited.
    latest = [stage for stage in measured if not stage.inherited] or measured
    return any(changed_read(run, Path(str(stage.path))) for stage in latest)


def _pool_in_the_new_data(run: Run, data: Data, pool: Pool, earlier: Splits) -> Pool:
    """Samples that have left the data leave the pool, and new ones join it."""
    samples, before = read_ids(data.splits.first_pool), read_ids(pool.file)
    known, seen = set(samples), set(read_ids(earlier.first_pool))
    kept, added = [one for one in before if one in known], [one for one in samples if one not in seen]
    if before and not kept + added:
        raise BadInput("No sample of the kept pool is among the training samples any more. Use --from-round 0.")
    if len(kept) < len(before):
        run.display.say(f"{len(before) - len(kept)} samples of the kept pool are no longer in the data, and leave it.")
    if added:
        run.display.say(f"{len(added)} training samples are new, and join the pool.")

    def holding(ids: list[str], file: Path) -> Path:
        if ids != read_ids(file):
            write_pool(file := run.home.subfolder("pools") / f"{digest_of(ids)[:16]}.parquet", ids)
        return file

    ids, to_score = kept + added, pool.to_score
    if to_score:
        to_score = holding(ids + [one for one in read_ids(to_score)[pool.size :] if one in known], to_score)
    return replace(pool, file=holding(ids, pool.file), size=len(ids), to_score=to_score)


def _validation_fingerprint(run: Run, data: Data) -> str:
    """Digest how a validation score is measured. The seed, the engine and the hardware count as noise."""
    config = run.config
    settings = [config.prompt.keyed(), config.grading.keyed(), config.select.sampling_inputs(), config.select.sets]
    settings += filter(None, [config.media.keyed(), vllm_inputs(config.infer.vllm)])
    rewards = without_versions(reward_inputs(run))
    return digest_of([*settings, rewards, run.digests.file(data.splits.file("validation"))])
