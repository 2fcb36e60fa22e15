"""Running one job in this process."""

import gc
import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from filterloop.errors import BadInput, FilterloopError
from filterloop.privacy import turn_off_usage_reports
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import JobFolder, read_job

_MODULES = {"model": "tiny_model", "intake": "intake", "infer": "infer", "train": "train"}


def import_worker(kind: str) -> ModuleType:
    turn_off_usage_reports()
    # Collecting garbage while torch and transformers are imported takes a quarter of the time, and frees nothing.
    gc.disable()
    try:
        return importlib.import_module(f"filterloop.workers.{_MODULES[kind]}")
    finally:
        gc.freeze()
        gc.enable()


def run_job(job_file: Path) -> int:
    """Returns the exit status."""
    folder = JobFolder(job_file.parent)
    try:
        job = read_job(job_file)
        print(f"Process {os.getpid()} runs {job_file}")
        import_worker(job.kind).run(job, folder)
    except FilterloopError as error:
        print(error, file=sys.stderr)
        kind = "bad_input" if isinstance(error, BadInput) else "failure"
        EventLog(folder.events).append(Event.model_validate({"kind": kind, "message": str(error)}))
        return error.exit_status
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def exit_now(status: int) -> NoReturn:
    """A normal exit takes seconds to unload torch, and hangs if another rank has died."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
