"""One rank of a round of RL: choose prompts, sample, learn, validate, and save checkpoints."""

from contextlib import closing
from dataclasses import replace
from statistics import fmean

from filterloop.config.strategies import read_deepspeed_file
from filterloop.curriculum.evaluation import measure
from filterloop.records.checkpoints import TrainFolder, TrainReport
from filterloop.records.compute import Compute
from filterloop.records.events import EventLog
from filterloop.records.jobs import JobFolder, TrainJob
from filterloop.records.rollouts import Rollout, plan_groups, read_rollouts, write_rollouts, write_training_rollouts
from filterloop.records.samples import read_ids, read_samples, with_observation
from filterloop.rewards.grader import Grader
from filterloop.rewards.grades import ROLLOUTS_BEFORE_JUDGING_THE_GRADER, has_enough_grades, require_enough_grades
from filterloop.rollouts.groups import Group
from filterloop.rollouts.reward_models import grader_for
from filterloop.training.distributed.choice import with_fitting_strategy
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.guessing import best_of_first_step, first_turn
from filterloop.training.loop import TrainingLoop
from filterloop.training.policy import ignored_lora_settings
from filterloop.training.preemption import ending_by_the_signal
from filterloop.training.schedule import PromptSampler, prompt_sampler
from filterloop.training.stepper import Batch, StepRunner
from filterloop.training.tensor_files import save_tensors

_STEPS_IN_THROUGHPUT = 5


def run(job: TrainJob, folder: JobFolder) -> None:
    ranks = Ranks.of(job, folder)
    job = with_fitting_strategy(job, ranks, folder)
    with ending_by_the_signal(), grader_for(job) as grader:
        Trainer(job, ranks, grader, EventLog(folder.events)).train()


