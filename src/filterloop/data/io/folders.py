"""Chooses the data files of a split, in a local folder or in a Hub repository, by their names."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from filterloop.data.io.text_files import uncompressed_name
from filterloop.errors import BadInput, did_you_mean

_SAME_SPLIT = (("validation", "valid", "val", "dev"), ("train", "training"), ("test", "testing"))
_SPLIT_WORDS = [word for words in _SAME_SPLIT for word in words]
_NAMES_A_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_WORDS)}|eval|evaluation|holdout|heldout)(set)?(?![a-z])")
_SHARD = re.compile(r"[-_.]\d+(-of-\d+.*)?$")
_HUB_SHARD = re.compile(r"-\d+-of-\d+")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
# Workbooks and Arrow files count only where there are no others, beside which they are usually copies.
_DATA_SUFFIXES = ({".parquet", ".json", ".jsonl", ".ndjson", ".csv", ".tsv"}, {".arrow", ".feather", ".xlsx"})


def files_in_folder(folder: Path, split: str | None) -> list[Path]:
    """Raise BadInput if the folder has several splits and none is named."""
    source = f"{folder}#{split}" if split else str(folder)
    if (listing := folder / "dataset_dict.json").is_file():
        splits = _listed(listing, "splits")
        if not split and len(splits) != 1:
            raise _several_splits(folder, splits)
        return _saved_dataset(folder / (matching_split(source, splits, split) if split else splits[0]))
    if _is_saved_dataset(folder):
        if split:
            raise BadInput(f"{folder} is one Dataset, and has no splits. Leave out #{split}.")
        return _saved_dataset(folder)
    if (folder / "_delta_log").is_dir():
        raise BadInput(f"{folder} is a Delta table, whose files also hold deleted rows. Export it as parquet.")
    names = data_names(sorted(file.relative_to(folder).as_posix() for file in _walk(folder)))
    # Other files beside parquet files are usually notes, or the same rows in their original format.
    if not (names := [name for name in names if _format(name) == ".parquet"] or names):
        raise BadInput(f"There is no data file in the folder {folder}.")
    if split:
        names = files_of_split(source, names, split)
    elif len(splits := splits_among(names)) > 1:
        raise _several_splits(folder, splits)
    if len(formats := sorted(set(map(_format, names)))) > 1:
        raise BadInput(f"{folder} has {' and '.join(formats)} files. Name some, as in {folder}/*{formats[0]}.")
    return [folder / name for name in names]


def data_names(names: Sequence[str]) -> list[str]:
    paths = [path for path in map(PurePosixPath, names) if path.name not in _METADATA]
    found = ([str(path) for path in paths if uncompressed_name(path).suffix in kinds] for kinds in _DATA_SUFFIXES)
    return next(filter(None, found), [])


def files_of_split(source: str, names: Iterable[str], split: str) -> list[str]:
    """A split is named by its files, or by their folder."""
    found: dict[str, dict[PurePosixPath, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        own, subset = _split_and_subset(PurePosixPath(name), split.lower())
        found[own][subset].append(name)
    subsets = found[matching_split(source, found, split)]
    if len(subsets) > 1:
        raise BadInput(
            f"{source}: several folders have this split. Name one before the #: {', '.join(map(str, subsets))}."
        )
    [files] = subsets.values()
    if len({uncompressed_name(PurePosixPath(name)).suffix for name in files}) > 1:
        raise BadInput(f"{source}: this split is there in several formats. Name its files: {', '.join(files[:4])}.")
    return files


def matching_split(source: str, splits: Collection[str], split: str) -> str:
    """Return the split with this name, or else with a synonym, such as `dev` for `validation`."""
    others = next((words for words in _SAME_SPLIT if split.lower() in words), ())
    if found := next((word for word in (split, split.lower(), *others) if word in splits), None):
        return found
    raise BadInput(f"{source}: there is no split {split!r}. {did_you_mean(split, splits) if splits else ''}".strip())


def splits_among(names: Iterable[str]) -> list[str]:
    """List the splits with their subsets. Files whose names give no split count as one more."""
    found = set()
    for path in map(PurePosixPath, names):
        own, subset = _split_and_subset(path, None)
        is_named = _NAMES_A_SPLIT.search(own) or "split=" in str(path).lower()
        # The Hub numbers the shards of each split, whatever it is called.
        found.add(str(subset / own) if is_named or _HUB_SHARD.search(path.name) else "files of no split")
    return sorted(found)


def _split_and_subset(path: PurePosixPath, wanted: str | None) -> tuple[str, PurePosixPath]:
    """A file's split, and the folder of its subset."""
    stem, folders = uncompressed_name(path).stem, path.parent.parts
    own, depth = stem if stem == wanted else _SHARD.sub("", stem), len(folders)
    is_a_split = own == wanted or bool(_NAMES_A_SPLIT.search(own))
    if own.isdigit() and folders and "=" not in folders[-1]:
        own, depth = folders[-1].lower(), depth - 1
    for place, folder in reversed(list(enumerate(map(str.lower, folders)))):
        is_sure = folder.startswith("split=") or (place == len(folders) - 1 and folder in (wanted, *_SPLIT_WORDS))
        if is_sure or (not is_a_split and (folder == wanted or _NAMES_A_SPLIT.search(folder))):
            own, depth = folder.rpartition("=")[2], place
            break
    # Partitions such as lang=en are parts of one split.
    return own, PurePosixPath(*(folder for folder in folders[:depth] if "=" not in folder))


def _walk(folder: Path) -> Iterator[Path]:
    """Skip names such as `.cache` and `_temporary`, under which tools keep their own files."""

    def refuse(error: OSError) -> None:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for parent, inner, names in os.walk(folder, onerror=refuse, followlinks=True):
        place = Path(parent)
        inner[:] = sorted(name for name in inner if "=" in name or not name.startswith((".", "_")))
        if place.resolve() in seen:  # A symlink has led to a folder that was already visited.
            inner.clear()
        elif _is_saved_dataset(place):
            yield from _saved_dataset(place)
        else:
            yield from (place / name for name in names if not name.startswith((".", "_", "~$")))
        seen.add(place.resolve())


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_dataset(folder: Path) -> list[Path]:
    """Return only the files that `state.json` lists, since `Dataset.map` leaves cache files beside them."""
    files = [folder / name for name in _listed(folder / "state.json", "_data_files", "filename")]
    if missing := [file for file in files if not file.is_file()]:
        raise BadInput(f"{missing[0]} is missing from a saved data set. Copy or save it again.")
    return files


def _listed(file: Path, key: str, member: str | None = None) -> list[str]:
    try:
        entries: list[Any] = json.loads(file.read_bytes())[key]
        return [str(entry[member] if member else entry) for entry in entries]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadInput(f"{file} is not as `save_to_disk` writes it ({type(error).__name__}: {error}).") from None


def _format(name: str) -> str:
    return uncompressed_name(Path(name)).suffix


def _several_splits(folder: Path, splits: list[str]) -> BadInput:
    example = "train" if "train" in splits else "SPLIT"
    return BadInput(
        f"{folder} holds several splits or subsets: {', '.join(splits[:12])}. Name one, as in {folder}#{example}, "
        "or name a folder inside it, or files by a pattern."
    )
