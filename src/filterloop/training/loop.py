"""The loop of all training, with rollouts or supervised: it resumes, keeps progress and handles preemption.

TRL's trainers follow it too, so their own resuming is never used.
"""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filterloop.data.prompts.codec import PromptCodec
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import FitJob, TrainJob
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.optimizer import Optimizer
from filterloop.training.preemption import JointPreemption, Preempted, Preemption
from filterloop.training.resume import Progress, ResumePoints
from filterloop.training.schedule import learning_rate_factor
from filterloop.training.trained_model import TrainedModel


class TrainingLoop:
    def __init__(self, job: TrainJob | FitJob, pool_size: int, ranks: Ranks, events: EventLog) -> None:
        """Build the loop before the model is loaded: an earlier worker may still be saving, and holding the memory."""
        self._job = job
        self._ranks = ranks
        self._events = events
        self._points = ResumePoints(job.resume_points, job.output)
        self._point = ranks.broadcast(self._points.claim(self.say) if ranks.is_main else None)
        self.total_steps = job.config.train.steps_in_round(pool_size)
        self.progress = Progress()

    @contextmanager
    def running(
        self, optimizer: Optimizer, *, in_lockstep: bool, is_worth_keeping: Callable[[], bool] = lambda: True
    ) -> Iterator[None]:
        """Restore the newest resume point, and write one if training is interrupted.

        Ranks that are `in_lockstep` stop only together and between steps, as they must if their state is sharded or
        they sample ahead. Others stop at once, and each can keep the progress by itself.
        """
        self._optimizer, self._in_lockstep, self._is_worth_keeping = optimizer, in_lockstep, is_worth_keeping
        if self._point:
            kept = self._points.restore(self._point, optimizer)
            self.progress = replace(kept, ahead=kept.ahead and self._ranks.shard(list(kept.ahead)))
            self.say(f"Training continues after step {self.progress.steps} of {self.total_steps}.")
        elif self._job.checkpoint.optimizer:
            optimizer.load([self._job.checkpoint.optimizer])
        for step in range(1, self.progress.steps + 1):
            self._report(step)
        self._updates_after_last_step = optimizer.updates
        self._kept_at = time.monotonic()
        self.preemption = JointPreemption(self._ranks) if in_lockstep else Preemption()
        try:
            yield
        except BaseException as error:
            # Only preemption stops all ranks at one place, where they can save their state together.
            if isinstance(error, Preempted) or not in_lockstep:
                self._keep_what_can_be_kept()
            raise

    def learning_rate(self) -> float:
        """Return the rate of the next step."""
        settings = self._job.config.train
        on_schedule = self.progress.steps + (self._job.checkpoint.steps if settings.carry.schedule else 0)
        return settings.learning_rate * learning_rate_factor(on_schedule, self.total_steps, settings.schedule)

    def end_step(self, metrics: dict[str, float]) -> None:
        """Call this once the weights have moved, while preemption is still deferred."""
        self.progress = replace(self.progress, metrics=[*self.progress.metrics, metrics])
        self._updates_after_last_step = self._optimizer.updates
        self._report(self.progress.steps)

    def add_to_last_step(self, metrics: dict[str, float]) -> None:
        """Report the last step again, with metrics that were measured after it."""
        *earlier, last = self.progress.metrics
        self.progress = replace(self.progress, metrics=[*earlier, last | metrics])
        self._report(self.progress.steps)

    def keep_progress_if_due(self, *, now: bool = False) -> None:
        """The main rank's clock decides. The other ranks take part only in lockstep."""
        is_due = now or time.monotonic() - self._kept_at >= 60 * self._job.config.recovery.checkpoint_minutes
        if self._ranks.broadcast(is_due) if self._in_lockstep else is_due and self._ranks.is_main:
            with self.preemption.deferred():
                self._keep_progress()

    def stop_if_preempted(self) -> None:
        with self.preemption.deferred():
            pass

    def save_checkpoint(self, model: TrainedModel, folder: Path, codec: PromptCodec) -> None:
        """All ranks must call this, and the main one writes."""
        weights = model.weights_to_save()
        if self._ranks.is_main:
            model.save(weights, folder, codec)

    def say(self, message: str) -> None:
        if self._ranks.is_main:
            print(message)
            self._events.notice(message)

    def _keep_progress(self) -> None:
        if not self._is_worth_keeping():
            return
        ahead = None if self.progress.ahead is None else self._ranks.all_gather(list(self.progress.ahead))
        progress = replace(self.progress, ahead=ahead)
        if self._optimizer.is_sharded:
            self._points.write_shards(progress, self._optimizer, self._ranks)
        elif self._ranks.is_main or not self._in_lockstep:
            self._points.write(progress, self._optimizer)
        if self._in_lockstep:
            self._ranks.barrier()  # A rank that exits would have the job ended while the main one still writes.
        self._kept_at = time.monotonic()

    def _keep_what_can_be_kept(self) -> None:
        """Any rank with the whole state does this, since the main one may be stuck waiting for one that has failed."""
        self.preemption.ignore()
        if self.progress.steps and self._optimizer.updates == self._updates_after_last_step:
            try:
                self._keep_progress()
            except Exception:
                traceback.print_exc()

    def _report(self, step: int) -> None:
        if self._ranks.is_main:
            metrics = self.progress.metrics[step - 1]
            self._events.append(Event(kind="progress", done=step, total=self.total_steps, metrics=metrics))
