"""One step of training in its two halves: sampling graded groups, and learning from them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from threading import Thread
from typing import Any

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
from filterloop.training.step_clock import StepClock, TimedEngine
from filterloop.training.weight_sync import start_engine


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    """The groups of this rank."""
    rollouts: list[Rollout]
    """The rollouts of all ranks."""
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
        self.clock = StepClock()
        self._source = source_for(job, TimedEngine(self._synced.engine, self.clock), self.codec, grader)

    def close(self) -> None:
        self._source.close()

    def requests(self, samples: list[Sample], steps_done: int) -> list[GroupRequest]:
        config = self._job.config
        seed_parts = (config.seed, self._job.round, "step", steps_done)
        return list(plan_training_groups(samples, config.train.group_size, config, seed_parts))

    def sample(self, requests: list[GroupRequest], steps_done: int, preemption: Preemption | None = None) -> Batch:
        """Return graded groups, and start no pass. All ranks must call it, as they must each method below."""
        self._read_ahead([request.sample for request in requests])
        return self._batch_of(list(self._generate(requests, steps_done, preemption, waits=True)), steps_done)

    def generate(
        self, requests: list[GroupRequest], steps_done: int, following: list[Sample], preemption: Preemption | None
    ) -> Iterable[Group]:
        """Return this rank's groups for `collect`. `following` is the next step's samples, where they are known."""
        self._read_ahead([request.sample for request in requests], following)
        needs_engine = self._job.config.has_episodes and not self._synced.leaves_room
        return self._generate(requests, steps_done, preemption, waits=needs_engine or not self.learner.can_start_early)

    def generate_ahead(self, requests: list[GroupRequest], steps_done: int) -> Future[Iterable[Group]]:
        """Send the weights, and generate the next step's groups with them while they are updated."""
        result = Future[Iterable[Group]]()

        def generate() -> None:
            try:
                with self.clock.timing("generation"):
                    groups = self._begin(requests, steps_done, waits=self._job.config.has_episodes, lag=1)
                result.set_result(groups)
            except BaseException as error:
                result.set_exception(error)

        # A server keeps the weights after this block. A worker whose update fails must not wait for the thread.
        with self._sampling():
            Thread(target=generate, name="generating ahead", daemon=True).start()
        return result

    def collect(self, groups: Iterable[Group], steps_done: int) -> Batch:
        """Wait for the groups' grades. Meanwhile, those that have theirs go through their backward pass."""
        self.learner.check_sharing(self.clock.timing_waits("generation", groups))
        for group in self.clock.timing_waits("generation", groups):
            if self.learner.can_start_early:
                with self.clock.timing("update"):
                    self.learner.start_early(group)
        return self._batch_of(list(groups), steps_done)

    def _generate(
        self, requests: list[GroupRequest], steps_done: int, preemption: Preemption | None, *, waits: bool
    ) -> Iterable[Group]:
        begin = partial(self._begin, requests, steps_done, waits=waits)
        with self._sampling(), self.clock.timing("generation"):
            return preemption.droppable(begin) if preemption else begin()

    def _begin(self, requests: list[GroupRequest], steps_done: int, *, waits: bool, lag: int = 0) -> Iterable[Group]:
        groups = self._source.begin(self._ranks.shard(requests), steps_done, lag)
        return list(groups) if waits else groups

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self.clock.timing("generation"), self.clock.timing("weight_sync"):
                stack.enter_context(self._synced.sampling(self.learner.optimizer.updates))
            yield

    def _batch_of(self, groups: list[Group], steps_done: int) -> Batch:
        with self.clock.timing("generation"):
            all_groups = self._ranks.all_gather([group.rollouts for group in groups])
        return Batch(groups, [rollout for group in all_groups for rollout in group], steps_done)

    def _read_ahead(self, *steps: list[Sample]) -> None:
        if self.codec.vision:
            tower = self.policy.tower if self._job.runtime.engine == "transformers" else None
            shares = map(self._ranks.shard, steps)
            expect_samples(self.codec.vision, tower, {tuple(sample.id for sample in own): own for own in shares})

    def learn(self, batch: Batch, learning_rate: float) -> dict[str, float]:
        """Return the step's metrics."""
        with self.clock.timing("update"):
            metrics = self.learner.learn(batch.groups, learning_rate, batch.steps_done)
        if self.learner.why_not_shared and isinstance(engine := self._synced.engine, TransformersEngine):
            engine.why_not_shared = self.learner.why_not_shared
        return metrics | _rollout_metrics(batch.rollouts) | {"learning_rate": learning_rate}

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
    columns: dict[str, list[Any]] = {
        "reward": [rollout.reward for rollout in rollouts],
        "score": [rollout.score for rollout in rollouts],
        "completion_tokens": [rollout.completion_tokens for rollout in rollouts],
        "equal_groups": _are_equal(rollouts),
        "truncated": [rollout.finish_reason == "length" for rollout in rollouts],
        "ungraded": [rollout.score is None for rollout in rollouts],
        **{name: [getattr(rollout, name) for rollout in rollouts] for name in EPISODE_COUNTS},
        **{f"parts/{name}": [rollout.parts[name] for rollout in rollouts] for name in rollouts[0].parts},
    }
    for rollout in rollouts:
        for name, value in rollout.metrics.items():
            columns.setdefault(f"logged/{name}", []).append(value)
    known = {name: [value for value in values if value is not None] for name, values in columns.items()}
    means = {name: fmean(values) for name, values in known.items() if values}
    if len(known["reward"]) > 1:
        means["reward_std"] = stdev(known["reward"])
    return means | {"generated_tokens": sum(rollout.completion_tokens for rollout in rollouts)}


def _are_equal(rollouts: list[Rollout]) -> list[bool]:
    """Return whether a group's rewards are equal, for each with two to compare. A KL term still trains those."""
    rewards = defaultdict(list)
    for rollout in rollouts:
        if rollout.reward is not None:
            rewards[rollout.sample_id].append(rollout.reward)
    return [min(group) == max(group) for group in rewards.values() if len(group) > 1]
