"""How two keys differ: why a stage is not cached, and whether an upgrade can be the only cause."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filterloop.config.secrets import hide_secrets, references_in
from filterloop.files.hashing import canonical_json
from filterloop.store.cache import Key
from filterloop.store.home import Home
from filterloop.store.runs import all_runs

_UNSET = object()
_DIGEST = re.compile(r"[0-9a-f]{64}")
_LONGEST_VALUE = 60
_STAGE_VERSION = "version of the stage"
# The inputs that hold a version of our code or of a library.
_VERSION_INPUT = re.compile(rf"{_STAGE_VERSION}|beliefs|.*\.version|(media )?libraries\..*")


@dataclass(frozen=True)
class Change:
    name: str
    before: Any
    after: Any

    @property
    def is_stage_version(self) -> bool:
        return self.name == _STAGE_VERSION

    @property
    def hides_a_secret(self) -> bool:
        """An earlier release had the secrets in options in its keys."""
        return bool(references_in(self.after)) and not references_in(self.before)

    def __str__(self) -> str:
        if self.hides_a_secret:
            return f"{self.name}: it now holds a secret, which is not stored"
        if _DIGEST.search(f"{self.before} {self.after}"):
            return f"{self.name}: {'a new input' if self.before is _UNSET else 'its content has changed'}"
        return f"{self.name}: {_text(hide_secrets(self.name, self.before, {}))} -> {_text(self.after)}"


def key_changes(before: Key, after: Key) -> list[Change]:
    old, new = (json.loads(canonical_json({_STAGE_VERSION: key.version, **key.inputs})) for key in (before, after))
    return list(_changes("", old, new))


def digests_in(key: Key) -> set[str]:
    return set(_DIGEST.findall(canonical_json(key.inputs)))


def may_be_an_upgrade(before: Key, after: Key) -> bool:
    """A release raises versions, and adds, drops or renames inputs. It edits none of the files that they name."""
    return digests_in(before) <= digests_in(after) and all(
        change.before is _UNSET
        or change.after is _UNSET
        or _VERSION_INPUT.fullmatch(change.name)
        or change.hides_a_secret
        for change in key_changes(before, after)
    )


def without_versions(reward_parts: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Drop each part's version, since an upgrade that reads a reward's failures differently measures the same."""
    return [{name: value for name, value in part.items() if name != "version"} for part in reward_parts]


def explain_miss(home: Home, title: str, key: Key) -> list[str]:
    """Say why a stage is not cached, by comparing its key with the nearest one that was computed here."""
    comparisons = [list(map(str, key_changes(earlier, key))) for earlier in _earlier_keys(home, title)]
    if not comparisons:
        return ["no earlier run has computed it"]
    return min(comparisons, key=len) or ["it was never finished, or its stored result is gone or damaged"]


def _earlier_keys(home: Home, title: str) -> Iterator[Key]:
    """Yield the keys of earlier stages with this title, the newest first."""
    for run in reversed(all_runs(home)):
        for path in (stage.path for stage in run.summary().stages if stage.title == title and stage.path):
            with suppress(OSError, ValueError):
                yield Key.read(Path(path))


def _changes(name: str, before: Any, after: Any) -> Iterator[Change]:
    if before == after:
        return
    if all(isinstance(value, dict) or value is _UNSET for value in (before, after)) and any(
        value and value is not _UNSET for value in (before, after)
    ):
        before, after = ({} if value is _UNSET else value for value in (before, after))
        for part in sorted(before.keys() | after.keys()):
            yield from _changes(f"{name}.{part}".lstrip("."), before.get(part, _UNSET), after.get(part, _UNSET))
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from _changes(f"{name}[{index}]" if len(before) > 1 else name, *pair)
    else:
        yield Change(name, before, after)


def _text(value: Any) -> str:
    text = "the default" if value is _UNSET else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
