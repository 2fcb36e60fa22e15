"""Removing runs for good: their stages, their models and their records, as far as nothing else needs them."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from filterloop.config.loading import load_config
from filterloop.errors import BadInput
from filterloop.files import remove
from filterloop.records.summary import RunSummary
from filterloop.store.gc.garbage import Garbage, find_needs, folders_of, remove_garbage, whole_folder
from filterloop.store.home import Home
from filterloop.store.runs import DIED, RunFolder, all_runs, damaged_runs, find_run, run_folders, runs_by_name


@dataclass(frozen=True)
class Removal:
    runs: list[RunFolder]
    garbage: list[Garbage]
    kept_bytes: int
    """The size of the runs' stages that stay."""
    kept_for: list[str]
    """The ids of the runs that need those stages, starting with the one that needs the most."""
    registered: dict[str, str]
    """The versions in MLflow's registry that keep a run's best model, by the run's id."""


def runs_to_remove(home: Home, names: Sequence[str]) -> list[RunFolder]:
    """A name stands for all the runs that have it, since a resumed run's stages are the earlier run's too."""
    by_name = runs_by_name(home)
    found = (by_name.get(name) or [find_run(home, name, removed_too=True)] for name in names)
    runs = list(dict.fromkeys(run for own in found for run in own))
    live = {run: run.summary() for run in all_runs(home) if run.is_alive()}
    for run in runs:
        if run.is_alive():
            raise _is_running(run)
        summary = run.stored_summary()
        for other, going_on in live.items():
            if summary and summary.is_arm and going_on.is_arm and summary.pid == going_on.pid:
                raise BadInput(f"Run {run.name} is an arm of a comparison that is still running, and needs its scores.")
            if going_on.evaluates and run in _evaluated_by(home, other):
                raise BadInput(f"Run {run.name} is being evaluated by run {other.name}. Remove it when that has ended.")
    if damaged := [run for run in damaged_runs(home) if run not in runs]:
        raise BadInput(
            f"Nothing can be freed, since {damaged[0].damaged_file()} is damaged and that run may need any stage. "
            f"`filterloop gc --forget {damaged[0].name}` gives it up, all but its best model."
        )
    return runs


def _is_running(run: RunFolder) -> BadInput:
    return BadInput(f"Run {run.name} is running. Stop it first, with `filterloop stop {run.name}`.")


def _evaluated_by(home: Home, evaluation: RunFolder) -> list[RunFolder]:
    settings = load_config(str(evaluation.config)).evaluate if evaluation.config.exists() else None
    return [find_run(home, arm.run) for arm in settings.arms.values() if arm.run] if settings else []


def plan_removal(home: Home, runs: list[RunFolder], registered: dict[str, str]) -> Removal:
    """What earlier removals had to leave is freed too, if these runs were the last to need it."""
    ids = {run.name for run in runs}
    needs = find_needs(home, forgetting=ids, removing=ids - registered.keys())
    own = set(folders_of(home, runs, needs))
    garbage, kept_bytes, kept_for = [], 0, Counter[str]()
    for folder in folders_of(home, [*runs, *_removed_runs(home)], needs):
        if not (users := needs.users_of(folder)):
            garbage.append(whole_folder(folder))
        elif folder in own:
            kept_bytes += (size := whole_folder(folder).size)
            kept_for.update(dict.fromkeys(users, size))
    return Removal(runs, garbage, kept_bytes, [run for run, _ in kept_for.most_common()], registered)


def free_stages(home: Home, removal: Removal) -> int:
    """Return the bytes freed. The runs are marked first, so that `gc` can finish an interrupted removal."""
    for run in removal.runs:
        try:
            with run.lock().acquire(timeout=1):
                if (summary := run.stored_summary()) and summary.registered and run.name not in removal.registered:
                    summary.model_copy(update={"registered": None}).write(run.summary_file)
                run.forgotten_mark.touch()
                run.removed_mark.touch()
        except Timeout:
            raise _is_running(run) from None
    return remove_garbage(home, removal.garbage)


def mlflow_runs_of(home: Home, removal: Removal) -> tuple[set[str], set[str]]:
    """Return the MLflow runs of the removed runs themselves, and those of the stages that have been freed."""
    freed = [item.folder for item in removal.garbage if not item.folder.exists()]
    loops = {summary.mlflow_run for summary in _summaries(removal.runs) if summary.mlflow_run}
    stages = (stage for summary in _summaries(_removed_runs(home)) for stage in summary.stages)
    return loops, {s.mlflow_run for s in stages if s.mlflow_run and s.path and _is_within(Path(s.path), freed)}


def _is_within(path: Path, folders: Collection[Path]) -> bool:
    return path in folders or path.parent in folders


def delete_records(home: Home) -> None:
    """Delete the removed runs' folders. A fork still reads its first rounds' settings from the run that it forks."""
    needed: set[str | None] = set()
    for run in reversed(all_runs(home, removed_too=True)):
        summary = run.summary()
        # The next run closes a killed one in Prefect, by its record.
        is_open = summary.reason == DIED and summary.flow_run and not run.closed_mark.exists()
        if not run.removed_mark.exists() or run.name in needed or summary.registered or is_open:
            needed |= {run.name, summary.resumes, summary.fork.run if summary.fork else None}
    for run in _removed_runs(home):
        for curves in home.folder.glob(f"tensorboard/{run.name}*"):
            if curves.name.partition("-attempt-")[0] == run.name:
                remove(curves)
        if run.name not in needed:
            _delete_record(run)


def _delete_record(run: RunFolder) -> None:
    """The summary and then the marks go last, so that half a record never looks like a damaged run."""
    last = {run.summary_file: 1, run.forgotten_mark: 2, run.removed_mark: 2}
    for entry in sorted(run.folder.iterdir(), key=lambda entry: last.get(entry, 0)):
        remove(entry)
    remove(run.folder)


def _removed_runs(home: Home) -> list[RunFolder]:
    """A user's own folder in runs/ may have a file with the mark's name."""
    marked = (run for run in run_folders(home) if run.removed_mark.exists() and run.forgotten_mark.exists())
    return [run for run in marked if run.stored_summary() or run.damaged_file()]


def _summaries(runs: Sequence[RunFolder]) -> list[RunSummary]:
    return [summary for run in runs for summary in (run.stored_summary(), *run.earlier_attempts()) if summary]
