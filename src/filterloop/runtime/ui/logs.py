"""Cleaning what reaches Prefect's log of a run, and wording its errors for Prefect's UI."""

import logging
import re
import traceback

from filterloop.errors import BadInput, FilterloopError, StageFailed, explain
from filterloop.faults import is_disk_full
from filterloop.privacy import redact
from filterloop.records.summary import RunSummary
from filterloop.report.text import printable

_FAILED_STATE = re.compile(r"^(Finished in state Failed)\(.*", re.DOTALL)
# `prefect deployment run --watch` reads log lines as Rich's markup: a closing tag such as [/INST] ends it with an
# error, and [link=…] makes a link. A character without width after the bracket keeps both as text.
_ACTIVE_TAG = re.compile(r"\[(?=(/|@|link[= ])[^\[]*\])")
_WORD_JOINER = "\u2060"
_LONGEST_CAUSE = 500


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
    if error:
        text += "\n" + "".join(traceback.format_exception(error))
    text = printable(redact(text)).encode(errors="backslashreplace").decode()
    record.msg, record.args = _ACTIVE_TAG.sub(f"[{_WORD_JOINER}", text), ()
    record.exc_info = record.exc_text = None
    return True


def as_shown(error: Exception, advice: str = "") -> FilterloopError:
    """Puts the cause and the advice on the first line, which is all that Prefect's list of runs shows.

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


def how_to_go_on(summary: RunSummary, error: Exception, *, can_retry: bool) -> str:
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
