"""The files on this machine that `data.train` names: a path, a folder, a pattern, an fsspec URL or a Hub data set."""

import glob
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from filterloop.config.task import GENERATED, folder_and_split, is_url
from filterloop.data.io.data_files import DataFile
from filterloop.data.io.hub import data_names, files_of_split, matching_split, splits_among, with_hub_retries
from filterloop.data.io.text_files import uncompressed_name
from filterloop.errors import BadInput, FilterloopError
from filterloop.files import replacing
from filterloop.files.claims import claim_until_exit
from filterloop.files.hashing import digest_of


# MERGED: The data files of a folder: shards, a copy of a Hub repository, or what `save_to_disk` wrote.
def files_in_folder(folder: Path, split: str | None) -> list[Path]:
    """Raises BadInput if they are several splits and none is named."""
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
    # Beside parquet files, others are notes, or the same rows in their first format.
    if not (names := [name for name in names if _format(name) == ".parquet"] or names):
        raise BadInput(f"There is no data file in the folder {folder}.")
    if split:
        names = files_of_split(source, names, split)
    elif len(splits := splits_among(names)) > 1:
        raise _several_splits(folder, splits)
    if len(formats := sorted(set(map(_format, names)))) > 1:
        raise BadInput(f"{folder} has {' and '.join(formats)} files. Name some, as in {folder}/*{formats[0]}.")
    return [folder / name for name in names]


def _walk(folder: Path) -> Iterator[Path]:
    """Tools keep their own files under names such as `.cache` and `_temporary`."""

    def refuse(error: OSError) -> None:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for parent, inner, names in os.walk(folder, onerror=refuse, followlinks=True):
        place = Path(parent)
        inner[:] = sorted(name for name in inner if "=" in name or not name.startswith((".", "_")))
        if place.resolve() in seen:  # a link leads back
            inner.clear()
        elif _is_saved_dataset(place):
            yield from _saved_dataset(place)
        else:
            yield from (place / name for name in names if not name.startswith((".", "_", "~$")))
        seen.add(place.resolve())


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_dataset(folder: Path) -> list[Path]:
    """Only those that it lists, since `map` leaves its cache files beside them."""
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


# MERGED: Hive partitions, as in `source=algebra/part-0.parquet`, whose folder names are columns that the files lack.
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_ROW_GROUP_BYTES = 64 << 20


def with_partition_columns(file: Path, folder: Path, downloads: Path) -> Path:
    """A copy that has them as text, so that they enter cache keys and exported rows. Any other file is itself."""
    pairs = (name.split("=", 1) for name in file.relative_to(folder).parent.parts if "=" in name)
    values = {unquote(key): None if value == _NO_VALUE else unquote(value) for key, value in pairs}
    if not values or not (source := DataFile(file).columnar):
        return file
    schema, status = source.schema(), file.stat()
    if not (values := {name: value for name, value in values.items() if name not in schema.names}):
        return file
    claim_until_exit(downloads)
    version = [str(file), values, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    if not (copy := downloads / digest_of(version) / file.name).is_file():
        schema = pa.schema([*schema, *(pa.field(name, pa.string()) for name in values)], schema.metadata)
        with replacing(copy) as temporary, pq.ParquetWriter(temporary, schema) as writer:
            held, size = [], 0
            for batch in source.batches():
                added = [pa.array([value] * len(batch), pa.string()) for value in values.values()]
                held.append(pa.RecordBatch.from_arrays([*batch.columns, *added], schema=schema))
                if (size := size + batch.nbytes) > _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(held))
                    held, size = [], 0
            writer.write_table(pa.Table.from_batches(held, schema))
    return copy


_HUB_ADDRESS = re.compile(
    r"hf://datasets/(?P<name>[^/@#]+/[^/@#]+)(@(?P<revision>[^/#]+))?(/(?P<pattern>.*?))?(#(?P<split>[\w-]+))?"
)
_VERSION_KEYS = ("etag", "generation", "md5hash", "mtime")
_FILES_SHOWN = 12


