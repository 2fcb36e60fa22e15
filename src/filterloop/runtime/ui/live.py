"""While a stage is computed, one thread passes its workers' logs and its progress on to the Prefect UI."""

import contextvars
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect import get_run_logger
from prefect.runtime import flow_run, task_run

from filterloop.records.jobs import JobFolder
from filterloop.records.summary import StageName
from filterloop.report.progress import StageProgress
from filterloop.runtime.run import Run
from filterloop.runtime.ui.artifacts import show_outlook, show_progress
from filterloop.runtime.ui.logs import WorkerLogs
from filterloop.runtime.ui.outlook import stage_outlook

_POLL_SECONDS = 2
_SECONDS_BETWEEN_UPDATES = 5
_SECONDS_TO_END = 5


@contextmanager
def streaming_to_ui(run: Run, stage: StageName, folder: Path) -> Iterator[None]:
    live = None
    with run.board.suppressing_errors():
        live = _Live(run, stage, folder)
    has_finished = False
    try:
        yield
        has_finished = True
    finally:
        if live:
            with run.board.suppressing_errors():
                live.end(has_finished=has_finished)


class _Live:
    def __init__(self, run: Run, stage: StageName, folder: Path) -> None:
        self._run = run
        self._stage = stage
        self._logs = WorkerLogs(folder)
        self._began = time.monotonic()
        self._updated = float("-inf")
        self._shown: StageProgress | None = None
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._follow,), daemon=True)
        self._thread.start()

    def end(self, *, has_finished: bool) -> None:
        self._has_ended.set()
        self._thread.join(_SECONDS_TO_END)
        if self._shown and (last := self._run.display.latest):
            self._show_stage(last, has_finished)
        self._pass_on(self._logs.read_rest())
        self._run.shard_loggers.clear()

    def _follow(self) -> None:
        while not self._has_ended.wait(_POLL_SECONDS):
            with self._run.board.suppressing_errors():
                self._pass_on(self._logs.news())
            with self._run.board.suppressing_errors():
                self._update()

    def _pass_on(self, entries: Iterable[tuple[JobFolder, str]]) -> None:
        for job, entry in entries:
            (self._run.shard_loggers.get(job.folder) or get_run_logger()).info("%s", entry)

    def _update(self) -> None:
        now, advance = time.monotonic(), self._run.display.latest
        is_first_news = advance and not self._shown
        if is_first_news or now - self._updated >= _SECONDS_BETWEEN_UPDATES:
            self._updated = now
            self._run.record.note_stage_seconds(now - self._began)
            if advance and advance != self._shown:
                self._shown = advance
                self._show_stage(advance)
            show_progress(self._run, advance, now - self._began)

    def _show_stage(self, advance: StageProgress, has_finished: bool | None = None) -> None:
        key, outlook = self._stage.name.replace("_", "-"), stage_outlook(self._stage.title, advance, has_finished)
        show_outlook(self._run, f"{key}-progress", outlook, flow_run.id, task_run.id)
