"""Running one job in this process."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from filterloop import faults, heartbeat
from filterloop.errors import BadInput, FilterloopError, RetryableError
from filterloop.imports import quick_imports
from filterloop.privacy import redact, turn_off_usage_reports
from filterloop.reads.notes import NOTES_VARIABLE, Place, notes_folder
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import InferJob, JobFolder, RolloutJob, read_job

# Each is imported only for its own kind of job, since most of them load torch.
_ENTRY_POINTS = {
    "intake": "data.intake:run",
    "similarity": "curriculum.adaptive.similarity:run",
    "infer": "rollouts.shard:run",
    "train": "training.trainer:run",
    "trial": "training.trial:run",
    "fit": "training.supervised.fitting:run",
    "outside": "training.outside.trainer:run",
    "model": "models.tiny:run",
    "shapes": "models.shapes:run",
    "merge": "models.exporting:run",
}
# Any other job that runs a user's code has the surroundings of training.
_PLACES: dict[str, Place] = {"intake": "intake", "similarity": "intake", "infer": "infer"}


def import_worker(kind: str) -> Callable[[Any, JobFolder], None]:
    turn_off_usage_reports()
    module, _, function = _ENTRY_POINTS[kind].partition(":")
    with quick_imports():
        return getattr(importlib.import_module(f"filterloop.{module}"), function)  # type: ignore[no-any-return]


def run_job(job_file: Path) -> int:
    """Run the job, and return the exit status."""
    folder = JobFolder(job_file.parent)
    heartbeat.send_to(folder.heartbeat)
    kind, on_cpu = "", True
    try:
        job = read_job(job_file)
        kind, on_cpu = job.kind, not isinstance(job, RolloutJob) or job.runtime.device == "cpu"
        print(f"Process {os.getpid()} runs {job_file}")
        os.environ[NOTES_VARIABLE] = str(notes_folder(folder.folder.absolute(), _PLACES.get(kind, "train")))
        run = import_worker(kind)
        if isinstance(job, InferJob) and not on_cpu:
            from filterloop.training.distributed.choice import require_inference_to_fit

            require_inference_to_fit(job)
        run(job, folder)
    except Exception as error:
        if isinstance(error, FilterloopError):
            print(error, file=sys.stderr)
        else:
            traceback.print_exc()
        if faults.is_disk_full(error):
            return faults.DISK_FULL_STATUS
        if event := _explain(error, kind, on_cpu=on_cpu):
            EventLog(folder.events).append(event)
        return error.exit_status if isinstance(error, FilterloopError) else 1
    return 0


def _explain(error: Exception, job_kind: str, *, on_cpu: bool) -> Event | None:
    if isinstance(error, BadInput):
        return Event(kind="bad_input", message=str(error))
    if isinstance(error, FilterloopError):
        return Event(kind="may_pass" if isinstance(error, RetryableError) else "failure", message=str(error))
    if faults.is_out_of_memory(error):
        advice = faults.memory_advice(job_kind, error, on_cpu=on_cpu)
        return Event(kind="failure", message=f"it ran out of memory.{advice}")
    if faults.is_retryable(error):
        return Event(kind="may_pass", message=redact(f"{type(error).__name__}: {error}"))
    return None


def exit_now(status: int) -> NoReturn:
    """A normal exit takes seconds to unload torch, and hangs if another rank has died."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
