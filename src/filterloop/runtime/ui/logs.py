"""Prefect's log of a run: cleaning what reaches it, wording errors for its UI, and relaying what workers print."""

import logging
import os
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from filterloop.errors import BadInput, FilterloopError, StageFailed, explain
from filterloop.faults import is_disk_full
from filterloop.privacy import redact
from filterloop.records.jobs import JobFolder
from filterloop.records.summary import RunSummary
from filterloop.report.text import printable, size_text

_FAILED_STATE = re.compile(r"^(Finished in state Failed)\(.*", re.DOTALL)
# `prefect deployment run --watch` reads log lines as Rich's markup: a closing tag such as [/INST] ends it with an
# error, and [link=…] makes a link. A character without width after the bracket keeps both as text.
_ACTIVE_TAG = re.compile(r"\[(?=(/|@|link[= ])[^\[]*\])")
_WORD_JOINER = "\u2060"
_LONGEST_CAUSE = 500
BURST_CHARACTERS = 100_000
CHARACTERS_PER_SECOND = 200
ENTRIES_AT_ONCE = 8
LONGEST_ENTRY = 4000
_COST_OF_AN_ENTRY = 200
_LONGEST_LINE = 1000
_MOST_BYTES_READ = 64_000


def keep_run_logs_plain() -> None:
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_make_plain)


def _make_plain(record: logging.LogRecord) -> bool:
    try:
        # Prefect's line for a failed state would repeat the error, as one long line.
        text = _FAILED_STATE.sub(r"\1", record.getMessage())
    except (TypeError, ValueError):
        return True  # a call with the wrong arguments, which logging reports itself
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, FilterloopError):
        text, error = str(error), error.__cause__
        # A task's error is next its flow's, and the flow's page shows both logs.
        if record.name == "prefect.task_runs":
            text, error = text.partition("\n")[0], None
    if error:
        text += "\n" + "".join(traceback.format_exception(error))
    text = printable(redact(text)).encode(errors="backslashreplace").decode()
    record.msg, record.args = _ACTIVE_TAG.sub(f"[{_WORD_JOINER}", text), ()
    record.exc_info = record.exc_text = None
    return True


def with_advice(error: Exception, advice: str = "") -> FilterloopError:
    """Put the cause and the advice on the first line, which is all that Prefect's list of runs shows.

    A FilterloopError keeps its type, and any other becomes StageFailed. Advice is never added twice.
    """
    text = printable(explain(error))
    if advice and advice not in text.partition("\n")[0]:
        text = _with_advice(text, advice)
    if isinstance(error, FilterloopError):
        error.args = (text,)
        return error
    failure = StageFailed(text if is_disk_full(error) else f"{text}\nPrefect's log, or --traceback, shows where.")
    failure.__cause__ = error
    return failure


def resume_advice(summary: RunSummary, error: Exception, *, can_retry: bool) -> str:
    stage = summary.stages[-1] if summary.stages else None
    place = f" from {stage.title}" if stage and stage.state in ("running", "failed") else ""
    if summary.is_arm or summary.only_scores:
        way = f"repeat `filterloop {'compare' if summary.is_arm else 'score'}`"
    else:
        way = f"run `filterloop resume {summary.run}`"
        way += " (with --set for any setting to change)" if isinstance(error, BadInput) else ""
    return f"To go on{place}, {'press Retry or ' if can_retry else ''}{way}."


def _with_advice(text: str, advice: str) -> str:
    cause, *details = text.strip().split("\n")
    if cause.endswith(":") and details:
        cause, details = f"{cause} {details[0].strip()}", details[1:]
    if len(cause) > _LONGEST_CAUSE:
        cause, details = f"{cause[:_LONGEST_CAUSE]}…", [cause, *details]
    return "\n".join([f"{cause}{'' if cause.endswith(('.', '?', '!', '…')) else '.'} {advice}", *details])


def worker_logs_in(stage_folder: Path) -> list[Path]:
    return sorted(stage_folder.glob("jobs/*/worker*.log"))


def latest_worker_logs(summary: RunSummary) -> list[Path]:
    """Return the logs of the latest stage that has any."""
    found = (worker_logs_in(Path(stage.path)) for stage in reversed(summary.stages) if stage.path)
    return next(filter(None, found), [])


def writer_of(log: Path) -> str:
    return log.parent.name + "".join(log.suffixes[:-1]).replace(".", " part ")


class WorkerLogs:
    """Reads workers' logs at a rate that cannot flood Prefect. An entry holds one log's new lines, or their tail."""

    def __init__(self, stage_folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        """Text that is already in the logs belongs to earlier attempts, and is skipped."""
        self._folder = stage_folder
        self._clock = clock
        self._bytes_read = dict(self._sizes())
        self._last_turn: dict[Path, float] = {}
        self._allowance, self._refilled = float(BURST_CHARACTERS), clock()

    def news(self) -> Iterator[tuple[JobFolder, str]]:
        """Logs take turns. Those that the allowance does not reach wait for a later call."""
        now = self._clock()
        self._allowance = min(BURST_CHARACTERS, self._allowance + (now - self._refilled) * CHARACTERS_PER_SECOND)
        self._refilled = now
        for log in self._waiting()[:ENTRIES_AT_ONCE]:
            if self._allowance <= 0:
                return
            self._last_turn[log] = now
            if entry := self._read(log, is_last=False):
                self._allowance -= _COST_OF_AN_ENTRY + len(entry)
                yield JobFolder(log.parent), entry

    def read_rest(self) -> Iterator[tuple[JobFolder, str]]:
        """Yield the rest of every log, ignoring the rate limit, since the cause of a failure is at the end."""
        for log in self._waiting():
            if entry := self._read(log, is_last=True):
                yield JobFolder(log.parent), entry

    def _sizes(self) -> Iterator[tuple[Path, int]]:
        for log in worker_logs_in(self._folder):
            with suppress(FileNotFoundError):
                yield log, log.stat().st_size

    def _waiting(self) -> list[Path]:
        grown = [log for log, size in self._sizes() if size > self._bytes_read.get(log, 0)]
        return sorted(grown, key=lambda log: self._last_turn.get(log, float("-inf")))

    def _read(self, log: Path, *, is_last: bool) -> str:
        """Read only whole lines, since a part of a secret would not be redacted."""
        start = self._bytes_read.get(log, 0)
        with log.open("rb") as file:
            skipped = max(0, file.seek(0, os.SEEK_END) - start - _MOST_BYTES_READ)
            file.seek(start + skipped)
            data = file.read(_MOST_BYTES_READ)
        end = len(data) if is_last else data.rfind(b"\n") + 1
        if not end:
            return ""
        self._bytes_read[log] = start + skipped + end
        begin = (data.find(b"\n") + 1 or end) if skipped else 0
        return _entry(writer_of(log), data[begin:end].decode(errors="replace"), skipped + begin)


def _entry(name: str, text: str, left_out: int) -> str:
    lines, shown, room = [line for line in re.split(r"[\r\n]", redact(text)) if line.strip()], [], LONGEST_ENTRY
    while lines:
        line = printable(lines[-1])
        line = f"{name}: {line[:_LONGEST_LINE]}{'…' if len(line) > _LONGEST_LINE else ''}"
        if (room := room - len(line) - 1) < 0:
            break
        shown.append(line)
        lines.pop()
    if left_out := left_out + sum(len(line.encode()) + 1 for line in lines):
        shown.append(f"{name}: … {size_text(left_out)} left out. `filterloop logs --workers` shows all of this stage.")
    return "\n".join(reversed(shown))
