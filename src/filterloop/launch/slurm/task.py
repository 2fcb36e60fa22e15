"""What each task of a submitted SLURM job does. SLURM places the tasks, so each is one rank."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from filterloop.devices import ACCELERATORS
from filterloop.errors import BadInput
from filterloop.launch.shares import Control, Share
from filterloop.launch.supervisor import Supervisor
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import JobFolder

# A time limit that leaves no time for progress would otherwise requeue the job for ever.
MOST_REQUEUES = 50


def run_task(whole_job: str) -> None:
    share = _own_share(Share.model_validate_json(whole_job))
    _require_a_gpu_for_each_rank(share)
    supervisor, warnings = Supervisor(share), []

    def on_time_limit(number: int, frame: object) -> None:
        warnings.append(number)
        supervisor.ask_to_end()

    # submitit's own handlers ignore the first, and on the second requeue before training has kept its progress.
    signal.signal(signal.SIGTERM, supervisor.ask_to_end)
    signal.signal(signal.SIGUSR2, on_time_limit)
    status = supervisor.run()
    if status and warnings and share.index == 0 and share.attempt < MOST_REQUEUES:
        with suppress(OSError):
            subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
    if status:
        sys.exit(status)


def _require_a_gpu_for_each_rank(share: Share) -> None:
    """The user's own sbatch options may have put more ranks than GPUs on a node."""
    visible = os.environ.get(ACCELERATORS["cuda"].visibility)
    if share.device == "cuda" and visible is not None and (count := len(visible.split(","))) < share.local_world:
        problem = f"SLURM put {share.local_world} ranks on {socket.gethostname()}, where each sees {count} GPUs."
        event = Event(
            kind="bad_input", message=f"{problem} Set compute.sbatch.ntasks-per-node, or leave the GPUs to filterloop."
        )
        EventLog(JobFolder(share.folder).events).append(event)
        Control(JobFolder(share.folder)).note_status(share.index, share.attempt, BadInput.exit_status)
        sys.exit(problem)


def _own_share(whole: Share) -> Share:
    task, node, local = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "NODEID", "LOCALID"))
    per_node = tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])
    own = {
        "index": task,
        "shares": whole.world,
        "hosts": len(per_node),
        "attempt": int(os.environ.get("SLURM_RESTART_COUNT", "0")),
        "first_rank": task,
        "processes": 1,
        "first_local_rank": local,
        "local_world": per_node[node],
        "threads": int(os.environ.get("SLURM_CPUS_PER_TASK", "1")),
    }
    return whole.model_copy(update=own)


def tasks_per_node(text: str) -> list[int]:
    """`3,5(x2)` is [3, 5, 5]."""
    return [int(tasks) for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]
