"""One round of training: step, save, and keep enough progress to go on after any interruption."""

import time
import traceback
from collections import defaultdict
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import fmean

from filterloop.config.strategies import read_deepspeed_file
from filterloop.records.checkpoints import TrainFolder, TrainReport
from filterloop.records.compute import Compute
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import TrainJob
from filterloop.records.rollouts import Rollout, plan_groups, read_rollouts, write_rollouts
from filterloop.records.samples import Sample, read_ids, read_samples
from filterloop.rewards.grader import Grader
from filterloop.rewards.grades import ROLLOUTS_BEFORE_JUDGING_THE_GRADER, has_enough_grades, require_enough_grades
from filterloop.training.adapters import ignored_lora_settings
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.guessing import best_of_first_step
from filterloop.training.optimizer import save_tensors
from filterloop.training.preemption import JointPreemption, Preempted, Preemption
from filterloop.training.resume import Progress, ResumePoints
from filterloop.training.schedule import learning_rate_factor, step_batches
from filterloop.training.steering import SteeredPool
from filterloop.training.stepper import Stepper
from filterloop.training.trained_model import TrainedModel

_STEPS_IN_THROUGHPUT = 5


class Trainer:
    def __init__(self, job: TrainJob, ranks: Ranks, grader: Grader, events: EventLog) -> None:
        self._job = job
        self._ranks = ranks
        self._events = events
        self._output = TrainFolder(job.output)
        self._pool = read_samples(job.samples, read_ids(job.pool))
        self._saves = job.config.train.saved_steps(len(self._pool))
        self._points = ResumePoints(job.resume_points, job.output)
        # Before the model is loaded: an earlier worker may still be saving, and holding the memory.
        point = ranks.broadcast(self._points.claim(self._notice) if ranks.is_main else None)
        self._stepper = Stepper(job, ranks, grader)
        self._optimizer = self._stepper.learner.optimizer
        self._progress = self._points.restore(point, self._optimizer) if point else Progress()
        if job.checkpoint.optimizer and not point:
            self._optimizer.load(job.checkpoint.optimizer)
        self._updates_after_last_step = self._optimizer.updates
        self._unjudged_errors: list[str | None] = []
        self._kept_at = time.monotonic()
        self._is_sharded = self._stepper.policy.strategy.is_sharded
        self._preemption = JointPreemption(ranks) if self._is_sharded else Preemption()
        self._why_not_shared: str | None = None

    def train(self) -> None:
        self._say_what_is_ignored()
        self._say_if_prompts_are_not_shared()
        if self._progress.steps:
            self._notice(f"Training continues after step {self._progress.steps} of {self._saves[-1]}.")
        for step in range(1, self._progress.steps + 1):
            self._report(step)
        try:
            self._take_remaining_steps()
        except BaseException as error:
            # Sharded state takes all ranks to gather, and only preemption stops them all at one place.
            if isinstance(error, Preempted) or not self._is_sharded:
                self._keep_what_can_be_kept()
            raise
        saved = read_rollouts(self._output.rollouts(self._saves[0])) if self._ranks.is_main else []
        first_loss, last_loss = self._progress.first_loss, self._loss_over_guessing(saved)
        if self._ranks.is_main:
            last_steps = self._progress.metrics[-_STEPS_IN_THROUGHPUT:]
            rates = [metrics["throughput"] for metrics in last_steps if "throughput" in metrics]
            TrainReport(
                steps=self._saves[-1],
                saved_steps=self._saves,
                skipped_groups=sum(int(metrics["skipped_groups"]) for metrics in self._progress.metrics),
                shared_prompt=self._why_not_shared is None,
                throughput=fmean(rates) if rates else None,
                compute=sum(map(Compute.model_validate, self._progress.metrics), Compute()),
                loss_over_guessing=None if first_loss is None or last_loss is None else (first_loss, last_loss),
                has_updated=any(step["learning_rate"] and step["grad_norm"] for step in self._progress.metrics),
            ).write(self._output.report_file)

    def _loss_over_guessing(self, rollouts: list[Rollout]) -> float | None:
        best = self._ranks.broadcast(best_of_first_step(rollouts))
        samples = {sample.id: sample for sample in self._pool}
        return self._stepper.loss_over_guessing([(samples[one.sample_id], one.text) for one in best])

    def _take_remaining_steps(self) -> None:
        config = self._job.config
        self._save_if_due()
        batches = step_batches(self._pool, config.train, config.seed, self._job.round)
        steered = self._steered_pool()
        for samples, following in pairwise(chain(islice(batches, self._progress.steps, None), [[]])):
            if self._job.steering:
                chosen = steered.choose(len(samples), self._progress.steps) if steered else []
                samples, following = self._ranks.broadcast(chosen), []
            rollouts = self._step(samples, following)
            if steered:
                steered.observe(rollouts)
            has_saved = self._save_if_due()
            if self._progress.steps < self._saves[-1] and self._should_keep_progress(has_saved):
                with self._preemption.deferred():
                    self._keep_progress()

    def _should_keep_progress(self, has_saved: bool) -> bool:
        """The first rank's clock decides. Other ranks take part only if they hold some of the state."""
        is_due = has_saved or time.monotonic() - self._kept_at >= 60 * self._job.config.recovery.checkpoint_minutes
        return self._ranks.broadcast(is_due) if self._is_sharded else is_due and self._ranks.is_main

    def _steered_pool(self) -> SteeredPool | None:
        """Only the first rank has one: on another, a rounding error could choose differently."""
        if not (self._job.steering and self._ranks.is_main):
            return None
        steered = SteeredPool(self._job, self._job.steering, self._pool)
        for step in self._progress.saved_steps:
            steered.observe(read_rollouts(self._output.rollouts(step)))
        steered.observe(self._progress.unsaved)
        return steered

    def _step(self, samples: list[Sample], following: list[Sample]) -> list[Rollout]:
        job, settings, before = self._job, self._job.config.train, self._progress
        requests = self._stepper.requests(samples, before.steps)
        batch = self._stepper.sample(requests, before.steps, following, self._preemption)
        self._unjudged_errors += [rollout.error for rollout in batch.rollouts]
        if len(self._unjudged_errors) >= ROLLOUTS_BEFORE_JUDGING_THE_GRADER or before.steps + 1 in self._saves:
            require_enough_grades(self._unjudged_errors, job.config.grading)
            self._unjudged_errors = []
        on_schedule = before.steps + (job.checkpoint.steps if settings.carry.schedule else 0)
        rate = settings.learning_rate * learning_rate_factor(on_schedule, self._saves[-1], settings.schedule)
        first_loss = before.first_loss if before.steps else self._loss_over_guessing(batch.rollouts)
        with self._preemption.deferred():
            metrics = self._stepper.learn(batch, rate) | _equal_groups(batch.rollouts)
            unsaved = before.unsaved + batch.rollouts
            self._progress = Progress([*before.metrics, metrics], before.saved_steps, unsaved, first_loss)
            self._updates_after_last_step = self._optimizer.updates
            self._report(self._progress.steps)
        self._say_if_prompts_are_not_shared()
        return batch.rollouts

    def _say_what_is_ignored(self) -> None:
        if unread := (settings := self._job.config.train).unread_settings():
            self._notice(f"train.algorithm is {settings.algorithm}, which does not read {', '.join(unread)}.")
        for notice in ignored_lora_settings(self._stepper.policy.model, settings.lora) if settings.lora else ():
            self._notice(notice)
        if (path := self._job.config.compute.deepspeed) and (ignored := read_deepspeed_file(path).ignored):
            self._notice(f"The train settings decide the update, so these are ignored in {path}: {', '.join(ignored)}.")

    def _say_if_prompts_are_not_shared(self) -> None:
        if (why := self._stepper.learner.why_not_shared) != self._why_not_shared:
            self._why_not_shared = why
            self._notice(f"Prompts are computed once per completion, because {why}.")

    def _save_if_due(self) -> bool:
        job, config, progress = self._job, self._job.config, self._progress
        step = progress.steps
        if step not in self._saves or step in progress.saved_steps:
            return False
        if job.validation:
            samples, max_tokens = read_samples(job.validation), config.prompt.max_completion_tokens
            requests = plan_groups(samples, "validation", config.select, max_tokens, (config.seed, job.round))
            validation = self._stepper.sample(list(requests), step, preemption=self._preemption).rollouts
            require_enough_grades((rollout.error for rollout in validation), config.grading)
            if self._ranks.is_main:
                write_rollouts(self._output.validation(step), validation)
        adam_state = self._optimizer.state() if config.train.carry.optimizer else None
        if self._ranks.is_main:
            write_rollouts(self._output.rollouts(step), progress.unsaved)
            if adam_state:
                save_tensors(adam_state, self._output.optimizer(step))
        if critic := self._stepper.learner.critic:
            self._save(critic, self._output.critic(step))
        self._save(self._stepper.policy, self._output.weights(step))
        self._ranks.barrier()  # no rank may count the save as done before it is
        self._progress = replace(progress, saved_steps=[*progress.saved_steps, step], unsaved=[])
        return True

    def _save(self, trained: TrainedModel, folder: Path) -> None:
        weights = trained.weights_to_save()
        if self._ranks.is_main:
            trained.save(weights, folder, self._stepper.codec)

    def _keep_progress(self) -> None:
        # Steps that were taken while the grader was down taught nothing, and should be taken again.
        if has_enough_grades(self._unjudged_errors, self._job.config.grading):
            weights, adam_state = self._optimizer.weights(), self._optimizer.state()
            if weights:
                self._points.write(self._progress, weights, adam_state)
            if self._is_sharded:
                self._ranks.barrier()  # a rank that exits would have the job ended while the first still writes
            self._kept_at = time.monotonic()

    def _keep_what_can_be_kept(self) -> None:
        """Any rank that has the whole state does this, since the first may be stuck waiting for the one that failed."""
        self._preemption.ignore()
        if self._progress.steps and self._optimizer.updates == self._updates_after_last_step:
            try:
                self._keep_progress()
            except Exception:
                traceback.print_exc()

    def _report(self, step: int) -> None:
        if self._ranks.is_main:
            metrics = self._progress.metrics[step - 1]
            self._events.append(Event(kind="progress", done=step, total=self._saves[-1], metrics=metrics))

    def _notice(self, message: str) -> None:
        if self._ranks.is_main:
            print(message)
            self._events.notice(message)


def _equal_groups(rollouts: list[Rollout]) -> dict[str, float]:
    """Their share of the groups that have two rewards to compare. With a KL term they are not among the skipped."""
    rewards = defaultdict(list)
    for rollout in rollouts:
        if rollout.reward is not None:
            rewards[rollout.sample_id].append(rollout.reward)
    are_equal = [min(group) == max(group) for group in rewards.values() if len(group) > 1]
    return {"equal_groups": fmean(are_equal)} if are_equal else {}
