"""Evidence from rollouts, its files, and the beliefs that follow from it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.kernels.curriculum.beliefs import Beliefs
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.records.ledger import History
from filterloop.records.samples import places_of
from filterloop.records.stored import read_table, write_table

BELIEFS_VERSION = 1
"""Cache keys hold this. Raise it whenever a change to the beliefs, the steering or the waves changes a result."""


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


def believe(history: History, similarity: Similarity, *this_round: Evidence) -> Beliefs:
    earlier = (_read_evidence(file, similarity) for file in history.evidence)
    evidence = Evidence.joined(Evidence.empty(), *earlier, *this_round)
    return Beliefs(list(similarity.traits().values()), len(similarity.ids), evidence, history.step)


def write_evidence(path: Path, evidence: Evidence, similarity: Similarity) -> None:
    columns = dict(vars(evidence))
    write_table(path, pa.table({"id": similarity.ids.take(columns.pop("rows")), **columns}), values_repeat=False)


def _read_evidence(path: Path, similarity: Similarity) -> Evidence:
    """Leaves out the samples that a fork has taken out of the data."""
    table = read_table(path)
    rows = places_of(table["id"], similarity.ids)
    return Evidence(rows[rows >= 0], **{name: table[name].to_numpy()[rows >= 0] for name in table.column_names[1:]})


def history_inputs(digest: Callable[[Path], str], history: History) -> dict[str, Any]:
    assert history.similarity
    return {
        "version": BELIEFS_VERSION,
        "similarity": digest(history.similarity),
        "evidence": [digest(file) for file in history.evidence],
        "training rollouts": [digest(file) for file in history.training_rollouts],
        "steps": [history.first_step, history.step],
    }
