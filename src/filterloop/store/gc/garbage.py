"""Finding what the kept runs need of the store, and removing the rest of what filterloop has made there."""

import json
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from filelock import FileLock, Timeout

from filterloop.errors import BadInput
from filterloop.files import remove
from filterloop.files.claims import if_unclaimed
from filterloop.records.summary import RunSummary
from filterloop.store.adapters import base_of
from filterloop.store.gc.ownership import download_folders, key_name, stage_folders
from filterloop.store.home import Home
from filterloop.store.manifest import free, listed_files
from filterloop.store.runs import RunFolder, all_runs, find_run, run_folders

_WEIGHT_FILES = ("*/step-*/*.safetensors", "*/step-*/*.bin")


@dataclass
class Needs:
    folders: dict[str, set[str]] = field(default_factory=dict)
    """The names of the needed folders under stages/ and work/, each with the ids of the runs that need it."""
    optimizers: set[Path] = field(default_factory=set)
    """The needed optimizer files, and folders whose optimizer states are all needed."""
    weights: set[Path] = field(default_factory=set)
    """The needed model folders, and stages whose weights are all needed."""
    recorded: set[str] = field(default_factory=set)
    """The key names of the stages of all runs, kept or not."""
    is_unknown: bool = False
    """Whether a kept run's record is damaged, so that it may need any stage."""

    def keep(self, folders: Iterable[str], runs: Collection[str]) -> None:
        for folder in folders:
            self.folders.setdefault(folder, set()).update(runs)

    def users_of(self, folder: Path) -> set[str]:
        """A stage whose run died while publishing it is still known by its work folder's name."""
        return {run for name in (folder.name, key_name(folder)) for run in self.folders.get(name, ())}


@dataclass(frozen=True)
class Garbage:
    folder: Path
    what: str
    size: int
    files: tuple[str, ...] = ()
    """The files to remove, or none if the whole folder is removed."""
    is_weights: bool = False
    """Weights are removed only on request, since a fork may still need them."""


def runs_to_forget(home: Home, names: Sequence[str], keep: int | None) -> list[RunFolder]:
    named = [find_run(home, name) for name in names]
    for run in named:
        if run.is_alive():
            raise BadInput(f"Run {run.name} is running, so it cannot be forgotten.")
    runs = [run for run in all_runs(home) if not run.forgotten_mark.exists()]
    old = [] if keep is None else runs[: max(0, len(runs) - keep)]
    return [run for run in dict.fromkeys([*old, *named]) if not (run.forgotten_mark.exists() or run.is_alive())]


def find_garbage(home: Home, forgetting: Collection[str] = ()) -> list[Garbage]:
    """`forgetting` names runs to treat as forgotten."""
    needs = find_needs(home, forgetting)
    found = [garbage for folder in stage_folders(home, needs.recorded) for garbage in _garbage_in(folder, needs)]
    unlocked = [garbage for garbage in found if not home.is_locked(key_name(garbage.folder))]
    with _unused_downloads(home) as downloads:
        size, what = _size(file for folder in downloads for file in folder.iterdir()), "data that can be fetched again"
        return [*unlocked, Garbage(home.downloads, what, size)] if downloads else unlocked


def costs_of_forks(
    home: Home, garbage: list[Garbage], forgotten: list[RunFolder]
) -> Iterator[tuple[RunFolder, list[int], float]]:
    """Yield each run whose forks need weights in `garbage`, those forks' rounds, and the seconds to repeat."""
    losing = {(item.folder / name).parent for item in garbage if item.is_weights for name in item.files}
    summaries = {run: run.summary() for run in all_runs(home)} if losing else {}
    # A run that found a stage cached does not know what it took.
    seconds = {s.path: s.seconds or 0 for run in summaries.values() for s in run.stages if s.state == "computed"}
    given_up = set(forgotten)
    for run, summary in summaries.items():
        # A refused round hands on the checkpoint before it.
        kept = [row.path if row.accepted else "" for row in summary.rounds]
        starts: Iterator[str] = accumulate(kept, lambda before, own: own or before)
        forks = [number for number, start in enumerate(starts, 1) if Path(start) in losing]
        if forks and not (run in given_up or run.forgotten_mark.exists()):
            before = sum(seconds.get(s.path, 0) for s in summary.stages if s.round is not None and s.round < forks[-1])
            yield run, forks, before