class Trainer:
    def __init__(self, job: TrainJob, ranks: Ranks, grader: Grader, events: EventLog) -> None:
        self._job = job
        self._ranks = ranks
        self._output = TrainFolder(job.output)
        self._pool = read_samples(job.samples, read_ids(job.pool))
        self._by_id = {sample.id: sample for sample in self._pool}
        self._saves = job.config.train.saved_steps(len(self._pool))
        self._validations = job.config.train.validated_steps(len(self._pool))
        self._loop = TrainingLoop(job, len(self._pool), ranks, events)
        self._stepper = StepRunner(job, ranks, grader)
        self._optimizer = self._stepper.learner.optimizer
        self._unjudged_errors: list[str | None] = []
        self._why_not_shared: str | None = None

    def train(self) -> None:
        self._say_what_is_ignored()
        self._say_if_prompts_are_not_shared()
        in_lockstep = self._stepper.policy.strategy.is_sharded or self._job.config.train.overlap
        running = self._loop.running(self._optimizer, in_lockstep=in_lockstep, is_worth_keeping=self._has_enough_grades)
        with closing(self._stepper), running:
            if (ahead := self._loop.progress.ahead) is not None:
                self._loop.progress = replace(self._loop.progress, ahead=list(map(self._with_media, ahead)))
            self._validate_if_due()
            self._save_if_due()
            sampler = self._prompt_sampler()
            for steps_done in range(self._loop.progress.steps, self._loop.total_steps):
                self._step(sampler)
                self._validate_if_due()
                has_saved = self._save_if_due()
                if steps_done + 1 < self._loop.total_steps:
                    self._loop.keep_progress_if_due(now=has_saved)
        self._write_report()

    def _prompt_sampler(self) -> PromptSampler:
        job, progress = self._job, self._loop.progress
        sampler = prompt_sampler(job, self._pool, self._ranks, progress.steps + (progress.ahead is not None))
        if job.steering and self._ranks.is_main:
            for step in progress.saved_steps:
                sampler.observe(read_rollouts(self._output.rollouts(step)))
            sampler.observe(progress.unsaved)
        return sampler

    def _step(self, sampler: PromptSampler) -> None:
        loop, stepper, before = self._loop, self._stepper, self._loop.progress
        stepper.clock.start_step()
        if (groups := before.ahead) is None:
            samples, following = sampler.choose(before.steps)
            groups = stepper.generate(stepper.requests(samples, before.steps), before.steps, following, loop.preemption)
        # The engine does not wait for this step's grades, so a steered sampler chooses without them.
        ahead = None
        if self._job.config.train.overlap and (step := before.steps + 1) < loop.total_steps:
            ahead = stepper.generate_ahead(stepper.requests(sampler.choose(step)[0], step), step)
        batch = stepper.collect(groups, before.steps)
        self._judge_the_grader(batch)
        sampler.observe(batch.rollouts)
        first_loss = before.first_loss if before.steps else self._loss_over_guessing(batch.rollouts)
        with loop.preemption.deferred():
            metrics = stepper.learn(batch, loop.learning_rate())
            unsaved, next_groups = before.unsaved + batch.rollouts, ahead.result() if ahead else None
            loop.progress = replace(before, unsaved=unsaved, first_loss=first_loss, ahead=next_groups)
            tokens = sum(r.prompt_tokens + r.completion_tokens + (r.observation_tokens or 0) for r in batch.rollouts)
            loop.end_step(metrics | stepper.clock.metrics(tokens, self._ranks.count))
        self._say_if_prompts_are_not_shared()

    def _judge_the_grader(self, batch: Batch) -> None:
        self._unjudged_errors += [rollout.error for rollout in batch.rollouts]
        if len(self._unjudged_errors) >= ROLLOUTS_BEFORE_JUDGING_THE_GRADER or batch.steps_done + 1 in self._saves:
            require_enough_grades(self._unjudged_errors, self._job.config.grading)
            self._unjudged_errors = []

    def _with_media(self, group: Group) -> Group:
        """A group from a resume point has none."""
        sample = self._by_id[group.rollouts[0].sample_id]
        return replace(group, media=self._stepper.codec.prompt(sample).media) if sample.media else group

    def _has_enough_grades(self) -> bool:
        """Steps that were taken while the grader was down taught nothing, and should be taken again."""
        unjudged = [self._unjudged_errors]
        if (ahead := self._loop.progress.ahead) is not None:
            by_group = self._ranks.all_gather([[rollout.error for rollout in group.rollouts] for group in ahead])
            unjudged.append([error for errors in by_group for error in errors])
        return all(has_enough_grades(errors, self._job.config.grading) for errors in unjudged)

    def _write_report(self) -> None:
        progress = self._loop.progress
        saved = read_rollouts(self._output.rollouts(self._saves[0])) if self._ranks.is_main else []
        first_loss, last_loss = progress.first_loss, self._loss_over_guessing(saved)
        if not self._ranks.is_main:
            return
        rates = [step["throughput"] for step in progress.metrics[-_STEPS_IN_THROUGHPUT:] if "throughput" in step]
        TrainReport(
            steps=self._loop.total_steps,
            saved_steps=self._saves,
            skipped_groups=sum(int(step["skipped_groups"]) for step in progress.metrics),
            shared_prompt=self._why_not_shared is None,
            throughput=fmean(rates) if rates else None,
            compute=sum(map(Compute.model_validate, progress.metrics), Compute()),
            loss_over_guessing=None if first_loss is None or last_loss is None else (first_loss, last_loss),
            has_updated=any(step["learning_rate"] and step["grad_norm"] for step in progress.metrics),
        ).write(self._output.report_file)

    def _loss_over_guessing(self, rollouts: list[Rollout]) -> float | None:
        best = self._ranks.broadcast(best_of_first_step(rollouts))
        replies = [
            (with_observation(self._by_id[one.sample_id], one.observation or ""), first_turn(one)) for one in best
        ]
        return self._stepper.loss_over_guessing(replies)

    def _say_what_is_ignored(self) -> None:
        if unread := (settings := self._job.config.train).unread_settings():
            self._loop.say(f"train.algorithm is {settings.algorithm}, which does not read {', '.join(unread)}.")
        if (interval := settings.eval_steps) and interval > (steps := self._loop.total_steps):
            self._loop.say(
                f"train.eval_steps is {interval}, so this round of {steps} steps is validated only at its end."
            )
        for notice in ignored_lora_settings(self._stepper.policy.model, settings.lora) if settings.lora else ():
            self._loop.say(notice)
        if (path := self._job.config.compute.deepspeed) and (ignored := read_deepspeed_file(path).ignored):
            self._loop.say(
                f"The train settings decide the update, so these are ignored in {path}: {', '.join(ignored)}."
            )

    def _say_if_prompts_are_not_shared(self) -> None:
        if (why := self._stepper.learner.why_not_shared) != self._why_not_shared:
            self._why_not_shared = why
            self._loop.say(f"Prompts are computed once per completion, because {why}.")

    def _validate_if_due(self) -> None:
        """Use the seeds of the validation that follows the round, so that scores differ only through the weights."""
        job, config, progress = self._job, self._job.config, self._loop.progress
        step = progress.steps
        if not job.validation or step not in self._validations:
            return
        if step in progress.saved_steps or any(name.startswith("validation") for name in progress.metrics[-1]):
            return  # An earlier worker has done it.
        samples, max_tokens = read_samples(job.validation), config.prompt.max_completion_tokens
        requests = plan_groups(samples, "validation", config.select, max_tokens, (config.seed, job.round))
        rollouts = self._stepper.sample(list(requests), step, self._loop.preemption).rollouts
        require_enough_grades((rollout.error for rollout in rollouts), config.grading)
        metrics = {}
        if self._ranks.is_main:
            write_rollouts(file := self._output.validation(step), rollouts)
            evaluation = measure(file, job.validation, config, config.select.sets)
            figures = evaluation.metrics("validation")
            if len(evaluation.sets) > 1 and not config.train.eval_steps:
                # The overall score depends on select.sets, which is in this stage's key only with eval_steps.
                del figures["validation"]
            metrics = {name: value for name, value in figures.items() if value is not None}
        self._loop.add_to_last_step(self._ranks.broadcast(metrics))

    def _save_if_due(self) -> bool:
        config, progress = self._job.config, self._loop.progress
        step = progress.steps
        if step not in self._saves or step in progress.saved_steps:
            return False
        adam_state = self._optimizer.state() if config.train.carry.optimizer else None
        if self._ranks.is_main:
            write_training_rollouts(self._output.rollouts(step), progress.unsaved)
            if adam_state:
                save_tensors(adam_state, self._output.optimizer(step))
        if critic := self._stepper.learner.critic:
            self._loop.save_checkpoint(critic, self._output.critic(step), self._stepper.codec)
        self._loop.save_checkpoint(self._stepper.policy, self._output.weights(step), self._stepper.codec)
        self._ranks.barrier()  # No rank may count the save as done before it is.
        self._loop.progress = replace(progress, saved_steps=[*progress.saved_steps, step], unsaved=[])
        return True
