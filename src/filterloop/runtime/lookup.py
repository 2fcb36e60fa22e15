"""Finding a stage's stored result. A resumed run keeps its stages when only an upgrade has changed their keys."""

from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from filterloop.config.loading import for_round, load_config
from filterloop.config.schema import Config
from filterloop.config.section import Section
from filterloop.errors import FilterloopError
from filterloop.records.summary import StageSummary
from filterloop.runtime.reads import read_check
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, StageTask
from filterloop.store.cache import KEY_FILE, Key, Published
from filterloop.store.key_changes import digests_in, key_changes, may_be_an_upgrade
from filterloop.store.runs import RunFolder, resumed_runs

T = TypeVar("T")


def find_stored(
    task: StageTask[..., T], described: Stage[T], run: Run, /, *args: Any, **kwargs: Any
) -> tuple[Published | None, list[str]]:
    """Return the stored result, with a note if its key is an older one; or else why the latest is outdated."""
    key, since, changes = described.key(task.name), run.reruns.since(task.name, run.round), []
    check_reads = read_check(run)

    def is_current(folder: Path) -> bool:
        changes.append(described.outdated_by(folder) or check_reads(folder))
        return changes[-1] is None

    def key_with(config: Config) -> Key:
        return task.describe(run.seeing(config), *args, **kwargs).key(task.name)

    # An evaluation derives each stage's settings and arguments from its arms and suites.
    has_own_settings = run.requested.evaluate or any(isinstance(arg, Section) for arg in (*args, *kwargs.values()))
    # The run's own result comes first, since its later stages were computed from it.
    earlier = key_before_upgrade(run, task.entry(run).title, key, None if has_own_settings else key_with)
    if earlier and (found := run.cache.find(earlier[0], since, is_current)):
        return found, [earlier[1]]
    found = run.cache.find(key, since, is_current)
    if found and described.expires and not (found := run.cache.find(key, max(since, _first_start(run)), is_current)):
        return None, ["the server may have other weights by now. Set its `revision` to reuse replies"]
    return found, [] if found else list(filter(None, changes[:1]))


def _first_start(run: Run) -> float:
    """Return when this run began, or the first of the runs that it resumes."""
    *_, first = run.record.summary, *(summary for _, summary in resumed_runs(run.home, run.record.summary))
    return datetime.fromisoformat(first.first_attempt_started or first.started).timestamp()


def key_before_upgrade(
    run: Run, title: str, key: Key, key_with: Callable[[Config], Key] | None
) -> tuple[Key, str] | None:
    """Return the key under which a run that this one resumes finished the stage, and a sentence that says so.

    A setting that leaves its default adds an input to a key, and so may an upgrade. `key_with` tells the two apart: it
    gives the stage's key under other settings, and is None if the stage gets some of them as arguments.
    """
    for earlier, stored in _stored_keys(run, title):
        if not (changes := key_changes(stored, key)):
            return None
        # A changed setting may have added a file by way of an earlier stage, which `key_with` would not show.
        has_new_files = digests_in(key) > digests_in(stored)
        if all(change.is_stage_version for change in changes) or (
            may_be_an_upgrade(stored, key)
            and _has_same_settings(run, earlier, key, None if has_new_files else key_with)
        ):
            return stored, f"kept from run {earlier.name}, before an upgrade ({'; '.join(map(str, changes))})"
    return None


def _stored_keys(run: Run, title: str) -> Iterator[tuple[RunFolder, Key]]:
    """Yield the stage's keys in the resumed runs, newest first. A resume may have ended before reaching the stage."""
    for earlier, summary in resumed_runs(run.home, run.record.summary):
        for stage in summary.stages:
            if stage.title == title and _is_own_result(stage):
                folder = Path(str(stage.path))
                if (folder / KEY_FILE).exists() or not run.cache.restore(Published(folder, str(stage.mlflow_run))):
                    yield earlier, Key.read(folder)


def _is_own_result(stage: StageSummary) -> bool:
    """A stage that a fork has inherited was computed with another run's settings."""
    return stage.state in ("computed", "cached") and not stage.inherited


def _has_same_settings(run: Run, earlier: RunFolder, key: Key, key_with: Callable[[Config], Key] | None) -> bool:
    """Whether the settings that have changed since that run leave this key as it is."""
    try:
        before, after = (for_round(config, run.round) for config in (load_config(str(earlier.config)), run.requested))
        if before == after:
            return True
        return key_with is not None and key_with(_reverted(run.config, before, after)).digest == key.digest
    except FilterloopError:  # the earlier settings no longer work here, so their key is not known
        return False


def _reverted(seen: Any, before: Any, after: Any) -> Any:
    """Undo in `seen` the changes from `before` to `after`, and keep what the run has resolved, such as folders."""
    if before == after:
        return seen
    if not all(isinstance(value, Section) for value in (seen, before, after)):
        return before
    fields = {name: _reverted(value, getattr(before, name), getattr(after, name)) for name, value in seen}
    return seen.model_copy(update=fields)
