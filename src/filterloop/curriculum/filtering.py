"""Applying a policy, with a decision and a reason for every training sample."""

import numpy as np
import pandas as pd

from filterloop.config.curriculum import FilterConfig
from filterloop.curriculum.rules import load_rule
from filterloop.curriculum.scores import first_that_holds
from filterloop.records.samples import Ids, id_array, places_of

KEPT = "kept"


def filter_samples(
    scores: pd.DataFrame, all_ids: Ids, settings: FilterConfig, seed: int
) -> tuple[list[str], pd.DataFrame]:
    """The next pool, in order, and a table of id, kept and reason for `all_ids`."""
    policy = load_rule(settings.policy)
    scores = scores.reset_index(drop=True)
    score = scores["score"].to_numpy(float)
    cases = [("broken", ~np.isfinite(score) & policy.reads_scores), ("too_hard", policy.too_hard(score, settings))]
    reasons = first_that_holds([*cases, ("too_easy", policy.too_easy(score, settings))], policy.not_chosen)
    pool = policy.choose(scores[reasons == policy.not_chosen], settings, np.random.default_rng(seed))
    reason = reasons.reindex(places_of(all_ids, scores["id"])).fillna("dropped_earlier").reset_index(drop=True)
    kept = places_of(all_ids, pool) >= 0
    return pool, pd.DataFrame({"id": id_array(all_ids).to_pandas(), "kept": kept, "reason": reason.mask(kept, KEPT)})


def survive_an_outage(
    pool: list[str], decisions: pd.DataFrame, scores: pd.DataFrame, settings: FilterConfig
) -> tuple[list[str], pd.DataFrame]:
    """If no rollout at all could be graded, the grader was at fault, and the samples stay."""
    if scores["graded"].any():
        return pool, decisions
    room = (settings.max_samples or len(decisions)) - len(pool)
    staying = sorted(decisions.loc[decisions["reason"] == "broken", "id"])[: max(room, 0)]
    stays = decisions["id"].isin(staying)
    reasons = decisions["reason"].mask(stays, "grader_was_down")
    return pool + staying, decisions.assign(kept=decisions["kept"] | stays, reason=reasons)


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
