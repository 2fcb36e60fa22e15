"""One step of training in its two halves: sampling graded groups, and learning from them."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from threading import Thread

import torch

from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.transformers.engine import TransformersEngine
from filterloop.models.logprobs import completion_logprobs, untempered
from filterloop.models.towers import expect_samples
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import EPISODE_COUNTS, GroupRequest, Rollout, plan_training_groups
from filterloop.records.samples import Sample
from filterloop.rewards.grader import Grader
from filterloop.rollouts.groups import Group, Trajectory
from filterloop.rollouts.micro_batches import Example, MicroBatch
from filterloop.rollouts.source import source_for
from filterloop.training.allocator import keep_freed_memory
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.guessing import over_guessing
from filterloop.training.learner import GrpoLearner, Learner
from filterloop.training.passes import Passes
from filterloop.training.policy import Policy
from filterloop.training.ppo import PpoLearner
from filterloop.training.preemption import Preemption
from filterloop.training.weight_sync import start_engine


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    """The groups of this rank."""
    rollouts: list[Rollout]
    """The rollouts of all ranks."""
    seconds: float
    steps_done: int


class StepRunner:
    def __init__(self, job: LearningJob, ranks: Ranks, grader: Grader) -> None:
        self._job = job
        self._ranks = ranks
        self.codec = PromptCodec.for_job(job)
        self.policy = Policy(job, ranks.device, self.codec.vision)
        self.learner: Learner
        if job.config.train.algorithm == "ppo":
            self.learner = PpoLearner(job, self.policy, ranks, self.codec)
        else:
            self.learner = GrpoLearner(job, self.policy, ranks, self.codec.vision)
        self._synced = start_engine(job, self.codec, self.policy, ranks)
        # This comes last, so that what loading has freed is not kept.
        if job.runtime.device == "cpu":
            keep_freed_memory()
        self._source = source_for(job, self._synced.engine, self.codec, grader)

    def close(self) -> None:
        self._source.close()

    def requests(self, samples: list[Sample], steps_done: int) -> list[GroupRequest]:
        config = self._job.config
        seed_parts = (config.seed, self._job.round, "step", steps_done)
        return list(plan_training_groups(samples, config.train.group_size, config, seed_parts))

    def sample(
        self,
        requests: list[GroupRequest],
        steps_done: int,
        following: Sequence[Sample] = (),
        preemption: Preemption | None = None,
    ) -> Batch:
        """`following` is the next step's samples, where they are known."""
        started = time.perf_counter()
        self._read_ahead([request.sample for request in requests], list(following))
        make = partial(self._source.groups, self._ranks.shard(requests), steps_done)
        with self._synced.sampling(self.learner.optimizer.updates):
            groups = preemption.droppable(make) if preemption else make()
        return self.batch_of(groups, started, steps_done)

    def sample_ahead(self, requests: list[GroupRequest], steps_done: int) -> "Future[tuple[list[Group], float]]":
        """Send the weights, and sample the next step's groups with them while they are updated.

        The result is this rank's groups, and the seconds that they took.
        """
        started, result = time.perf_counter(), Future[tuple[list[Group], float]]()

        def sample() -> None:
            try:
                groups = self._source.groups(self._ranks.shard(requests), steps_done)
                result.set_result(([group.one_step_behind() for group in groups], time.perf_counter() - started))
            except BaseException as error:
                result.set_exception(error)

        # A server keeps the weights after this block. A worker whose update fails must not wait for the thread.
        with self._synced.sampling(self.learner.optimizer.updates):
            Thread(target=sample, name="sampling ahead", daemon=True).start()
        return result

    def batch_of(self, groups: list[Group], started: float, steps_done: int) -> Batch:
        """All ranks must call it."""
        all_groups = self._ranks.all_gather([group.rollouts for group in groups])
        rollouts = [rollout for group in all_groups for rollout in group]
        return Batch(groups, rollouts, time.perf_counter() - started, steps_done)

    def _read_ahead(self, *steps: list[Sample]) -> None:
        if self.codec.vision:
            tower = self.policy.tower if self._job.runtime.engine == "transformers" else None
            shares = map(self._ranks.shard, steps)
            expect_samples(self.codec.vision, tower, {tuple(sample.id for sample in own): own for own in shares})

    def learn(self, batch: Batch, learning_rate: float) -> dict[str, float]:
        """Return the step's metrics."""
        started = time.perf_counter()
        metrics = self.learner.learn(batch.groups, learning_rate, batch.steps_done) | _rollout_metrics(batch.rollouts)
        if self.learner.why_not_shared and isinstance(engine := self._synced.engine, TransformersEngine):
            engine.why_not_shared = self.learner.why_not_shared
        seconds = time.perf_counter() - started
        return metrics | {
            "learning_rate": learning_rate,
            "update_seconds": seconds,
            "generated_tokens": sum(rollout.completion_tokens for rollout in batch.rollouts),
        }

    @torch.no_grad()
    def loss_over_guessing(self, replies: list[tuple[Sample, str]]) -> float | None:
        """Return the policy's loss on these replies, over that of a uniform guess. All ranks must call it."""
        passes, model = Passes(self._job.runtime, self._ranks, self.codec.vision), self.policy.strategy.forward
        logprobs: list[float] = []
        for sample, text in replies:
            prompt, tokens = self.codec.prompt(sample), self.codec.tokenizer.encode(text, add_special_tokens=False)
            # Text may spell a medium's token, or come to more tokens than were sampled.
            tokens = [one for one in tokens if one not in self.codec.end_tokens][: self.learner.max_completion_tokens]
            batch = MicroBatch([Example(prompt.tokens, Trajectory(tokens), 0, 0, prompt.media)])
            if tokens:
                logprobs += passes.run(completion_logprobs, untempered(model), batch, shared=False).tolist()
        return over_guessing(logprobs, len(self.codec.tokenizer))


def _rollout_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    columns: dict[str, list[float | None]] = {
        "reward": [rollout.reward for rollout in rollouts],
        "score": [rollout.score for rollout in rollouts],
        "completion_tokens": [rollout.completion_tokens for rollout in rollouts],
        "truncated": [rollout.finish_reason == "length" for rollout in rollouts],
        "ungraded": [rollout.score is None for rollout in rollouts],
        **{name: [getattr(rollout, name) for rollout in rollouts] for name in EPISODE_COUNTS},
        **{f"parts/{name}": [rollout.parts[name] for rollout in rollouts] for name in rollouts[0].parts},
    }
    for rollout in rollouts:
        for name, value in rollout.metrics.items():
            columns.setdefault(f"logged/{name}", []).append(value)
    known = {name: [value for value in values if value is not None] for name, values in columns.items()}
    return {name: fmean(values) for name, values in known.items() if values}
