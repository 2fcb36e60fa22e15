"""Taking over the first rounds of an earlier run, whatever the settings now say of them."""

from dataclasses import replace
from pathlib import Path

from filterloop.curriculum.selection import Standing
from filterloop.errors import BadInput
from filterloop.files import link_or_copy
from filterloop.files.hashing import digest_of
from filterloop.records.samples import read_ids, write_pool
from filterloop.records.summary import Fork, StageSummary
from filterloop.store.cache import Published
from filterloop.store.runs import find_run
from filterloop.tasks.baseline import revalidate_best, revalidate_current
from filterloop.tasks.keys import reward_inputs, sampling_inputs, vllm_inputs
from filterloop.tasks.leaks import mention_trained_test_samples
from filterloop.tasks.run import Run
from filterloop.tasks.select import shortage
from filterloop.tasks.state import Data, LoopState, Pool, SavedState


def save_state(run: Run, data: Data, state: LoopState, before_round: int) -> None:
    SavedState(state=state, yardstick=_yardstick(run, data)).write(run.record.files.state_before(before_round))


def inherit(run: Run, data: Data, fork: Fork) -> LoopState:
    state, scores_still_hold = inherited_state(run, data, fork)
    earlier = find_run(run.home, fork.run)
    for number in range(fork.round):
        link_or_copy(earlier.state_before(number), run.record.files.state_before(number))
    run.display.say(f"The rounds before round {fork.round} are kept from run {fork.run}.")
    mention_trained_test_samples(run, data, earlier)
    if scores_still_hold:
        return state
    run.display.say("Validation is now measured differently, so the current and the best model are scored again.")
    current = revalidate_current(run, data, state.checkpoint).validation.score
    best = current if state.best == state.checkpoint else revalidate_best(run, data, state.best).validation.score
    if current is not None and (best is None or current > best):
        row = next((row for row in run.record.summary.rounds if row.path == str(state.checkpoint.folder)), None)
        state, best = replace(state, best=state.checkpoint, best_round=row.round if row else None), current
    return replace(state, standing=Standing(current=current, best=best, last_gain=best))


def inherited_state(run: Run, data: Data, fork: Fork) -> tuple[LoopState, bool]:
    """What the fork's first round starts from, and whether its validation scores compare with new ones."""
    earlier = find_run(run.home, fork.run)
    summary = earlier.summary()
    kept = [stage for stage in summary.stages if _came_before(stage, fork.round)]
    own = {stage.path for stage in run.record.summary.stages}
    update = {"state": "cached", "inherited": True, "seconds": 0.0}
    run.record.update(
        baseline=summary.baseline,
        baseline_metrics=summary.baseline_metrics,
        baseline_scoring=summary.baseline_scoring,
        rounds=summary.rounds[: fork.round],
        stages=[*run.record.summary.stages, *(s.model_copy(update=update) for s in kept if s.path not in own)],
    )
    for stage in kept:
        if damage := run.cache.restore(Published(Path(str(stage.path)), str(stage.mlflow_run))):
            raise BadInput(
                f"The rounds of run {fork.run} cannot be kept: in {stage.title}, {damage}. "
                f"Resume that run with --from-round {stage.round or 0}."
            )
    saved = SavedState.read(earlier.state_before(fork.round))
    pool = _still_in_the_data(run, data, saved.state.pool)
    state = replace(saved.state, pool=pool, stop_reason=shortage(run, pool))
    return state, saved.yardstick == _yardstick(run, data)


def _still_in_the_data(run: Run, data: Data, pool: Pool) -> Pool:
    known = set(read_ids(data.splits.first_pool))

    def known_part(file: Path) -> tuple[Path, int]:
        before = read_ids(file)
        if len(ids := [sample_id for sample_id in before if sample_id in known]) < len(before):
            write_pool(file := run.home.subfolder("pools") / f"{digest_of(ids)[:16]}.parquet", ids)
        return file, len(ids)

    file, size = known_part(pool.file)
    if pool.size and not size:
        raise BadInput("No sample of the kept pool is among the training samples any more. Use --from-round 0.")
    if size < pool.size:
        run.display.say(f"{pool.size - size} samples of the kept pool are no longer in the data, and are left out.")
    return replace(pool, file=file, size=size, to_score=pool.to_score and known_part(pool.to_score)[0])


def _came_before(stage: StageSummary, round_number: int) -> bool:
    is_earlier = stage.name != "test" if stage.round is None else stage.round < round_number
    return is_earlier and stage.state in ("computed", "cached")


def _yardstick(run: Run, data: Data) -> str:
    """How a validation score is measured. The seed, the choice of engine and the hardware are taken for noise."""
    config = run.config
    settings = [config.prompt.keyed(), config.grading.keyed(), sampling_inputs(config.select), config.select.sets]
    settings += filter(None, [config.media.keyed(), vllm_inputs(config.infer.vllm)])
    return digest_of([*settings, reward_inputs(run), run.digests.file(data.splits.file("validation"))])
