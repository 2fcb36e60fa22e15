"""Closing, in Prefect and MLflow, what a killed process has left Running."""

from contextlib import suppress
from uuid import UUID

from filelock import Timeout
from httpx import HTTPError
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from filterloop.errors import FilterloopError
from filterloop.records.summary import RunSummary
from filterloop.store.home import Home
from filterloop.store.runs import DIED, RunFolder
from filterloop.store.tracking import Tracking

_OPEN = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}


def close_dead_runs(home: Home, *, only_killed: bool = False) -> None:
    """A run that cannot be closed now, because a server is away, is closed by a later call.

    A run that has just failed may still be telling Prefect so, which `only_killed` leaves it to do.
    """
    for run in (RunFolder(file.parent) for file in home.folder.glob("runs/*/summary.json")):
        if run.closed_mark.exists() or not run.stored_summary() or (summary := run.summary()).state == "running":
            continue
        if only_killed and summary.reason != DIED:
            continue
        with suppress(Timeout, FilterloopError, HTTPError, OSError), run.lock().acquire(blocking=False):
            if RunSummary.read(run.summary_file).attempt == summary.attempt:
                _close(home, run, summary)


def _close(home: Home, run: RunFolder, summary: RunSummary) -> None:
    summary.write(run.summary_file)
    if summary.flow_run:
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            _close_in_prefect(client, UUID(summary.flow_run), summary)
    if summary.mlflow_run:
        Tracking(home).end_loop(summary.mlflow_run, "KILLED")
    run.closed_mark.touch()


def _close_in_prefect(client: SyncPrefectClient, flow_run_id: UUID, summary: RunSummary) -> None:
    loop = client.read_flow_run(flow_run_id)
    rounds = client.read_flow_runs(
        flow_run_filter=FlowRunFilter.model_validate({"parent_flow_run_id": {"any_": [flow_run_id]}})
    )
    was_cancelled = bool(loop.state and (loop.state.is_cancelling() or loop.state.is_cancelled()))
    ending = Cancelled if was_cancelled else Crashed
    for task in client.read_task_runs(
        flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [run.id for run in (loop, *rounds)]}}),
        task_run_filter=TaskRunFilter.model_validate({"state": _OPEN}),
    ):
        client.set_task_run_state(task.id, ending(message=DIED), force=True)
    # A retry may already have the loop's own run going again.
    for flow_run in [*rounds, loop] if loop.run_count == summary.attempt else rounds:
        if flow_run.state and (flow_run.state.is_running() or flow_run.state.is_cancelling()):
            client.set_flow_run_state(flow_run.id, ending(message=summary.reason), force=True)
