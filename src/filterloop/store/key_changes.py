"""Why a stage is not cached: how its key differs from the nearest one that was computed here."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filterloop.files.hashing import canonical_json
from filterloop.store.cache import KEY_FILE, Key
from filterloop.store.home import Home
from filterloop.store.runs import all_runs

_UNSET = object()
_DIGEST = re.compile(r"[0-9a-f]{64}")
_LONGEST_VALUE = 60


def explain_miss(home: Home, title: str, key: Key) -> list[str]:
    now = json.loads(canonical_json({"version of the stage": key.version, **key.inputs}))
    comparisons = [list(_changes("", earlier, now)) for earlier in _earlier_keys(home, title)]
    if not comparisons:
        return ["no earlier run has computed it"]
    return min(comparisons, key=len) or ["it was never finished, or its stored result is gone or damaged"]


def _earlier_keys(home: Home, title: str) -> Iterator[dict[str, Any]]:
    """The newest first."""
    for run in reversed(all_runs(home)):
        for path in (stage.path for stage in run.summary().stages if stage.title == title and stage.path):
            with suppress(OSError, ValueError):
                stored = json.loads(Path(path, KEY_FILE).read_bytes())
                yield {"version of the stage": stored["version"], **stored["inputs"]}


def _changes(name: str, before: Any, after: Any) -> Iterator[str]:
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
    elif _DIGEST.search(f"{before} {after}"):
        yield f"{name}: its content has changed"
    else:
        yield f"{name}: {_text(before)} -> {_text(after)}"


def _text(value: Any) -> str:
    text = "the default" if value is _UNSET else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
