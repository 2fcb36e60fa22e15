"""From rollouts to one score per sample."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from filterloop.kernels.intervals import wilson_interval

ROLLOUT_COLUMNS = ["sample_id", "set", "source", "score", "finish_reason"]


def score_samples(rollouts: pd.DataFrame, ids: Sequence[str]) -> pd.DataFrame:
    """One row for each id, in that order. Only task scores count, and an ungraded rollout is missing, not wrong."""
    table = (
        rollouts.assign(truncated=rollouts["finish_reason"] == "length")
        .groupby("sample_id")
        .agg(
            rollouts=("score", "size"),
            graded=("score", "count"),
            score=("score", "mean"),
            truncated_share=("truncated", "mean"),
        )
        .reindex(pd.Index(list(ids), name="id", dtype="str"))
        .fillna({"rollouts": 0, "graded": 0})
        .astype({"rollouts": "int64", "graded": "int64", "score": "float64", "truncated_share": "float64"})
    )
    # The mean of three 0.7s must not land on the other side of a threshold of 0.7.
    table["score"] = table["score"].round(12)
    table["low"], table["high"] = wilson_interval(table["score"].to_numpy(), table["graded"].to_numpy(float))
    table["status"] = np.select(
        [table["rollouts"] == 0, table["graded"] == 0, table["score"] == 0, table["score"] == 1],
        ["unscored", "broken", "too_hard", "too_easy"],
        "trainable",
    )
    return table.reset_index()
