"""The product's loop in one process: its sample order, steering, scoring plans and policies around the toy's GRPO."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import pyarrow as pa

from filterloop.config.schema import Config
from filterloop.curriculum.adaptive.policy import assess, choose_pool, fewest_samples
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.adaptive.waves import budget, score_in_waves
from filterloop.curriculum.ledger import Tally
from filterloop.curriculum.rules import filter_samples
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.posteriors import Posteriors
from filterloop.kernels.curriculum.steering import Steering
from filterloop.training.schedule import step_batches
from toy.decisions import seen_in
from toy.grpo import Groups, Learner, Problems


@dataclass
class Spent:
    generated: int = 0
    trained: int = 0
    groups: int = 0
    """Of training."""
    teaching_groups: int = 0


class Loop:
    steering_lag = 0
    """The steps whose rollouts have not been observed when the next one's prompts are chosen."""

    def __init__(self, config: Config, learner: Learner, problems: Problems) -> None:
        self.config, self.learner, self.problems = config, learner, problems
        self.spent, self.steps, self._round_began = Spent(), 0, 0
        self.history: list[Evidence] = [Evidence.empty()]
        self.pool = np.arange(min(len(problems.samples), config.data.limit or len(problems.samples)))
        self._ids = [sample.id for sample in problems.samples[: len(self.pool)]]
        self._rng = np.random.default_rng(config.seed)
        self._is_adaptive = config.filter.policy == "adaptive"
        if self._is_adaptive:
            similarity = Similarity.of(problems.samples[: len(self.pool)], config.filter.similar)
            self.features = list(similarity.features().values())
            self.posteriors = self._believe()

    def run(self) -> Generator[object, None, None]:
        """Pauses after each step and each filter. It ends only if the pool does."""
        for number in count():
            yield from self.train(number)
            self.filter()
            yield number
            if len(self.pool) < self.config.filter.min_samples:
                return

    def train(self, number: int) -> Iterator[tuple[np.ndarray, Groups]]:
        config, train, steering = self.config, self.config.train, None
        if config.is_steered:
            steering = Steering(self.posteriors, self.pool, train.group_size, config.filter.explore, None)
        unobserved: list[Evidence] = []
        for planned in step_batches(self.pool, train, config.seed, number):
            rows = steering.choose(len(planned), self._rng) if steering else np.array(planned)
            groups = self.training_groups(rows)
            unobserved.append(self._noted(groups, trained=True))
            self.learn(groups)
            if steering and len(unobserved) > self.steering_lag:
                steering.observe(unobserved.pop(0))
            yield rows, groups

    def training_groups(self, rows: np.ndarray) -> Groups:
        groups = self.learner.sample(self.problems, rows, self.config.train.group_size)
        self.spent.generated += int(groups.lengths.sum())
        self.spent.groups += len(rows)
        self.spent.teaching_groups += int(groups.are_mixed.sum())
        return groups

    def learn(self, groups: Groups) -> None:
        self.spent.trained += self.learner.learn(self.problems, groups)
        self.steps += 1

    def filter(self) -> None:
        config = self.config
        if self._is_adaptive:
            self.posteriors = self._believe()
            rollouts = budget(config, len(self.pool))
            score_in_waves(self.posteriors, config, rollouts, lambda rows, n, _: self._sample(rows, n)[1], self._rng)
            seen = seen_in(self.history[self._round_began :], len(self._ids))
            self._round_began = len(self.history)
            scores = assess(seen, self.posteriors, config.train.group_size, config.filter.min_chance)
            fewest = fewest_samples(config)
            self.pool = np.flatnonzero(choose_pool(scores, None, config.filter, fewest, self._rng)["kept"])
        elif config.filter.policy != "none":
            ids, groups = [self._ids[row] for row in self.pool], self._sample(self.pool, config.score.rollouts)[0]
            columns = {"sample_id": np.repeat(ids, config.score.rollouts), "score": groups.scores.ravel()}
            scores = Tally.of(pa.table(columns | {"finish_reason": ["stop"] * groups.scores.size}), ids).table(ids)
            self.pool = np.array(filter_samples(scores, self._ids, config.filter, self.steps)[0], int)

    def _believe(self) -> Posteriors:
        return Posteriors(self.features, len(self._ids), Evidence.joined(*self.history), self.steps)

    def _sample(self, rows: np.ndarray, rollouts: int) -> tuple[Groups, Evidence]:
        groups = self.learner.sample(self.problems, rows, rollouts)
        self.spent.generated += int(groups.lengths.sum())
        return groups, self._noted(groups, trained=False)

    def _noted(self, groups: Groups, *, trained: bool) -> Evidence:
        each = groups.rows.repeat(groups.scores.shape[1])
        self.history.append(Evidence.of(each, np.full(len(each), self.steps), groups.scores.ravel(), trained=trained))
        return self.history[-1]
