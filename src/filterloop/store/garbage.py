"""What no kept run needs."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from filterloop.files.claims import if_unclaimed
from filterloop.records.summary import RunSummary
from filterloop.store.adapters import base_of
from filterloop.store.home import Home
from filterloop.store.manifest import free
from filterloop.store.runs import all_runs


@dataclass(frozen=True)
class Garbage:
    folder: Path
    what: str
    size: int
    files: tuple[str, ...] = ()
    """Empty if the whole folder goes."""


@dataclass
class _Needs:
    folders: set[str] = field(default_factory=set)
    """Names under stages/ and work/."""
    optimizers: set[Path] = field(default_factory=set)
    """Files, and folders all of whose optimizer states are needed."""


def find_garbage(home: Home, forgetting: Collection[str] = ()) -> list[Garbage]:
    """`forgetting` names runs to treat as forgotten."""
    needs = _needs(home, forgetting)
    folders = [*sorted(home.folder.glob("stages/*")), *sorted(home.folder.glob("work/*"))]
    found = filter(None, (_garbage_in(folder, needs) for folder in folders))
    unlocked = [garbage for garbage in found if not home.is_locked(_key_name(garbage.folder))]
    with _unused_downloads(home) as downloads:
        return [*unlocked, *downloads]


def remove_garbage(home: Home, shown: list[Garbage]) -> int:
    """Returns the bytes freed. What a run has come to need since it was shown is spared."""
    freed = 0
    for garbage in shown:
        if garbage.folder == home.downloads:
            with _unused_downloads(home) as downloads:
                if garbage in downloads:
                    shutil.rmtree(garbage.folder)
                    freed += garbage.size
            continue
        with suppress(Timeout), FileLock(home.lock(_key_name(garbage.folder)), blocking=False):
            if not garbage.folder.exists() or _garbage_in(garbage.folder, _needs(home, ())) != garbage:
                continue
            is_published = garbage.folder.parent.name == "stages"
            links = home.artifacts.glob(f"{garbage.folder.name[-8:]}*/artifacts") if is_published else ()
            for copy in [*links, garbage.folder]:
                if garbage.files:
                    with suppress(FileNotFoundError):
                        free(copy, garbage.files)
                else:
                    shutil.rmtree(copy)
            freed += garbage.size
    return freed


@contextmanager
def _unused_downloads(home: Home) -> Iterator[list[Garbage]]:
    """A run or a single step asks for its files anew when it starts, and may read them until it ends."""
    if not home.downloads.is_dir() or any(run.is_alive() for run in all_runs(home)):
        yield []
        return
    with if_unclaimed(home.downloads) as is_unclaimed:
        what = "data files that can be fetched again"
        yield [Garbage(home.downloads, what, _size(list(home.downloads.rglob("*"))))] if is_unclaimed else []


def _needs(home: Home, forgetting: Collection[str]) -> _Needs:
    needs = _Needs()
    gone_on_from: set[str | None] = set()
    for run in reversed(all_runs(home)):
        latest = run.summary()
        is_forgotten = run.name in forgetting or run.forgotten_mark.exists()
        is_kept = latest.state == "running" or run.name in gone_on_from or not is_forgotten
        if is_kept and not latest.has_reached_its_end:
            # It has yet to claim the stages and the progress that are waiting for it.
            gone_on_from |= {latest.resumes, latest.fork.run if latest.fork else None}
        for summary in (latest, *run.earlier_attempts()):
            paths = [summary.best.path, base_of(Path(summary.best.path))] if summary.best else []
            if is_kept and (summary is latest or not latest.has_reached_its_end):
                paths += [*summary.starting_model, *summary.score_models, *(stage.path for stage in summary.stages)]
                needs.optimizers |= _optimizers_to_go_on(summary)
            inside = (Path(path).relative_to(home.folder).parts for path in paths if path and home.holds(Path(path)))
            needs.folders |= {parts[1] for parts in inside if len(parts) > 1}
    return needs


def _optimizers_to_go_on(summary: RunSummary) -> set[Path]:
    """The one that the next round starts from, and those of a round that is under way."""
    first_open_round = 0 if summary.state == "running" else len(summary.rounds)
    open_stages = [s.path for s in summary.stages if s.round is not None and s.round >= first_open_round]
    return {Path(path) for path in (summary.next_optimizer, *open_stages) if path}


def _garbage_in(folder: Path, needs: _Needs) -> Garbage | None:
    # A stage whose run died while publishing it is still known by its work folder's name.
    if not {folder.name, _key_name(folder)} & needs.folders:
        what = "a stage of no kept run" if folder.parent.name == "stages" else "unfinished work of no kept run"
        return Garbage(folder, what, _size(list(folder.rglob("*"))))
    spare = [file for file in sorted(folder.glob("optimizers/*")) if not {folder, file} & needs.optimizers]
    if spare and folder.name in needs.folders:
        names = tuple(file.relative_to(folder).as_posix() for file in spare)
        return Garbage(folder, "optimizer state that no run goes on from", _size(spare), names)
    return None


def _key_name(folder: Path) -> str:
    return "-".join(folder.name.split("-")[:2])


def _size(paths: list[Path]) -> int:
    size = 0
    for path in paths:
        with suppress(FileNotFoundError):  # a running loop renames and removes as we look
            size += path.stat().st_size if path.is_file() else 0
    return size
