"""One round of training: sample, grade, learn, save."""

import time
from collections.abc import Callable
from statistics import fmean

from filterloop.config.curriculum import RolloutPlan
from filterloop.data.prompts import PromptCodec
from filterloop.engines.protocol import Engine
from filterloop.engines.rollouts import Group, RolloutMaker
from filterloop.engines.transformers_engine import TransformersEngine
from filterloop.records.checkpoints import TrainFolder, TrainReport
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import TrainJob
from filterloop.records.rollouts import GroupRequest, Rollout, plan_groups, write_rollouts
from filterloop.records.samples import Sample, read_ids, read_samples
from filterloop.rewards.grader import Grader
from filterloop.rewards.health import require_enough_grades
from filterloop.training.learner import Learner
from filterloop.training.policy import Policy
from filterloop.training.ranks import Ranks
from filterloop.training.schedule import learning_rate_factor, saved_steps, step_batches

# A few early failures are not yet a broken grader.
_ROLLOUTS_BEFORE_JUDGING_THE_GRADER = 64


class Trainer:
    def __init__(self, job: TrainJob, ranks: Ranks, grader: Grader, events: EventLog) -> None:
        self._job = job
        self._ranks = ranks
        self._events = events
        self._output = TrainFolder(job.output)
        self._codec = PromptCodec(job.tokenizer, job.config.prompt, trust_remote_code=job.config.trust_remote_code)
        self._policy = Policy(job, ranks.device)
        self._learner = Learner(job, self._policy, ranks)
        if job.checkpoint.optimizer:
            self._learner.optimizer.load(job.checkpoint.optimizer)
        engine, self._send_weights = self._start_engine()
        self._maker = RolloutMaker(engine, self._codec, grader, job.checkpoint_digest)

    def _start_engine(self) -> tuple[Engine, Callable[[], None]]:
        """The engine, and what brings it up to date with the policy."""
        if self._job.runtime.engine == "transformers":
            return TransformersEngine(self._job, self._codec, self._policy.model), lambda: None
        from filterloop.engines.vllm_engine import VllmEngine

        engine = VllmEngine(self._job, self._codec)
        return engine, lambda: engine.load_weights(self._policy.merged_weights())

    def train(self) -> None:
        job, config = self._job, self._job.config
        pool = read_samples(job.samples, read_ids(job.pool))
        saves = saved_steps(len(pool), config.train)
        if self._ranks.is_first and self._learner.why_not_shared:
            self._events.notice(f"Prompts are computed once per completion, because {self._learner.why_not_shared}.")
        unsaved: list[Rollout] = []
        errors: list[str | None] = []
        skipped_groups = 0
        self._send_weights()
        for step, samples in enumerate(step_batches(pool, config.train, config.seed, job.round), 1):
            rollouts, metrics = self._step(samples, step - 1, saves[-1])
            unsaved += rollouts
            errors += [rollout.error for rollout in rollouts]
            skipped_groups += int(metrics["skipped_groups"])
            if len(errors) >= _ROLLOUTS_BEFORE_JUDGING_THE_GRADER or step in saves:
                require_enough_grades(errors, config.grading)
                errors = []
            if step in saves:
                self._save(step, unsaved)
                unsaved = []
            if self._ranks.is_first:
                self._events.append(Event(kind="progress", done=step, total=saves[-1], metrics=metrics))
        if self._ranks.is_first:
            shared = self._learner.why_not_shared is None
            report = TrainReport(
                steps=saves[-1], saved_steps=saves, skipped_groups=skipped_groups, shared_prompt=shared
            )
            report.write(self._output.report_file)

    def _step(self, samples: list[Sample], steps_done: int, total: int) -> tuple[list[Rollout], dict[str, float]]:
        job, settings = self._job, self._job.config.train
        started = time.perf_counter()
        # Constructed unchecked: a group that can only repeat itself is refused when the config is loaded.
        plan = RolloutPlan.model_construct(
            rollouts=settings.group_size, temperature=settings.temperature, top_p=settings.top_p, top_k=settings.top_k
        )
        occasion = (job.config.seed, job.round, "step", steps_done)
        requests = plan_groups(samples, "train", plan, self._learner.max_completion_tokens, occasion)
        groups, rollouts = self._sample(requests, steps_done)
        sampled = time.perf_counter()
        on_schedule = steps_done + (job.checkpoint.steps if settings.carry.schedule else 0)
        learning_rate = settings.learning_rate * learning_rate_factor(on_schedule, total, settings.schedule)
        metrics = self._learner.learn(groups, learning_rate)
        self._send_weights()
        return rollouts, metrics | _rollout_metrics(rollouts) | {
            "learning_rate": learning_rate,
            "generation_seconds": sampled - started,
            "update_seconds": time.perf_counter() - sampled,
        }

    def _sample(self, requests: list[GroupRequest], steps_done: int) -> tuple[list[Group], list[Rollout]]:
        """This rank's groups, and the rollouts of all ranks."""
        groups = self._maker.make(self._ranks.mine(requests), steps_done)
        everyone = self._ranks.together([group.rollouts for group in groups])
        return groups, [rollout for group in everyone for rollout in group]

    def _save(self, step: int, rollouts: list[Rollout]) -> None:
        job, config = self._job, self._job.config
        if job.validation:
            samples, max_tokens = read_samples(job.validation), config.prompt.max_completion_tokens
            requests = plan_groups(samples, "validation", config.select, max_tokens, (config.seed, job.round))
            _, validation = self._sample(requests, step)
            require_enough_grades((rollout.error for rollout in validation), config.grading)
            if self._ranks.is_first:
                write_rollouts(self._output.validation(step), validation)
        if self._ranks.is_first:
            write_rollouts(self._output.rollouts(step), rollouts)
            if config.train.carry.optimizer:
                self._learner.optimizer.save(self._output.optimizer(step))
            self._policy.save(self._output.weights(step), self._codec)


def _rollout_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    columns: dict[str, list[float | None]] = {
        "reward": [rollout.reward for rollout in rollouts],
        "score": [rollout.score for rollout in rollouts],
        "completion_tokens": [rollout.completion_tokens for rollout in rollouts],
        "truncated": [rollout.finish_reason == "length" for rollout in rollouts],
        "ungraded": [rollout.score is None for rollout in rollouts],
        **{f"parts/{name}": [rollout.parts[name] for rollout in rollouts] for name in rollouts[0].parts},
    }
    known = {name: [value for value in values if value is not None] for name, values in columns.items()}
    return {name: fmean(values) for name, values in known.items() if values}
