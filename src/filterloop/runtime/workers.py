"""A stage's workers: started anew, or found again where they have outlived an earlier run."""

from contextlib import suppress

from pydantic import ValidationError

from filterloop.launch.protocol import Resources
from filterloop.launch.shares import Control
from filterloop.launch.workers import Worker, grace_seconds_of
from filterloop.records.events import Event
from filterloop.records.jobs import Job, JobFolder, read_job
from filterloop.runtime.reward_models import with_folders
from filterloop.runtime.run import Run
from filterloop.store.cache import Workspace

# The work folder is named by the stage's key, which leaves out some settings of these blocks that a worker heeds.
_HOW_IT_RUNS = {"compute", "grading", "infer", "media", "recovery", "train"}


def find_worker(run: Run, workspace: Workspace, title: str, name: str, job: Job, resources: Resources) -> Worker | None:
    """Return the worker that an earlier run left running, or end it if it runs with other settings."""
    if not (folder := workspace.latest_job(name)):
        return None
    handle = run.launcher.attach(folder, resources, grace_seconds_of(job))
    if handle and _runs_alike(folder, job):
        run.display.say(f"{title} goes on in the job that an earlier run submitted.")
        return Worker(title, job, folder, resources, run.launcher, running=handle)
    Control(folder).ask_to_end()  # It may be another launcher's.
    if handle:
        handle.cancel()
    return None


def start_worker(run: Run, workspace: Workspace, title: str, name: str, job: Job, resources: Resources) -> Worker:
    job = with_folders(job)
    found = find_worker(run, workspace, title, name, job, resources)
    return found or Worker(title, job, workspace.job(name), resources, run.launcher)


def run_worker(run: Run, workspace: Workspace, title: str, name: str, job: Job, resources: Resources) -> None:
    def relay(event: Event) -> None:
        if event.kind == "notice":
            run.display.say(event.message)

    start_worker(run, workspace, title, name, job, resources).wait(relay, run.stop_if_due)


def _runs_alike(folder: JobFolder, job: Job) -> bool:
    with suppress(OSError, ValidationError):
        # Dumping the job, and not its config, leaves only the spec that a job's file holds.
        earlier, now = (one.model_dump(include={"config": _HOW_IT_RUNS}) for one in (read_job(folder.job), job))
        return earlier == now
    return False
