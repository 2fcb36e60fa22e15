"""Which files of a Hub data set make a split, as their names tell."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from filterloop.errors import BadInput, did_you_mean

_SAME_SPLIT = (("validation", "valid", "val", "dev"), ("train", "training"), ("test", "testing"))
_SHARD = re.compile(r"[-_.]\d+(-of-\d+.*)?$")


def files_of_split(source: str, names: Iterable[str], split: str) -> list[str]:
    """A split is named by its files, or by their folder. Its own name wins over another word for it."""
    found: dict[str, dict[PurePosixPath, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        path = PurePosixPath(name)
        stem, folder = path.name.lower().removesuffix(".gz").rpartition(".")[0], path.parent.name.lower()
        own = stem if stem == split.lower() else _SHARD.sub("", stem)
        if own.isdigit() or folder in (split.lower(), *(word for words in _SAME_SPLIT for word in words)):
            found[folder][path.parent.parent].append(name)
        else:
            found[own][path.parent].append(name)
    others = next((words for words in _SAME_SPLIT if split.lower() in words), ())
    if not (subsets := next((found[word] for word in (split.lower(), *others) if word in found), None)):
        raise BadInput(f"{source}: there is no split {split!r}. {did_you_mean(split, found) if found else ''}".strip())
    if len(subsets) > 1:
        raise BadInput(
            f"{source}: several folders have this split. Name one before the #: {', '.join(map(str, subsets))}."
        )
    [files] = subsets.values()
    if len({PurePosixPath(name.removesuffix(".gz")).suffix for name in files}) > 1:
        raise BadInput(f"{source}: this split is there in several formats. Name its files: {', '.join(files[:4])}.")
    return files
