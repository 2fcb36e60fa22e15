"""Applying a policy, with a decision and a reason for every training sample."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from filterloop.config.curriculum import FilterConfig
from filterloop.curriculum.policies import load_policy

KEPT = "kept"


def filter_samples(
    scores: pd.DataFrame, all_ids: Sequence[str], settings: FilterConfig, seed: int
) -> tuple[list[str], pd.DataFrame]:
    """The next pool, in order, and a table of id, kept and reason for `all_ids`."""
    policy = load_policy(settings.policy)
    scores = scores.reset_index(drop=True)
    score = scores["score"].to_numpy(float)
    reasons = np.select(
        [~np.isfinite(score) & policy.reads_scores, policy.too_hard(score, settings), policy.too_easy(score, settings)],
        ["broken", "too_hard", "too_easy"],
        policy.not_chosen,
    )
    pool = policy.choose(scores[reasons == policy.not_chosen], settings, np.random.default_rng(seed))
    reason = (
        pd.Series(reasons, index=scores["id"], dtype="str")
        .reindex(pd.Index(list(all_ids), name="id", dtype="str"))
        .fillna("dropped_earlier")
    )
    kept = reason.index.isin(pool)
    return pool, pd.DataFrame({"kept": kept, "reason": reason.mask(kept, KEPT)}).reset_index()


def count_dropped(decisions: pd.DataFrame) -> dict[str, int]:
    counts = decisions.loc[~decisions["kept"], "reason"].value_counts()
    return {str(reason): int(count) for reason, count in sorted(counts.items())}


def describe_dropped(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in dropped.items()) or "none"


def why_pool_is_too_small(kept: int, dropped: dict[str, int], min_samples: int) -> str | None:
    if kept >= min_samples:
        return None
    size = "is empty" if kept == 0 else f"has {kept} samples, fewer than filter.min_samples ({min_samples})"
    return f"The pool {size}. Dropped: {describe_dropped(dropped)}."
