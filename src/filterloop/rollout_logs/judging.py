"""What logged rollouts say of each sample, and of the run that made them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from filterloop.config.curriculum import FilterConfig
from filterloop.curriculum.adaptive.policy import assess
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.ledger import Tally
from filterloop.curriculum.rules import count_dropped, filter_samples
from filterloop.kernels.arrays import Ints
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.posteriors import Posteriors
from filterloop.records.samples import Sample

NEVER_DRAWN = "never_drawn"
_EQUAL_WITHIN = 1e-9


@dataclass(frozen=True)
class Waste:
    group_size: int
    """The commonest number of rollouts in a group."""
    equal_groups: float | None
    """The share of groups whose rewards were all equal. It is None if no group has two rollouts to compare."""
    wasted_share: float | None
    """Those groups' share of the generated text, or of the rollouts if the logs have no completions."""


def measure_waste(rollouts: pd.DataFrame, owners: Ints) -> Waste:
    """`owners` has a number for each rollout's sample, also where that is not in the data."""
    groups = rollouts.groupby([owners, rollouts["step"].to_numpy()])
    sizes, lengths, rewards = groups.size(), groups["length"].sum(), groups["reward"]
    group_size = int(sizes.mode().iloc[-1])
    if group_size == 1:
        return Waste(group_size, None, None)
    are_equal = ~(rewards.max() - rewards.min() > _EQUAL_WITHIN) & (sizes > 1)
    costs = lengths if lengths.any() else sizes
    return Waste(group_size, float(are_equal[sizes > 1].mean()), float(costs[are_equal].sum() / costs.sum()))


def judge_samples(
    samples: Sequence[Sample], rollouts: pd.DataFrame, owners: Ints, group_size: int, settings: FilterConfig
) -> pd.DataFrame:
    """Return the adaptive policy's table, with a row for each sample. `owners` has the index of each rollout's."""
    steps, scores = rollouts["step"].to_numpy() - rollouts["step"].min(), rollouts["score"].to_numpy()
    # Features come in the order of the ids, so these ids keep the samples' order.
    numbered = [replace(sample, id=f"{index:010d}") for index, sample in enumerate(samples)]
    features = list(Similarity.of(numbered, settings.similar).features().values())
    evidence = Evidence.joined(Evidence.of(owners, steps, scores, trained=True))
    posteriors = Posteriors(features, len(samples), evidence, int(steps.max()))
    # Wrong answers alone settle a sample only in the loop's current round. The later half of the steps stands for it.
    is_graded = ~np.isnan(scores)
    is_recent = is_graded & (steps >= steps.max() / 2)
    graded, total = (np.bincount(owners[is_recent], weights, len(samples)) for weights in (None, scores[is_recent]))
    seen = Tally(graded.astype(float), graded.astype(float), total.astype(float), np.zeros(len(samples)))
    judged = assess(seen.table([sample.id for sample in samples]), posteriors, group_size, settings.min_chance)
    counts, all_graded = (np.bincount(owners, weights, len(samples)).astype(int) for weights in (None, is_graded))
    status = judged["status"].mask(all_graded == 0, "unsure").mask(counts == 0, NEVER_DRAWN)
    return judged.assign(status=status, rollouts=counts, graded=all_graded)


def choose_rows(rows: pd.DataFrame, settings: FilterConfig, seed: int) -> tuple[list[int], dict[str, int]]:
    """Return the indices of the rows to keep, and the number dropped for each reason.

    A row without a graded rollout is kept under any policy, unless `max_samples` leaves no room for it.
    """
    rng, limit = np.random.default_rng(seed), None if settings.policy == "none" else settings.max_samples
    known, unknown = rows[rows["graded"] > 0], rows.index[~(rows["graded"] > 0)].to_numpy()
    if settings.policy == "adaptive":
        is_settled = known["status"].isin(["too_easy", "too_hard"])
        dropped = {str(status): int(count) for status, count in known["status"][is_settled].value_counts().items()}
        kept = known.index[~is_settled].to_numpy()
        if limit and len(kept) > limit:
            chances = known["chance_to_differ"][~is_settled].to_numpy()
            kept = rng.choice(kept, limit, replace=False, p=chances / chances.sum())
    else:
        ids, decisions = filter_samples(known, list(known["id"]), settings, seed)
        kept, dropped = (
            known.index[pd.Index(known["id"]).get_indexer(pd.Index(ids))].to_numpy(),
            count_dropped(decisions),
        )
    if limit:
        unknown = np.sort(rng.permutation(unknown)[: limit - len(kept)])
    chosen = [*kept.tolist(), *unknown.tolist()]
    if over := len(rows) - len(chosen) - sum(dropped.values()):
        dropped["over_max_samples"] = dropped.get("over_max_samples", 0) + over
    return chosen if settings.policy not in ("adaptive", "none") else sorted(chosen), dropped
