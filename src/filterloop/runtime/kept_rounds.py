"""What a run takes from an earlier one: the stages that a fork keeps, and the samples that were trained on."""

from dataclasses import dataclass
from pathlib import Path

from filterloop.config.loading import load_config
from filterloop.errors import BadInput
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.intake import Splits
from filterloop.records.samples import read_ids
from filterloop.records.stored import read_table
from filterloop.records.summary import Fork, StageSummary
from filterloop.runtime.run import Run
from filterloop.runtime.state import Data, SavedState
from filterloop.store.cache import Published
from filterloop.store.runs import RunFolder, find_run


@dataclass(frozen=True)
class ForkedData:
    """What a fork's kept rounds did with the data, which decides what the fork may hold out."""

    splits: Splits
    trained: list[Path]
    """Tables with the ids of the samples that were trained on."""
    resized_sets: list[str]
    """The labels of the held-out sets to which the fork gives another size."""


def forked_data(run: Run) -> ForkedData | None:
    if not (fork := run.record.summary.fork):
        return None
    earlier, files = find_run(run.home, fork.run, removed_too=True), list[Path]()
    for stage in earlier.summary().stages:
        if stage.name in ("intake", "train") and came_before(stage, fork.round):
            restore(run, fork, stage)
        if stage.name == "train" and stage.round is not None and came_before(stage, fork.round):
            rollouts = TrainFolder(Path(str(stage.path))).all_rollouts()
            # An outside trainer may leave no rollouts, and so may have trained on its whole pool.
            is_known = any(read_table(file, ["sample_id"]).num_rows for file in rollouts)
            files += rollouts if is_known else [SavedState.read(earlier.state_before(stage.round)).state.pool.file]
    owner = earlier.owner_of_round(fork.round)
    before, now = (config.data.held_out_sizes() for config in (load_config(str(owner.config)), run.config))
    return ForkedData(splits_of(owner), files, [label for label, size in now.items() if size != before.get(label)])


def splits_of(run: RunFolder) -> Splits:
    return Splits(Path(next(str(s.path) for s in run.summary().stages if s.name == "intake" and not s.subject)))


def restore(run: Run, fork: Fork, stage: StageSummary) -> None:
    if damage := run.cache.restore(Published(Path(str(stage.path)), str(stage.mlflow_run))):
        raise BadInput(
            f"The rounds of run {fork.run} cannot be kept: in {stage.title}, {damage}. "
            f"Resume that run with --from-round {stage.round or 0}."
        )


def came_before(stage: StageSummary, round_number: int) -> bool:
    is_earlier = stage.name != "test" if stage.round is None else stage.round < round_number
    return is_earlier and stage.state in ("computed", "cached")


def mention_trained_test_samples(run: Run, data: Data, earlier: RunFolder) -> None:
    """A held-out test split moves when other rows are set aside, perhaps onto rows that were trained on."""
    # The ids of a test file of its own may be those of other rows in the training file.
    if isinstance(run.config.data.test, list) or not data.report.test:
        return
    pools = (Splits(Path(s.path)).first_pool for s in earlier.summary().stages if s.name == "intake" and s.path)
    trained = {sample_id for pool in pools if pool.exists() for sample_id in read_ids(pool)}
    if count := len(trained.intersection(read_ids(data.splits.file("test")))):
        run.display.say(
            f"{count} of the {data.report.test} test samples were training samples of run {earlier.name}, so its "
            "model's test score may be too high. Keep that run's data and prompt settings, or give data.test a file."
        )
