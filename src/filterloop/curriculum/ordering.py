"""The order in which a round meets its samples."""

import math
from collections.abc import Sequence
from pathlib import Path

from filterloop.records.samples import Sample
from filterloop.records.stored import read_table


def easiest_first(samples: Sequence[Sample], scores_file: Path | None) -> list[str]:
    """By the latest score, or else by the row's `prior_score`. Ties, and last those with neither, keep their order."""
    rows = read_table(scores_file, ["id", "score"]).to_pylist() if scores_file else []
    latest = {row["id"]: row["score"] for row in rows}

    def ease(sample: Sample) -> float:
        scores = (latest.get(sample.id), sample.columns.get("prior_score"))
        return next((score for score in scores if isinstance(score, int | float) and not math.isnan(score)), -math.inf)

    return [sample.id for sample in sorted(samples, key=ease, reverse=True)]
