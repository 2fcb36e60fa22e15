"""What `runs`, `diff` and `rm` print."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from filterloop.config.yaml_text import parse_yaml
from filterloop.records.comparison import RunDiff
from filterloop.records.summary import RunSummary
from filterloop.report.text import sanitize, score_text, shortened, size_text
from filterloop.store.gc.removal import Removal
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder, all_runs, damaged_runs

_LONGEST_CELL = 64
_RUNS_NAMED = 5


def print_runs(home: Home, *, as_json: bool) -> None:
    runs = [_facts(run, run.summary()) for run in all_runs(home)]
    damaged = [run.name for run in damaged_runs(home) if not run.stored_summary()]
    if as_json:
        print(json.dumps({"runs": runs, "damaged": damaged}, indent=1))
        return
    latest = {run["name"]: run["run"] for run in runs}
    rows = [["run", "name", "started", "state", "model", "rounds", "best", "test"]]
    for run in runs:
        name = run["name"] or ""
        name += " (earlier)" if name and latest[name] != run["run"] else ""
        kind = run["arm"] or (run["kind"] if run["kind"] in ("score", "evaluate") else None)
        state = (run["interruption"] or run["state"]) + (", forgotten" if run["forgotten"] else "")
        described = [run["run"], name or (f"({kind})" if kind else ""), _local_time(run["started"]), state]
        rows.append([*described, run["model"] or "-", str(run["rounds"]), *map(score_text, (run["best"], run["test"]))])
    if runs:
        _print_columns(rows, numbers_from=5)
    elif not damaged:
        print(sanitize(f"There are no runs in {home.folder}."))
    for run_id in damaged:
        print(sanitize(f"The record of run {run_id} is damaged. `filterloop status {run_id}` says more."))


def _facts(run: RunFolder, summary: RunSummary) -> dict[str, Any]:
    return summary.model_dump(
        mode="json", include={"run", "name", "arm", "kind", "state", "interruption", "started", "resumes", "fork"}
    ) | {
        "model": summary.model or _model_in(run.config),
        "rounds": len(summary.rounds),
        "best": summary.best and summary.best.validation,
        "test": summary.test and summary.test.best,
        "forgotten": run.forgotten_mark.exists(),
    }


def _model_in(config: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(parse_yaml(config.read_bytes())["model"])
    return None


def _local_time(stamp: str) -> str:
    with suppress(ValueError):
        return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M}"
    return stamp


def print_diff(diff: RunDiff, *, as_json: bool) -> None:
    if as_json:
        print(diff.model_dump_json(indent=1))
        return
    # Runs that resume one another have the same name.
    first, second = (
        name if name and diff.names[0] != diff.names[1] else run
        for name, run in zip(diff.names, diff.runs, strict=True)
    )
    if diff.settings:
        rows = [[key, *_setting_texts(*pair)] for key, pair in diff.settings.items()]
        _print_columns([["setting", first, second], *rows], numbers_from=3)
    else:
        print("The settings are the same.")
    print()
    rows = [[name, *(_result_text(name, value) for value in pair)] for name, pair in diff.results.items()]
    _print_columns([["result", first, second], *rows], numbers_from=1)
    lines = ["", f"They share {diff.shared_stages} stage{'' if diff.shared_stages == 1 else 's'}."]
    if found := diff.diverges_at:
        lines[-1] += f" The first that differs is {found.stage}{':' if found.why else '.'}"
        lines += [f"  {change}" for change in found.why]
    if gain := diff.test_difference:
        lines += [
            f"On the test, {second} against {first}: {gain.verdict} ({gain.mean:+.3f}; 95% interval {gain.low:+.3f} to "
            f"{gain.high:+.3f}).",
            "That interval covers the choice of test samples, but not of seeds. `filterloop compare` covers both.",
        ]
    if diff.test_differs_in:
        lines += [f"The test scores do not compare, since the runs differ in: {', '.join(diff.test_differs_in)}."]
    print(sanitize("\n".join(lines)))


def _setting_texts(first: Any, second: Any) -> list[str]:
    """Long texts are shown from shortly before the first character in which they differ."""
    texts = ["unset" if value is None else sanitize(json.dumps(value, ensure_ascii=False)) for value in (first, second)]
    if max(map(len, texts)) <= _LONGEST_CELL:
        return texts
    same = next((place for place, (one, other) in enumerate(zip(*texts, strict=False)) if one != other), 0)
    start = same - _LONGEST_CELL // 4
    return [f"...{text[start:]}" for text in texts] if start > 0 else texts


def _result_text(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if name.startswith("compute.") else score_text(value)
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _print_columns(rows: Sequence[Sequence[str]], numbers_from: int) -> None:
    """Each row stays on one line, so that ids can be copied and searched for whatever the terminal's width."""
    cells = [[shortened(re.sub(r"\s", " ", sanitize(cell)), _LONGEST_CELL) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        padded = (
            cell + gap if place < numbers_from else gap + cell
            for place, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
        print("  ".join(padded).rstrip())


def removal_lines(home: Home, removal: Removal) -> Iterator[str]:
    yield from (f"{size_text(item.size):>9}  {item.folder.relative_to(home.folder)}" for item in removal.garbage)
    total = sum(item.size for item in removal.garbage)
    yield f"Removing {', '.join(map(_title, removal.runs))} frees {size_text(total)}."
    if users := [_title(RunFolder.named(home, run)) for run in removal.kept_for if run not in removal.registered]:
        more = f" and {len(users) - _RUNS_NAMED} more" if users[_RUNS_NAMED:] else ""
        yield f"{size_text(removal.kept_bytes)} stay, which other runs need: {', '.join(users[:_RUNS_NAMED])}{more}."
    for run, address in removal.registered.items():
        yield (
            f"The best model of run {run} stays, since it is {address} in MLflow's registry. To free it, delete that "
            f"version in MLflow and then run `filterloop rm {run}`."
        )
    if not all(run.stored_summary() for run in removal.runs):
        yield "A damaged record does not say which stages are its own. `filterloop gc` frees those afterwards."


def removal_json(removal: Removal, freed: int | None) -> dict[str, Any]:
    """`freed` is None if nothing was removed."""
    return {
        "runs": [run.name for run in removal.runs],
        "removed": freed is not None,
        "garbage": [{"path": str(item.folder), "bytes": item.size} for item in removal.garbage],
        "bytes": sum(item.size for item in removal.garbage),
        "freed_bytes": freed or 0,
        "kept_bytes": removal.kept_bytes,
        "kept_for": removal.kept_for,
    }


def _title(run: RunFolder) -> str:
    summary = run.stored_summary()
    return summary.title if summary else run.name
