"""Noticing Pause, Cancel and Delete in Prefect, and closing the runs that a dead process has left Running."""

import contextvars
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from filelock import Timeout
from httpx import HTTPError
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import Abort, ObjectNotFound, Pause
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed

from filterloop.errors import FilterloopError
from filterloop.records.summary import Interruption, RunSummary
from filterloop.runtime.ui.outlook import NOT_FINISHED, final_card_lines
from filterloop.store.home import Home
from filterloop.store.runs import DIED, RunFolder
from filterloop.store.tracking.mlflow import Tracking

_POLL_SECONDS = 2
_SECONDS_TO_END = 5
# Prefect 3.7 requires the name.
_OPEN = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}, "name": None}
_SECONDS_TO_SETTLE = 10


class Controls:
    """Prefect heeds Pause only between tasks, which can take hours, Cancel only through a worker, and Delete never."""

    def __init__(self, flow_runs: set[str], stop_request: Path) -> None:
        self.interruption: Interruption | None = None
        self._state: State[Any] | None = None
        self._flow_runs = flow_runs
        self._stop_request = stop_request
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._follow,), daemon=True)
        self._thread.start()

    def end(self) -> None:
        """Wait for one last poll, since a signal or an error may arrive before the state change is seen."""
        if not self._has_ended.is_set():
            self._has_ended.set()
            self._thread.join(_SECONDS_TO_END)

    def leave_flow(self, message: str) -> None:
        """Raise the signal on which Prefect ends a flow without giving it another state."""
        if self.interruption == "paused":
            raise Pause(message, state=self._state)
        if self.interruption:
            raise Abort(message)

    def _follow(self) -> None:
        is_last = False
        while not (is_last or self.interruption):
            is_last = self._has_ended.wait(_POLL_SECONDS)
            # A server that is away is no reason to stop training.
            with suppress(Exception):
                for flow_run_id in self._flow_runs:
                    self._poll(UUID(flow_run_id), is_last=is_last)
        if not self._has_ended.is_set():
            with suppress(OSError):
                self._stop_request.touch()

    def _poll(self, flow_run_id: UUID, *, is_last: bool) -> None:
        try:
            flow_run = get_client(sync_client=True).read_flow_run(flow_run_id)
        except ObjectNotFound as error:
            # A proxy may answer 404 too, while the server behind it restarts.
            if "flow run not found" in str(error.http_exc).lower():
                self.interruption = "deleted"
            return
        if not (state := flow_run.state):
            return
        # After a quick Resume, it is already waiting for its next process.
        if state.is_paused() or state.is_scheduled() or state.is_pending():
            self.interruption, self._state = "paused", state
        # A deployment's worker ends a cancelled run by itself.
        elif state.is_cancelled() or (state.is_cancelling() and (is_last or not flow_run.deployment_id)):
            self.interruption = "cancelled"


def close_dead_runs(home: Home, *, only_killed: bool = False) -> None:
    """A run that cannot be closed now, because a server is away, is closed by a later call.

    A run that has just ended, or its worker, may still be telling Prefect so, which `only_killed` leaves it to do.
    """
    for run in (RunFolder(file.parent) for file in home.folder.glob("runs/*/summary.json")):
        if run.closed_mark.exists() or not run.stored_summary() or (summary := run.summary()).state == "running":
            continue
        if only_killed and summary.reason != DIED and not _has_settled(run, summary):
            continue
        with suppress(Timeout, FilterloopError, HTTPError, OSError), run.lock().acquire(blocking=False):
            if only_killed and _awaits_its_worker(summary):
                continue
            if RunSummary.read(run.summary_file).attempt == summary.attempt:
                _close(home, run, summary)


def _has_settled(run: RunFolder, summary: RunSummary) -> bool:
    """Prefect records a task's last state some seconds after it is sent, and ours would take its place."""
    return bool(summary.interruption) and time.time() - run.summary_file.stat().st_mtime > _SECONDS_TO_SETTLE


def _awaits_its_worker(summary: RunSummary) -> bool:
    """A worker marks its run Cancelled last of all, which would undo a Retry if we had marked it so before."""
    if summary.flow_run:
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            loop = client.read_flow_run(UUID(summary.flow_run))
            return bool(loop.deployment_id and loop.state and loop.state.is_cancelling())
    return False


def _close(home: Home, run: RunFolder, summary: RunSummary) -> None:
    summary.write(run.summary_file)
    if summary.flow_run:
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            _close_in_prefect(client, client.read_flow_run(UUID(summary.flow_run)), run, summary)
    if summary.mlflow_run:
        Tracking(home).end_loop(summary.mlflow_run, "KILLED")
    run.closed_mark.touch()


def _close_in_prefect(client: SyncPrefectClient, loop: FlowRun, run: RunFolder, summary: RunSummary) -> None:
    rounds = client.read_flow_runs(
        flow_run_filter=FlowRunFilter.model_validate({"parent_flow_run_id": {"any_": [loop.id]}})
    )
    ids = [one.id for one in (loop, *rounds)]
    # A worker kills a cancelled run that takes too long to end.
    if summary.reason == DIED and loop.state and (loop.state.is_cancelling() or loop.state.is_cancelled()):
        summary = summary.interrupted_by("cancelled")
        summary.write(run.summary_file)
    ending = Cancelled if summary.interruption else Crashed
    for task in client.read_task_runs(
        flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": ids}}),
        task_run_filter=TaskRunFilter.model_validate({"state": _OPEN}),
    ):
        client.set_task_run_state(task.id, ending(message=summary.reason), force=True)
    # Retry or Resume may already have the loop's own run going again, perhaps in this process.
    goes_on = summary.interruption == "paused" or str(loop.id) == flow_run.id
    goes_on = goes_on or loop.run_count != summary.attempt - summary.pauses
    for one in rounds if goes_on else [*rounds, loop]:
        # Prefect takes Ctrl-C for a crash. After a retry, a crash may be an earlier attempt's.
        is_false_crash = one.state_type == "CRASHED" and summary.interruption == "cancelled" and summary.attempt == 1
        if one.state_type in ("RUNNING", "CANCELLING") or is_false_crash:
            client.set_flow_run_state(one.id, ending(message=summary.reason), force=True)
    _end_progress_cards(client, ids, summary)


def _end_progress_cards(client: SyncPrefectClient, flow_runs: list[UUID], summary: RunSummary) -> None:
    wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": flow_runs}, "type": {"any_": ["progress"]}})
    for card in client.read_artifacts(artifact_filter=wanted):
        news = NOT_FINISHED if card.task_run_id else summary.state_text
        if card.description and (lines := final_card_lines(card.description.split("\n\n"), news)):
            changes = {"description": "\n\n".join(lines)}
            client.request("PATCH", "/artifacts/{id}", path_params={"id": card.id}, json=changes)