def remove_garbage(home: Home, shown: list[Garbage]) -> int:
    """Return the bytes freed. What a run has come to need since it was shown is spared."""
    freed, needs, links = 0, CurrentNeeds(home), _artifact_folders(home)
    for garbage in shown:
        if garbage.folder == home.downloads:
            freed += _remove_downloads(home)
            continue
        with suppress(Timeout), FileLock(home.lock(key_name(garbage.folder)), blocking=False):
            if not garbage.folder.exists() or garbage not in _garbage_in(garbage.folder, needs.now()):
                continue
            is_published = garbage.folder.parent.name == "stages"
            for copy in [*(links[garbage.folder.name[-8:]] if is_published else ()), garbage.folder]:
                if garbage.files:
                    with suppress(FileNotFoundError):
                        free(copy, garbage.files)
                else:
                    _remove_stage(copy)
            freed += garbage.size
    return freed


def _remove_stage(folder: Path) -> None:
    """The key file goes last, so that what an interrupted `gc` leaves can still be proven to be ours."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name in ("key.json", "output")):
        remove(entry)
    folder.rmdir()


def _artifact_folders(home: Home) -> dict[str, list[Path]]:
    """Find MLflow's hard-linked copies of the stages, by the run id prefix that ends a stage folder's name."""
    folders = defaultdict(list)
    for folder in home.artifacts.glob(f"{'[0-9a-f]' * 32}/artifacts"):
        if not folder.is_symlink():
            folders[folder.parent.name[:8]].append(folder)
    return folders


@contextmanager
def _unused_downloads(home: Home) -> Iterator[list[Path]]:
    """A run or a single step asks for its files anew when it starts, and may read them until it ends."""
    running = (run for run in run_folders(home) if (run.stored_summary() or run.damaged_file()) and run.is_alive())
    if not download_folders(home) or any(running):
        yield []
        return
    with if_unclaimed(home.downloads) as is_unclaimed:
        yield download_folders(home) if is_unclaimed else []


def _remove_downloads(home: Home) -> int:
    with _unused_downloads(home) as folders:
        size = _size(file for folder in folders for file in folder.iterdir())
        for folder in folders:
            shutil.rmtree(folder)
        return size


def _garbage_in(folder: Path, needs: Needs) -> Iterator[Garbage]:
    if needs.is_unknown:
        return
    if not needs.users_of(folder):
        yield whole_folder(folder)
    elif folder.name in needs.folders:
        states = listed_files(folder, "optimizers/*")
        if spare := [file for file in states if not {folder, file} & needs.optimizers]:
            yield _some_files(folder, "optimizer state that no run goes on from", spare)
        if spare := _spare_weights(folder, needs):
            yield replace(_some_files(folder, "weights that no run goes on from", spare), is_weights=True)


def _spare_weights(folder: Path, needs: Needs) -> list[Path]:
    """A step's critic stays with its checkpoint."""
    if folder in needs.weights or not folder.name.startswith("train-"):
        return []
    files = [file for pattern in _WEIGHT_FILES for file in listed_files(folder, pattern)]
    return [file for file in files if not {file.parent, folder / "checkpoints" / file.parent.name} & needs.weights]


def _some_files(folder: Path, what: str, files: list[Path]) -> Garbage:
    return Garbage(folder, what, _size(files), tuple(file.relative_to(folder).as_posix() for file in files))


def _size(paths: Iterable[Path]) -> int:
    size = 0
    for path in paths:
        with suppress(FileNotFoundError):  # a running loop renames and removes as we look
            size += path.stat().st_size if path.is_file() and not path.is_symlink() else 0
    return size


