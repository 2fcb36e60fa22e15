"""Starting a job, following it, giving it time to end, and explaining its failure."""

import math
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from filterloop.config.operation import Grace
from filterloop.config.secrets import require_secrets
from filterloop.config.training import LoraConfig
from filterloop.errors import BadInput, FilterloopError, RetryableError, StageFailed
from filterloop.faults import DISK_FULL, DISK_FULL_STATUS, host_memory_advice
from filterloop.launch.processes import describe_exit, exit_signal, log_tail
from filterloop.launch.protocol import Handle, Launcher, Resources
from filterloop.launch.shares import Control
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import FitJob, Job, JobFolder, RolloutJob, TrainJob

# The least time that a job gets to end. Training has to write a resume point in that time.
LEAST_GRACE_SECONDS = 60.0
# The speed of a shared file system behind a gigabit link. A job that is faster exits sooner.
_BYTES_PER_SECOND = 125e6
# A trained weight and Adam's two moments, in float32.
_BYTES_PER_PARAMETER = 12
POLL_SECONDS = 0.1
_SILENT_WAIT_SECONDS = 5
# In a log's tail, whose lines are indented by two: the first line after a traceback's frames that is no deeper.
_EXCEPTION = re.compile(r'^    File ".*\n(?:   .*\n)*  (\S.*)', re.MULTILINE)


class Worker:
    def __init__(
        self,
        title: str,
        job: Job,
        folder: JobFolder,
        resources: Resources,
        launcher: Launcher,
        running: Handle | None = None,
    ) -> None:
        """Submit the job, unless it is `running` already."""
        self.title = title
        self.folder = folder
        self._kind = job.kind
        self._on_cpu = resources.device == "cpu"
        self._recovery = job.config.recovery
        self._last_beat, self._last_beat_seen = 0, time.monotonic()
        if not running:
            # The worker would say so too, but perhaps after hours in a queue.
            for part in job.config.reward if isinstance(job, RolloutJob) else ():
                require_secrets(part.options)
            job.write(folder.job)
        self._handle = running or launcher.submit(folder, resources, grace_seconds_of(job))
        self._reported_wait: str | None = None
        self._waits_since = time.monotonic()

    def has_finished(self) -> bool:
        """Raise if the job has failed or stalled."""
        if self._has_stalled():
            self._handle.cancel()
            cause = (
                f"made no progress for {self._recovery.stall_minutes:g} min (recovery.stall_minutes), and was ended."
            )
            raise RetryableError(self._with_log(cause))
        if status := self._handle.poll():
            raise self._failure(status)
        return status == 0

    def wait(
        self, on_event: Callable[[Event], None] = lambda event: None, on_poll: Callable[[], None] = lambda: None
    ) -> None:
        """Either callback may raise, which ends the job."""
        events = EventLog(self.folder.events)
        try:
            while True:
                try:
                    if self.has_finished():
                        return
                finally:
                    for event in events.read_new():
                        on_event(event)
                if news := self.waiting_notice():
                    on_event(Event(kind="notice", message=news))
                on_poll()
                time.sleep(POLL_SECONDS)
        finally:
            self._handle.cancel()

    @property
    def is_waiting(self) -> bool:
        return self._handle.waiting_for() is not None

    def waiting_notice(self) -> str | None:
        """Return a notice once for each cause, and only for a wait that a person would notice."""
        if (cause := self._handle.waiting_for()) is None:
            self._waits_since = time.monotonic()
        elif cause != self._reported_wait and time.monotonic() - self._waits_since > _SILENT_WAIT_SECONDS:
            self._reported_wait = cause
            return f"{self.title} waits for {cause}."
        return None

    def cancel(self) -> None:
        self._handle.cancel()

    def _has_stalled(self) -> bool:
        """Measure by our clock, since the worker's file system may have another."""
        beat = self.folder.heartbeat.stat().st_mtime_ns if self.folder.heartbeat.exists() else 0
        if beat != self._last_beat or self.is_waiting or self._handle.poll() == 0:
            self._last_beat, self._last_beat_seen = beat, time.monotonic()
        limit = self._recovery.stall_minutes
        return limit is not None and time.monotonic() - self._last_beat_seen > 60 * limit

    def _failure(self, status: int) -> FilterloopError:
        with suppress(OSError):
            list(self.folder.folder.iterdir())  # NFS may otherwise remember that there were no events
        said = {event.kind: event.message for event in reversed(EventLog(self.folder.events).read_new())}
        if "bad_input" in said:
            return BadInput(said["bad_input"])
        if status == DISK_FULL_STATUS:
            return StageFailed(f"{self.title} could not write to {self.folder.folder.parent.parent}. {DISK_FULL}")
        if "failure" in said:
            return StageFailed(self._with_log(f"failed: {said['failure']}"))
        if number := exit_signal(status):
            advice = host_memory_advice(self._kind, on_cpu=self._on_cpu) if number == signal.SIGKILL else ""
            return RetryableError(self._with_log(f"{describe_exit(status)}.{advice}"))
        if "may_pass" in said:
            return RetryableError(self._with_log(f"failed: {said['may_pass']}"))
        raised = _last_exception(log_tail(Control(self.folder).first_failure_log()))
        return StageFailed(self._with_log(f"{describe_exit(status)}{f': {raised}' if raised else '.'}"))

    def _with_log(self, cause: str) -> str:
        return f"{self.title} {cause}\n{log_tail(Control(self.folder).first_failure_log())}"


def grace_seconds_of(job: Job, setting: Grace | None = None) -> float:
    """`setting` replaces the job's own."""
    grace = job.config.recovery.grace_seconds if setting is None else setting
    return LEAST_GRACE_SECONDS + round(resume_point_bytes(job) / _BYTES_PER_SECOND) if grace == "auto" else grace


def resume_point_bytes(job: Job) -> int:
    """Estimate from the weight files' headers, since the orchestrator cannot build a model. Frozen towers count."""
    if not isinstance(job, TrainJob | FitJob):
        return 0
    models = [job.checkpoint.model, *([job.checkpoint.critic.model] if job.checkpoint.critic else [])]
    return _BYTES_PER_PARAMETER * sum(_trained_parameters(folder, job.config.train.lora) for folder in models)


def _trained_parameters(folder: Path, lora: LoraConfig | None) -> int:
    shapes: list[list[int]] = []
    for file in folder.glob("*.safetensors"):
        # The worker explains a broken file.
        with suppress(OSError, SafetensorError), safe_open(file, "np") as tensors:
            shapes += [tensors.get_slice(name).get_shape() for name in tensors.keys()]  # noqa: SIM118
    if lora:
        return lora.rank * sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes if len(shape) > 1)
    # A pickled weight takes two bytes at the least.
    return sum(map(math.prod, shapes)) or sum(file.stat().st_size for file in folder.glob("pytorch_model*.bin")) // 2


def _last_exception(tail: str) -> str | None:
    return next(reversed(_EXCEPTION.findall(re.sub(r"\[rank\d+\]: ", "", tail))), None)
