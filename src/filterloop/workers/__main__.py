"""Runs one job: python -m filterloop.workers JOB_FILE"""

import gc
import importlib
import os
import sys
import traceback
from pathlib import Path

from filterloop.errors import BadInput, FilterloopError
from filterloop.privacy import turn_off_usage_reports
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import JobFolder, read_job

_MODULES = {"model": "tiny_model", "intake": "intake", "infer": "infer", "train": "train"}


def run_job(job_file: Path) -> int:
    """Returns the exit status."""
    turn_off_usage_reports()
    folder = JobFolder(job_file.parent)
    try:
        job = read_job(job_file)
        # Collecting garbage while torch and transformers are imported costs a quarter of the start-up, and frees nothing.
        gc.disable()
        worker = importlib.import_module(f"filterloop.workers.{_MODULES[job.kind]}")
        gc.freeze()
        gc.enable()
        worker.run(job, folder)
    except FilterloopError as error:
        print(error, file=sys.stderr)
        kind = "bad_input" if isinstance(error, BadInput) else "failure"
        EventLog(folder.events).append(Event.model_validate({"kind": kind, "message": str(error)}))
        return error.exit_status
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    status = run_job(Path(sys.argv[1]))
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit takes seconds to unload torch, and hangs if another rank has died.
    os._exit(status)
