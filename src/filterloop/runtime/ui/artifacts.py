"""A run's Prefect artifacts: its progress, a page for each round, a table of them all, and their writer."""

import base64
import contextvars
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Self
from uuid import UUID

import numpy as np
from numpy.typing import NDArray
from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.runtime import flow_run

from filterloop.errors import BadInput, explain
from filterloop.records.compute import Compute
from filterloop.records.ledger import FilterFolder
from filterloop.records.samples import places_of
from filterloop.records.stored import read_table
from filterloop.records.summary import RoundSummary, RunSummary
from filterloop.report.progress import StageProgress, earlier_seconds
from filterloop.report.text import markdown_table, markdown_text, score_text, short_duration_text
from filterloop.runtime.run import Run
from filterloop.runtime.state import Pool
from filterloop.runtime.ui.outlook import Outlook, loop_outlook
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder
from filterloop.store.tracking.mlflow_ui import mlflow_run_url

_BINS = 10
_WIDTH, _HEIGHT, _MARGIN, _TOP, _BASE = 640, 250, 20, 46, 205
# Each colour can be read on the UI's light and on its dark background.
_KEPT, _DROPPED, _INK = "#3b82f6", "#b4bcc8", "#7c8594"
_MOST_SOURCES = 30
_PATIENCE_SECONDS = 2
_Place = tuple[UUID | None, UUID | None, str | None]


@dataclass(frozen=True)
class Histogram:
    """Samples by score, drawn as SVG by hand: importing a plotting library takes longer than a cached round."""

    kept: list[int]
    dropped: list[int]
    unscored: int

    @classmethod
    def of(cls, scores: NDArray[np.float64], is_kept: NDArray[np.bool_]) -> Self:
        is_scored = np.isfinite(scores)
        # np.histogram's rounded edges would put a score of 0.3 in the bin below.
        bins = (scores[is_scored] * _BINS + 1e-9).astype(int).clip(0, _BINS - 1)
        kept, dropped = (np.bincount(bins[is_kept[is_scored] == side], minlength=_BINS) for side in (True, False))
        return cls(kept.tolist(), dropped.tolist(), int((~is_scored).sum()))

    @property
    def totals(self) -> list[int]:
        return [kept + dropped for kept, dropped in zip(self.kept, self.dropped, strict=True)]

    def data_url(self) -> str:
        step, scale = (_WIDTH - 2 * _MARGIN) / _BINS, (_BASE - _TOP) / max(1, *self.totals)
        shapes = [_box(_MARGIN, _BASE, _WIDTH - 2 * _MARGIN, 1, _INK), _label(_WIDTH / 2, _HEIGHT - 6, "score")]
        for start, name, colour in ((_MARGIN, "kept", _KEPT), (_MARGIN + 70, "dropped", _DROPPED)):
            shapes += [_box(start, 6, 12, 12, colour), _label(start + 17, 17, name, "start")]
        for number, (kept, total) in enumerate(zip(self.kept, self.totals, strict=True)):
            left, top = _MARGIN + number * step, _BASE - total * scale
            shapes.append(_box(left + 2, top, step - 4, (total - kept) * scale, _DROPPED))
            shapes.append(_box(left + 2, _BASE - kept * scale, step - 4, kept * scale, _KEPT))
            shapes.append(_label(left + step / 2, top - 6, f"{total:,}" if total else ""))
        shapes += [_label(_MARGIN + edge * step, _BASE + 19, f"{edge / _BINS:g}") for edge in range(_BINS + 1)]
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} '
            f'{_HEIGHT}" font-family="sans-serif" font-size="13" fill="{_INK}">{"".join(shapes)}</svg>'
        )
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


