"""Each filter policy's rule for choosing and ordering the next pool, and the reason recorded for every sample."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from filterloop import plugins
from filterloop.config.curriculum import FilterConfig
from filterloop.config.secrets import with_secrets
from filterloop.curriculum.ledger import first_that_holds
from filterloop.errors import BadInput, did_you_mean
from filterloop.kernels.curriculum.steering import evenly_spaced, log_priority, weighted_draw
from filterloop.records.samples import Ids, Sample, id_array, places_of
from filterloop.records.stored import read_table

_TIME_R1_HIGHEST = 0.7
_USUAL_GROUP_SIZE = 8
KEPT = "kept"


def _any_score(score: Any, settings: FilterConfig) -> Any:
    return np.zeros(np.shape(score), dtype=bool)


@dataclass(frozen=True)
class Rule:
    choose: Callable[[pd.DataFrame, FilterConfig, np.random.Generator], list[str]]
    """This picks and orders ids from the rows that are neither broken, too hard nor too easy."""
    too_hard: Callable[[Any, FilterConfig], Any] = _any_score
    too_easy: Callable[[Any, FilterConfig], Any] = _any_score
    reads_scores: bool = True
    not_chosen: str = "over_max_samples"
    """The reason recorded for a row that `choose` leaves out."""


def _draw(rows: pd.DataFrame, log_weights: Any, settings: FilterConfig, rng: np.random.Generator) -> list[str]:
    """Draw at most max_samples rows, in their present order, on which the draw does not depend."""
    by_id = rows[["id"]].assign(log_weight=log_weights).sort_values("id")
    drawn = weighted_draw(by_id["log_weight"].to_numpy(float), settings.max_samples or len(rows), rng)
    return by_id["id"].iloc[drawn].sort_index().tolist()


def _everything(rows: pd.DataFrame, settings: FilterConfig, rng: np.random.Generator) -> list[str]:
    return rows["id"].tolist()


def _uniform(rows: pd.DataFrame, settings: FilterConfig, rng: np.random.Generator) -> list[str]:
    return _draw(rows, 0.0, settings, rng)


def _gaussian(rows: pd.DataFrame, settings: FilterConfig, rng: np.random.Generator) -> list[str]:
    return _draw(rows, -((rows["score"] - settings.mean) ** 2) / (2 * settings.std**2), settings, rng)


def _easiest_first(rows: pd.DataFrame, settings: FilterConfig, rng: np.random.Generator) -> list[str]:
    ordered = rows.sort_values("score", ascending=False, kind="stable")
    return list(ordered["id"].iloc[evenly_spaced(len(rows), settings.max_samples or len(rows))])


def _chance_to_differ(score: Any) -> Any:
    return 1 - score**_USUAL_GROUP_SIZE - (1 - score) ** _USUAL_GROUP_SIZE


def _likeliest_to_differ(rows: pd.DataFrame, settings: FilterConfig, rng: np.random.Generator) -> list[str]:
    return _draw(rows, log_priority(_chance_to_differ(rows["score"].to_numpy(float)), np.zeros(1, int)), settings, rng)


RULES = {
    # This one is for a file of bare scores, each taken as a pass rate. In the loop, `AdaptivePolicy` decides.
    "adaptive": Rule(
        _likeliest_to_differ,
        too_hard=lambda score, settings: (score < 0.5) & (_chance_to_differ(score) < settings.min_chance),
        too_easy=lambda score, settings: (score >= 0.5) & (_chance_to_differ(score) < settings.min_chance),
    ),
    "none": Rule(_everything, reads_scores=False),
    "random": Rule(_uniform, reads_scores=False),
    "band": Rule(
        _uniform,
        too_hard=lambda score, settings: score <= settings.low,
        too_easy=lambda score, settings: score >= settings.high,
    ),
    "gaussian": Rule(_gaussian, too_hard=lambda score, settings: score <= 0),
    "time-r1": Rule(
        _easiest_first,
        too_hard=lambda score, settings: score <= 0,
        too_easy=lambda score, settings: score > _TIME_R1_HIGHEST,
    ),
}


def load_rule(name: str) -> Rule:
    if name in RULES:
        return RULES[name]
    if not plugins.is_reference(name):
        hint = did_you_mean(name, RULES)
        raise BadInput(f"filter.policy: there is no policy {name!r}. {hint} Name your own as file.py:function.")
    function = plugins.load(name)

    def choose(rows: pd.DataFrame, settings: FilterConfig, rng: np.random.Generator) -> list[str]:
        options = with_secrets(settings.options)
        try:
            kept = list(function(rows.copy(), rng, **options))
        except Exception as error:
            raise BadInput(f"The policy {name} failed: {type(error).__name__}: {error}") from None
        if not all(isinstance(item, str) for item in kept) or len(set(kept) & set(rows["id"])) != len(kept):
            raise BadInput(f"The policy {name} must return values of the `id` column that it is given, each once.")
        return kept[: settings.max_samples]

    return Rule(choose, not_chosen="not_chosen")


def easiest_first(samples: Sequence[Sample], scores_file: Path | None) -> list[str]:
    """Sort by the latest score, or else by the row's `prior_score`. Samples with neither come last."""
    rows = read_table(scores_file, ["id", "score"]).to_pylist() if scores_file else []
    latest = {row["id"]: row["score"] for row in rows}

    def ease(sample: Sample) -> float:
        scores = (latest.get(sample.id), sample.columns.get("prior_score"))
        return next((score for score in scores if isinstance(score, int | float) and not math.isnan(score)), -math.inf)

    return [sample.id for sample in sorted(samples, key=ease, reverse=True)]


def filter_samples(
    scores: pd.DataFrame, all_ids: Ids, settings: FilterConfig, seed: int
) -> tuple[list[str], pd.DataFrame]:
    """Return the next pool, in order, and a table of id, kept and reason for `all_ids`."""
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