def find_needs(home: Home, forgetting: Collection[str] = (), removing: Collection[str] = ()) -> Needs:
    """`forgetting` names runs to treat as forgotten, and `removing` those of them that give up their models too."""
    needs, forgetting = Needs(), set(forgetting)
    gone_on_from: dict[str | None, set[str]] = {}
    about_to_be_forked: set[str] = set()
    for run in reversed(all_runs(home, removed_too=True)):
        latest = run.summary()
        is_forgotten = run.name in forgetting or run.forgotten_mark.exists()
        is_kept = latest.state == "running" or run.name in gone_on_from or not is_forgotten
        # A version in MLflow's registry points to the model of a removed run.
        is_removed = run.name in removing or (run.removed_mark.exists() and not latest.registered)
        users = gone_on_from.get(run.name, {run.name}) if is_forgotten else {run.name}
        if is_kept and not latest.has_reached_its_end:
            # The run has yet to claim the stages and the progress that are waiting for it.
            for earlier in (latest.resumes, latest.fork.run if latest.fork else None):
                gone_on_from.setdefault(earlier, set()).update(users)
            if latest.fork and not latest.rounds:
                about_to_be_forked.add(latest.fork.run)
        for summary in (latest, *run.earlier_attempts()):
            stages = [stage.path for stage in summary.stages if stage.path]
            needs.recorded |= {key_name(Path(name)) for name in _entries(home, stages)}
            models = _with_base(summary.best.path) if summary.best and (is_kept or not is_removed) else []
            if is_kept and (summary is latest or not latest.has_reached_its_end):
                # The next round starts from the last checkpoint that was accepted.
                models += [row.path for row in summary.rounds if row.accepted][-1:]
                models += [*summary.starting_model, *summary.score_models]
                needs.keep(_entries(home, stages), users)
                open_stages = _open_stages(summary, all_are_open=run.name in about_to_be_forked)
                needs.optimizers |= open_stages | {Path(path) for path in [summary.next_optimizer] if path}
                needs.weights |= open_stages
            _keep_models(home, needs, models, users)
    for run in filter(RunFolder.damaged_file, run_folders(home)):
        needs.is_unknown |= not (run.name in forgetting or run.forgotten_mark.exists())
        if not (run.name in removing or run.removed_mark.exists()):
            _keep_models(home, needs, list(_best_in_saved_states(run)), {run.name})
    return needs


def folders_of(home: Home, runs: Iterable[RunFolder], needs: Needs) -> list[Path]:
    """Return the folders under stages/ and work/ that these runs have made, or were given a model from."""
    paths: list[str] = []
    for run in runs:
        paths += _best_in_saved_states(run) if run.damaged_file() else ()
        for summary in filter(None, (run.stored_summary(), *run.earlier_attempts())):
            paths += [stage.path for stage in summary.stages if stage.path]
            paths += [*summary.starting_model, *summary.score_models]
    names = _entries(home, paths)
    return [folder for folder in stage_folders(home, needs.recorded) if {folder.name, key_name(folder)} & names]


def whole_folder(folder: Path) -> Garbage:
    what = "a stage of no kept run" if folder.parent.name == "stages" else "unfinished work of no kept run"
    return Garbage(folder, what, _size(folder.rglob("*")))


class CurrentNeeds:
    """Reads every run's record again only if a run has started since, or a running one has moved on."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._read()

    def now(self) -> Needs:
        if list(map(_content, self._watched)) != self._seen:
            self._read()
        return self._needs

    def _read(self) -> None:
        # Each watched file is read before what depends on it, so that no change falls in between.
        start = _content(self._home.latest_start)
        running = [run.summary_file for run in all_runs(self._home) if run.is_alive()]
        self._watched = [self._home.latest_start, *running]
        self._seen = [start, *map(_content, running)]
        self._needs = find_needs(self._home)


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None


def _keep_models(home: Home, needs: Needs, models: list[str], users: Collection[str]) -> None:
    needs.keep(_entries(home, models), users)
    needs.weights |= {home.through_links(Path(model)) for model in models}


def _with_base(model: str) -> list[str]:
    return list(filter(None, [model, base_of(Path(model))]))


def _entries(home: Home, paths: Iterable[str]) -> set[str]:
    """A user may have named a stage's model through a link."""
    spellings = (spelling for path in map(Path, paths) for spelling in (path, home.through_links(path)))
    return set(filter(None, map(home.entry_holding, spellings)))


def _open_stages(summary: RunSummary, *, all_are_open: bool) -> set[Path]:
    """Return the stages of an unfinished round, or of all rounds if the run is running."""
    first = 0 if all_are_open or summary.state == "running" else len(summary.rounds)
    return {Path(s.path) for s in summary.stages if s.path and s.round is not None and s.round >= first}


def _best_in_saved_states(run: RunFolder) -> Iterator[str]:
    """Yield the best model as of each round, for a run whose summary is damaged."""
    for file in run.state_before(0).parent.glob("*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            best = json.loads(file.read_bytes())["state"]["best"]
            yield from filter(None, [best["model"], best["adapter"]])