@dataclass(frozen=True)
class RoundView:
    summary: RoundSummary
    readmitted: int
    histogram: Histogram
    mlflow_links: Mapping[str, str]

    def headline(self) -> str:
        row, count = self.summary, len(self.summary.warnings)
        parts = [f"Validation {score_text(row.validation)}", f"kept {row.kept:,}"]
        parts += [] if row.accepted else ["refused"]
        parts += [f"{count} warning{'s' if count > 1 else ''}"] if count else []
        return " · ".join(parts)

    def page(self) -> str:
        return "\n\n".join(self._blocks())

    def _blocks(self) -> Iterator[str]:
        row, histogram = self.summary, self.histogram
        if not row.accepted:
            yield "> **Refused.** The next round starts from the checkpoint and pool that this one started from."
        yield from (f"> **Warning:** {markdown_text(warning)}" for warning in row.warnings)
        if self.mlflow_links:
            yield "In MLflow: " + " · ".join(f"[{markdown_text(n)}]({url})" for n, url in self.mlflow_links.items())
        yield markdown_table([f"Round {row.round}", ""], self._figures())
        yield "### Training samples by score"
        if any(histogram.totals):
            counts = ", ".join(map(str, histogram.totals))
            yield f"![Samples in each tenth of the score: {counts}]({histogram.data_url()})"
        if histogram.unscored:
            yield f"Without a score in this round: {histogram.unscored:,}."
        parts = (row.validation_sets if len(row.validation_sets) > 1 else {}) | row.validation_sources
        if parts:
            yield "### Validation"
            shown = islice(parts.items(), _MOST_SOURCES)
            yield markdown_table(["Set and source", "Score"], [(name, score_text(score)) for name, score in shown])
            if len(parts) > _MOST_SOURCES:
                yield f"`filterloop status --json` has {len(parts) - _MOST_SOURCES:,} more."

    def _figures(self) -> Iterator[tuple[str, str]]:
        row = self.summary
        yield "Validation score", score_text(row.validation)
        yield "Pool", f"{row.pool:,}"
        yield "Kept for the next round", f"{row.kept:,}"
        yield "Of those, re-admitted", f"{self.readmitted:,}"
        for reason, count in row.dropped.items():
            yield f"Dropped: {reason.removeprefix('dropped_').replace('_', ' ')}", f"{count:,}"
        for work, compute in (("Training", row.training), ("Scoring", row.scoring)):
            if compute:
                trained = f", {compute.trained_tokens:,} trained" if work == "Training" else ""
                yield f"{work}: tokens", f"{compute.generated_tokens:,} generated{trained}"
                yield f"{work}: device time", short_duration_text(compute.device_seconds)


def show_progress(run: Run, advance: StageProgress | None = None, stage_seconds: float = 0) -> None:
    summary = run.record.summary
    if summary.flow_run and not (summary.only_scores or summary.evaluates):
        with run.board.suppressing_errors():
            earlier = earlier_seconds(summary, *_other_runs(run.home, summary.run, summary.attempt))
            outlook = loop_outlook(summary, run.config.rounds, advance, stage_seconds, earlier)
            show_outlook(run, "progress", outlook, summary.flow_run)


@lru_cache(maxsize=1)
def _other_runs(home: Home, name: str, attempt: int) -> tuple[dict[str, RunSummary], list[RunSummary]]:
    """Read the store's runs and this run's earlier attempts, once for each attempt."""
    runs = {}
    for file in home.folder.glob("runs/*/summary.json"):
        with suppress(OSError, ValueError, BadInput):
            runs[file.parent.name] = RunSummary.read(file)
    return runs, RunFolder.named(home, name).earlier_attempts()


def show_outlook(run: Run, key: str, outlook: Outlook, owner: str, task: str | None = None) -> None:
    run.board.show(key, "progress", outlook.percent, "\n\n".join(map(markdown_text, outlook.lines())), owner, task)


def show_round(run: Run, before: Pool, after: Pool) -> None:
    """Show the finished round on its own flow run and on the loop's. Artifacts are listed as they first appear."""
    summary = run.record.summary
    assert summary.flow_run
    show_progress(run)
    with run.board.suppressing_errors():
        view = RoundView(summary.rounds[-1], _count_readmitted(before, after), _histogram(after), _mlflow_links(run))
        run.readmitted[view.summary.round] = view.readmitted
        rows = [round_row(row, run.readmitted.get(row.round)) for row in summary.rounds]
        run.board.show("rounds", "table", json.dumps(rows), "The rounds side by side", summary.flow_run)
        page = view.page()
        for owner in (flow_run.id, summary.flow_run):
            run.board.show(f"round-{run.round}", "markdown", page, view.headline(), owner)


def _count_readmitted(before: Pool, after: Pool) -> int:
    earlier, later = (read_table(pool.file, ["id"])["id"] for pool in (before, after))
    return int((places_of(later, earlier) < 0).sum()) if after.size else 0


