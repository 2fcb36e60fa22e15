"""Which files of a Hub data set or a folder make a split, as their names tell."""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from http import HTTPStatus
from itertools import count
from pathlib import PurePosixPath
from typing import Any, TypeVar

from filterloop.data.io.text_files import uncompressed_name
from filterloop.errors import BadInput, RetryableError, did_you_mean
from filterloop.privacy import redact

_SAME_SPLIT = (("validation", "valid", "val", "dev"), ("train", "training"), ("test", "testing"))
_SPLIT_WORDS = [word for words in _SAME_SPLIT for word in words]
_NAMES_A_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_WORDS)}|eval|evaluation|holdout|heldout)(set)?(?![a-z])")
_SHARD = re.compile(r"[-_.]\d+(-of-\d+.*)?$")
_HUB_SHARD = re.compile(r"-\d+-of-\d+")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
# Workbooks and Arrow files count only where there are no others, beside which they are usually copies.
_DATA_SUFFIXES = ({".parquet", ".json", ".jsonl", ".ndjson", ".csv", ".tsv"}, {".arrow", ".feather", ".xlsx"})


def data_names(names: Sequence[str]) -> list[str]:
    paths = [path for path in map(PurePosixPath, names) if path.name not in _METADATA]
    found = ([str(path) for path in paths if uncompressed_name(path).suffix in kinds] for kinds in _DATA_SUFFIXES)
    return next(filter(None, found), [])


def files_of_split(source: str, names: Iterable[str], split: str) -> list[str]:
    """A split is named by its files, or by their folder."""
    found: dict[str, dict[PurePosixPath, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        own, subset = _place(PurePosixPath(name), split.lower())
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
    """Its own name wins over another word for it."""
    others = next((words for words in _SAME_SPLIT if split.lower() in words), ())
    if found := next((word for word in (split, split.lower(), *others) if word in splits), None):
        return found
    raise BadInput(f"{source}: there is no split {split!r}. {did_you_mean(split, splits) if splits else ''}".strip())


def splits_among(names: Iterable[str]) -> list[str]:
    """With their subsets. Files whose names tell of no split count as one more."""
    found = set()
    for path in map(PurePosixPath, names):
        own, subset = _place(path, None)
        is_named = _NAMES_A_SPLIT.search(own) or "split=" in str(path).lower()
        # The Hub numbers the shards of each split, whatever it is called.
        found.add(str(subset / own) if is_named or _HUB_SHARD.search(path.name) else "files of no split")
    return sorted(found)


def _place(path: PurePosixPath, wanted: str | None) -> tuple[str, PurePosixPath]:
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


# MERGED: Asking the Hugging Face Hub again after a fault that may pass.
# MERGED: huggingface_hub repeats its requests for a file, but not those for a repository's commit or for a data set's files.  # noqa: E501
T = TypeVar("T")

_RETRIES = 5
# The Hub counts requests in windows of five minutes.
_LONGEST_PAUSE_SECONDS = 300
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# By name, since the library's HTTP client is httpx in one version and httpx2 in another.
_CONNECTION_FAULTS = {"NetworkError", "TimeoutException", "RemoteProtocolError", "ConnectionError", "TimeoutError"}


def with_hub_retries(subject: str, ask: Callable[[], T]) -> T:
    """Raises RetryableError if the Hub stays busy or away. Any other error, such as a 404, is left to the caller."""
    attempts = count(1)
    while True:
        try:
            return ask()
        except Exception as error:
            if not (fault := _passing_fault(error)):
                raise
            response = getattr(fault, "response", None)
            cause = f"status {response.status_code}" if response is not None else f"{type(fault).__name__}: {fault}"
            problem = f"The Hugging Face Hub is busy or cannot be reached ({cause})"
            if (attempt := next(attempts)) > _RETRIES:
                raise RetryableError(
                    f"{problem}, and did not give {subject} in {attempt} attempts. Try again later. If it goes on, "
                    "check this machine's network and proxy, or download the files elsewhere and give their path."
                ) from error
            pause = min(max(2 ** (attempt - 1), _asked_pause(response)), _LONGEST_PAUSE_SECONDS)
            print(redact(f"{problem}. It is asked for {subject} again in {pause} s."), file=sys.stderr)
            time.sleep(pause)


def _passing_fault(error: BaseException | None) -> BaseException | None:
    """The library reports most of them as a file that is missing from its cache, with the fault as the cause."""
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    while error and not isinstance(error, OfflineModeIsEnabled):
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            return error if status in _BUSY or status >= HTTPStatus.INTERNAL_SERVER_ERROR else None
        if any(kind.__name__ in _CONNECTION_FAULTS for kind in type(error).__mro__):
            return error
        error = error.__cause__
    return None


def _asked_pause(response: Any) -> int:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if response is None:
        return 0
    if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
        return limit.reset_in_seconds + 1
    seconds: str = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
