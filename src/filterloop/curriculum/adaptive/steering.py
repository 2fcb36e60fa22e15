"""Drawing each step's samples by the posterior, which follows the round's own rollouts."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from filterloop.curriculum.adaptive.history import believe
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.steering import Steering
from filterloop.records.jobs import TrainJob
from filterloop.records.ledger import History
from filterloop.records.rollouts import Rollout, derive_seed
from filterloop.records.samples import Sample, places_of


class SteeredPool:
    """The pool stores nothing. After a resume it is shown the saved rollouts again, and so chooses as it would have."""

    def __init__(self, job: TrainJob, history: History, pool: Sequence[Sample]) -> None:
        assert history.similarity
        similarity, settings = Similarity.read(history.similarity), job.config.filter
        rows = places_of([sample.id for sample in pool], similarity.ids)
        self._job, self._first_step = job, history.step
        self._samples = dict(zip(rows.tolist(), pool, strict=True))
        self._rows = {sample.id: row for row, sample in self._samples.items()}
        sources = similarity.sources if settings.keep_source_shares else None
        beliefs = believe(history, similarity)
        self._steering = Steering(beliefs, rows, job.config.train.group_size, settings.explore, sources)

    def choose(self, count: int, steps_done: int) -> list[Sample]:
        rng = np.random.default_rng(derive_seed(self._job.config.seed, self._job.round, "steer", steps_done))
        return [self._samples[row] for row in rng.permutation(self._steering.choose(count, rng)).tolist()]

    def observe(self, rollouts: Sequence[Rollout]) -> None:
        """Takes the rollouts of one or more whole steps, in order."""
        for step, members in groupby(rollouts, key=lambda rollout: rollout.step):
            rows, scores = zip(*((self._rows[rollout.sample_id], rollout.score) for rollout in members), strict=True)
            steps = np.full(len(rows), self._first_step + step)
            self._steering.observe(Evidence.of(np.array(rows), steps, np.array(scores, float), trained=True))
