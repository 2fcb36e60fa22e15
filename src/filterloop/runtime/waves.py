"""The adaptive plan's waves, on shards that stay up."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from filterloop.config.schema import Config
from filterloop.curriculum.adaptive.history import believe, scoring_evidence, training_evidence
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.adaptive.waves import score_in_waves
from filterloop.kernels.arrays import Ints
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.records.ledger import History
from filterloop.records.rollouts import derive_seed, plan_training_groups
from filterloop.records.samples import stream_samples
from filterloop.rewards.grades import ROLLOUTS_BEFORE_JUDGING_THE_GRADER
from filterloop.runtime.run import Run
from filterloop.runtime.shards import Shards
from filterloop.runtime.state import Data


def score_adaptively(
    run: Run, data: Data, history: History, most_rollouts: int, shards: Shards, keep: Callable[[pa.Table], None]
) -> None:
    """Each wave follows from those before it, so a second attempt asks for the same chunks, and finds them."""
    assert history.similarity
    config, similarity = run.config, Similarity.read(history.similarity)
    made = np.zeros(len(similarity.ids), np.int32)

    def ask(rows: Ints, rollouts: int, wave: int) -> Evidence:
        samples = stream_samples(data.splits.file("train"), similarity.ids.take(rows))
        requests = plan_training_groups(samples, rollouts, config, (config.seed, run.round, "wave", wave))
        made_before, tallied, start = made[rows].repeat(rollouts), [], 0
        for table in shards.wave(requests, judged_from=ROLLOUTS_BEFORE_JUDGING_THE_GRADER):
            indices = table["index"].to_numpy() + made_before[start : start + len(table)]
            keep(table.set_column(table.column_names.index("index"), "index", pa.array(indices)))
            tallied.append(table.select(["sample_id", "score"]))
            start += len(table)
        made[rows] += rollouts
        return scoring_evidence(pa.concat_tables(tallied), history.step, similarity)

    trained = training_evidence(history, similarity)
    beliefs = believe(history, similarity, trained)
    ungradable = np.setdiff1d(trained.rows, trained.rows[trained.graded > 0])
    rng = np.random.default_rng(derive_seed(config.seed, run.round, "waves"))
    score_in_waves(beliefs, config, most_rollouts, ask, rng, ungradable.tolist())


def adaptive_inputs(config: Config, most_rollouts: int) -> dict[str, Any]:
    sampling = {"group_size", "temperature", "top_p", "top_k", "max_completion_tokens"}
    decision = {"min_chance", "max_samples", "keep_source_shares"}
    return (
        {"budget": most_rollouts}
        | config.train.model_dump(include=sampling)
        | config.filter.model_dump(include=decision)
    )