def _histogram(pool: Pool) -> Histogram:
    ledger = read_table(FilterFolder(pool.file.parent).ledger, ["score", "kept"])
    return Histogram.of(ledger["score"].to_numpy().astype(float), ledger["kept"].to_numpy())


def _mlflow_links(run: Run) -> dict[str, str]:
    stages = {stage.name: stage.mlflow_run for stage in run.record.summary.stages if stage.round == run.round}
    ids = {"the whole run": run.mlflow_run, **stages}
    return {name: url for name, id_ in ids.items() if id_ and (url := mlflow_run_url(run.home, id_))}


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def round_row(row: RoundSummary, readmitted: int | None) -> dict[str, str]:
    """The row holds no user text, since only one of Prefect's two UIs reads a table's cells as Markdown."""
    compute = (row.training or Compute()) + (row.scoring or Compute())
    return {
        "round": f"{row.round}{'' if row.accepted else ' (refused)'}",
        "pool": f"{row.pool:,}",
        "kept": f"{row.kept:,}",
        "dropped": f"{sum(row.dropped.values()):,}",
        "re-admitted": "-" if readmitted is None else f"{readmitted:,}",
        "validation": score_text(row.validation),
        "generated tokens": f"{compute.generated_tokens:,}" if row.training else "-",
        "device time": short_duration_text(compute.device_seconds) if row.training else "-",
        "warnings": str(len(row.warnings)),
    }


class ArtifactWriter:
    """Sends artifacts to Prefect. An error in writing one never fails or stalls the run."""

    def __init__(self, say: Callable[[str], None], *, is_retry: bool) -> None:
        self._say = say
        self._is_retry = is_retry
        self._ids: dict[_Place, UUID] = {}
        self._unsent: dict[_Place, ArtifactCreate] = {}
        self._lock = threading.Lock()
        self._sender: threading.Thread | None = None
        self._has_warned = False

    def show(
        self, key: str, kind: str, data: str | float, description: str, flow_run: str, task_run: str | None = None
    ) -> None:
        """Replace the artifact that the flow run shows under `key`. `description` is Markdown."""
        fields = {"key": key, "type": kind, "data": data, "description": description}
        artifact = ArtifactCreate.model_validate(fields | {"flow_run_id": flow_run, "task_run_id": task_run})
        with self._lock:
            self._unsent[artifact.flow_run_id, artifact.task_run_id, key] = artifact
            if self._sender:
                return
            self._sender = threading.Thread(target=contextvars.copy_context().run, args=(self._send_all,), daemon=True)
            self._sender.start()
        # Wait, or the request would collide with the flow's next write, and SQLite takes one at a time.
        self.wait()

    def wait(self) -> None:
        if sender := self._sender:
            sender.join(_PATIENCE_SECONDS)

    @contextmanager
    def suppressing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                cause = explain(error).partition("\n")[0]
                self._say(f"The Prefect UI will lack some artifacts or logs, which does not affect the run. {cause}")

    def _send_all(self) -> None:
        while True:
            with self._lock:
                if not self._unsent:
                    self._sender = None
                    return
                artifact = self._unsent.pop(place := next(iter(self._unsent)))
            with self.suppressing_errors():
                self._send(place, artifact)

    def _send(self, place: _Place, artifact: ArtifactCreate) -> None:
        """Use raw requests, since the client's own methods put an event on the run's timeline for each call."""
        client = get_client(sync_client=True)
        if self._is_retry and place not in self._ids and not artifact.task_run_id:
            alike = {"flow_run_id": {"any_": [artifact.flow_run_id]}, "key": {"any_": [artifact.key]}}
            for earlier in client.read_artifacts(artifact_filter=ArtifactFilter.model_validate(alike), limit=1):
                self._ids[place] = earlier.id
        if known := self._ids.get(place):
            changes = artifact.model_dump(mode="json", include={"data", "description"})
            client.request("PATCH", "/artifacts/{id}", path_params={"id": known}, json=changes)
        else:
            created = client.request("POST", "/artifacts/", json=artifact.model_dump(mode="json", exclude_none=True))
            self._ids[place] = UUID(created.json()["id"])
