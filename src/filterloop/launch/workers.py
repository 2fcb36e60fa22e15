"""Starting a job, following it, and explaining its failure."""

import time
from collections.abc import Callable

from filterloop.errors import BadInput, StageFailed
from filterloop.launch.local import LocalLauncher, Resources
from filterloop.launch.processes import describe_exit, log_tail
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import Job, JobFolder

POLL_SECONDS = 0.1


class Worker:
    def __init__(self, title: str, job: Job, folder: JobFolder, resources: Resources, launcher: LocalLauncher) -> None:
        self.title = title
        self.folder = folder
        self._was_cancelled = False
        job.write(folder.job)
        self._handle = launcher.submit(folder, resources)

    def has_finished(self) -> bool:
        """Raises if it has failed."""
        status = self._handle.poll()
        if not status:
            return status == 0
        events = EventLog(self.folder.events).read_new()
        if bad_input := next((event for event in events if event.kind == "bad_input"), None):
            raise BadInput(bad_input.message)
        cause = next((f"failed: {event.message}" for event in events if event.kind == "failure"), None)
        if cause is None:
            cause = "was stopped." if self._was_cancelled else f"{describe_exit(status)}."
        raise StageFailed(f"{self.title} {cause}\n{log_tail(self.folder.log)}")

    def wait(self, on_event: Callable[[Event], None] = lambda event: None) -> None:
        events = EventLog(self.folder.events)
        try:
            while True:
                finished = self.has_finished()
                for event in events.read_new():
                    on_event(event)
                if finished:
                    return
                time.sleep(POLL_SECONDS)
        finally:
            self._handle.cancel()

    def cancel(self) -> None:
        self._was_cancelled = self._handle.poll() is None
        self._handle.cancel()
