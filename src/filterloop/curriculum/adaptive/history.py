"""The posteriors of `adaptive`: evidence from rollouts, its files, and the pool that training draws from by them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.posteriors import Posteriors
from filterloop.kernels.curriculum.steering import Steering
from filterloop.records.jobs import TrainJob
from filterloop.records.ledger import History
from filterloop.records.rollouts import Rollout, derive_seed
from filterloop.records.samples import Sample, places_of
from filterloop.records.stored import read_table, write_table

POSTERIOR_VERSION = 2
"""Cache keys hold this. Raise it whenever a change to the posteriors, the steering or the waves changes a result."""


def training_evidence(history: History, similarity: Similarity) -> Evidence:
    if not history.training_rollouts:
        return Evidence.empty()
    table = pa.concat_tables(read_table(file, ["sample_id", "step", "score"]) for file in history.training_rollouts)
    steps = history.first_step + np.asarray(table["step"], np.int64)
    found = Evidence.of(places_of(table["sample_id"], similarity.ids), steps, table["score"].to_numpy(), trained=True)
    # The round's candidate may be an earlier checkpoint than its last.
    return replace(found, steps=np.minimum(found.steps, history.step))


def scoring_evidence(rollouts: pa.Table, step: int, similarity: Similarity) -> Evidence:
    rows = places_of(rollouts["sample_id"], similarity.ids)
    return Evidence.of(rows, np.full(len(rows), step), rollouts["score"].to_numpy(), trained=False)


def fit_posteriors(history: History, similarity: Similarity, *this_round: Evidence) -> Posteriors:
    earlier = (_read_evidence(file, similarity) for file in history.evidence)
    evidence = Evidence.joined(Evidence.empty(), *earlier, *this_round)
    return Posteriors(list(similarity.features().values()), len(similarity.ids), evidence, history.step)


def write_evidence(path: Path, evidence: Evidence, similarity: Similarity) -> None:
    columns = dict(vars(evidence))
    write_table(path, pa.table({"id": similarity.ids.take(columns.pop("rows")), **columns}), values_repeat=False)


def _read_evidence(path: Path, similarity: Similarity) -> Evidence:
    """Read evidence, without the samples that a fork has taken out of the data."""
    table = read_table(path)
    rows = places_of(table["id"], similarity.ids)
    return Evidence(rows[rows >= 0], **{name: table[name].to_numpy()[rows >= 0] for name in table.column_names[1:]})


def history_inputs(digest: Callable[[Path], str], history: History) -> dict[str, Any]:
    assert history.similarity
    return {
        "version": POSTERIOR_VERSION,
        "similarity": digest(history.similarity),
        "evidence": [digest(file) for file in history.evidence],
        "training rollouts": [digest(file) for file in history.training_rollouts],
        "steps": [history.first_step, history.step],
    }


class SteeredPool:
    """Draws each step's samples by their posteriors, which follow the round's own rollouts.

    It stores nothing. After a resume it observes the saved rollouts again, and so chooses as it would have.
    """

    def __init__(self, job: TrainJob, history: History, pool: Sequence[Sample]) -> None:
        assert history.similarity
        similarity, settings = Similarity.read(history.similarity), job.config.filter
        rows = places_of([sample.id for sample in pool], similarity.ids)
        self._job, self._first_step = job, history.step
        self._samples = dict(zip(rows.tolist(), pool, strict=True))
        self._rows = {sample.id: row for row, sample in self._samples.items()}
        sources = similarity.sources if settings.keep_source_shares else None
        posteriors = fit_posteriors(history, similarity)
        self._steering = Steering(posteriors, rows, job.config.train.group_size, settings.explore, sources)

    def choose(self, count: int, steps_done: int) -> list[Sample]:
        rng = np.random.default_rng(derive_seed(self._job.config.seed, self._job.round, "steer", steps_done))
        return [self._samples[row] for row in rng.permutation(self._steering.choose(count, rng)).tolist()]

    def observe(self, rollouts: Sequence[Rollout]) -> None:
        """Take the rollouts of one or more whole steps, in order."""
        for step, members in groupby(rollouts, key=lambda rollout: rollout.step):
            rows, scores = zip(*((self._rows[rollout.sample_id], rollout.score) for rollout in members), strict=True)
            steps = np.full(len(rows), self._first_step + step)
            self._steering.observe(Evidence.of(np.array(rows), steps, np.array(scores, float), trained=True))