def find_files(sources: Iterable[str], downloads: Path) -> dict[str, list[Path]]:
    """Each source's files, in order. A generated set has none."""
    return {source: _files(source, downloads) for source in dict.fromkeys(sources) if not source.startswith(GENERATED)}


def local_files(source: str) -> list[Path]:
    """A file with `*` or brackets in its name is itself, and no pattern."""
    if Path(source).is_file():
        return [Path(source)]
    if named := folder_and_split(source):
        return files_in_folder(*named)
    folder, pattern = Path(source).parent, Path(source).name
    return sorted(file for file in folder.glob(pattern) if file.is_file()) if glob.has_magic(pattern) else []


def _files(source: str, downloads: Path) -> list[Path]:
    try:
        if not is_url(source):
            files = local_files(source)
            if named := folder_and_split(source):
                files = [with_partition_columns(file, named[0], downloads) for file in files]
        elif source.startswith("hf://"):
            files = with_hub_retries(source, lambda: _from_hub(source))
        else:
            files = _from_url(source, downloads)
    except FilterloopError:
        raise
    except Exception as error:  # each file system has errors of its own
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise BadInput(
            f"Cannot fetch {source} ({type(error).__name__}: {cause}). Check the address. Credentials come from "
            "the environment, such as HF_TOKEN or AWS_ACCESS_KEY_ID."
        ) from error
    if not files:
        raise BadInput(f"There is no file {source}.")
    return files


def _from_hub(source: str) -> list[Path]:
    # Imported late, as fsspec is, so that local files need not wait for them.
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not (address := _HUB_ADDRESS.fullmatch(source)):
        raise BadInput(f"{source} should look like hf://datasets/OWNER/NAME[@REVISION]/FILES, or end in #SPLIT.")
    info = HfApi().dataset_info(address["name"], revision=address["revision"] and unquote(address["revision"]))
    names = sorted(file.rfilename for file in info.siblings or ())
    pattern = address["pattern"]
    data = data_names(names)
    if split := address["split"]:
        chosen = files_of_split(
            source, (name for name in data if PurePosixPath(name).is_relative_to(pattern or "")), split
        )
    else:
        chosen = [name for name in names if pattern and PurePosixPath("/", name).match(f"/{pattern}")]
    if not chosen:
        shown = ", ".join(data[:_FILES_SHOWN] + ["…"] * (len(data) > _FILES_SHOWN)) or "none"
        raise BadInput(f"{source} names no file. End it with #SPLIT, a path or a pattern. The data files: {shown}.")
    with disable_progress_bars():
        # All from one commit, even if the branch moves meanwhile.
        return [Path(hf_hub_download(address["name"], name, repo_type="dataset", revision=info.sha)) for name in chosen]


def _from_url(source: str, downloads: Path) -> list[Path]:
    import fsspec

    system, path = fsspec.url_to_fs(source)
    claim_until_exit(downloads)
    return [_download(system, name, downloads) for name in (sorted(system.glob(path)) if "*" in path else [path])]


def _download(system: Any, path: str, downloads: Path) -> Path:
    """A copy is used again only if the file system names a version, and that has not changed."""
    details = {key.lower(): value for key, value in system.info(path).items()}
    version = [str(details[key]) for key in _VERSION_KEYS if details.get(key)]
    folder = downloads / digest_of([system.unstrip_protocol(path), details.get("size"), version])
    copy = folder / PurePosixPath(path).name
    if not (version and copy.is_file()):
        # With no block size it is one request, which servers without ranges can answer too.
        options = {"block_size": 0} if "http" in system.protocol else {}
        with system.open(path, "rb", **options) as remote, replacing(copy) as temporary, temporary.open("wb") as file:
            shutil.copyfileobj(remote, file)
    return copy
