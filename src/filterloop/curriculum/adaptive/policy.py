"""The `adaptive` policy: each sample's score and status by its posterior, and the pool that follows."""

import math
from pathlib import Path

import numpy as np
import pandas as pd

from filterloop.config.curriculum import FilterConfig
from filterloop.config.schema import Config
from filterloop.curriculum.adaptive.history import (
    POSTERIOR_VERSION,
    fit_posteriors,
    history_inputs,
    scoring_evidence,
    training_evidence,
    write_evidence,
)
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.adaptive.waves import WaveScoring
from filterloop.curriculum.ledger import count_statuses, first_that_holds, in_order, observed, tally_file, write_frame
from filterloop.curriculum.policy import Digest, FilterPolicy, FixedScoring, Inputs, ScoringPlan
from filterloop.kernels.arrays import Ints
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.posteriors import Posteriors
from filterloop.kernels.curriculum.steering import highest, log_priority
from filterloop.kernels.curriculum.uncertainty import chance_of_being_trainable, score_and_interval
from filterloop.records.ledger import History, ScoreFolder
from filterloop.records.samples import Ids
from filterloop.records.stored import read_table

SURE = 0.75
"""A sample is `unsure` while neither side of the decision has this chance."""
_WRONG_ANSWERS_THAT_SETTLE_IT = 4


class PosteriorPolicy(FilterPolicy):
    """Scores come from a posterior over all rollouts so far. The pool is still chosen by a rule, such as a user's."""

    has_posterior = True

    @property
    def scoring(self) -> ScoringPlan:
        return (FixedScoring if self.config.score.plan == "fixed" else WaveScoring)(self.config)

    def write_scores(
        self, output: ScoreFolder, history: History, scoring_rollouts: Path, scored_ids: Path, all_ids: Path
    ) -> dict[str, float]:
        assert history.similarity
        similarity = Similarity.read(history.similarity)
        scoring = scoring_evidence(read_table(scoring_rollouts, ["sample_id", "score"]), history.step, similarity)
        evidence = Evidence.joined(training_evidence(history, similarity), scoring)
        write_evidence(output.evidence, evidence, similarity)
        posteriors = fit_posteriors(history, similarity, evidence)
        seen = observed(history.training_rollouts, tally_file(scoring_rollouts, similarity.ids), similarity.ids)
        scores = assess(seen, posteriors, self.config.train.group_size, self.config.filter.min_chance)
        write_frame(output.scores, scores)
        influences = zip(similarity.features(), posteriors.influences().tolist(), strict=True)
        return count_statuses(scores) | {f"influence/{name}": influence for name, influence in influences}

    def score_inputs(self, digest: Digest, history: History) -> Inputs:
        trainable = {"group_size": self.config.train.group_size, "min_chance": self.config.filter.min_chance}
        return {"beliefs": history_inputs(digest, history), "trainable": trainable}

    def evidence_after(self, history: History, scored: ScoreFolder) -> tuple[Path, ...]:
        return *history.evidence, scored.evidence


class AdaptivePolicy(PosteriorPolicy):
    """The posterior also chooses the pool, and each training step's samples."""

    def steering(self, history: History) -> History | None:
        return history if self.config.is_steered else None

    def train_inputs(self, digest: Digest, history: History) -> Inputs:
        drawing = self.config.filter.model_dump(include={"explore", "keep_source_shares"})
        return {"steering": history_inputs(digest, history) | drawing} if self.steering(history) else {}

    def choose(
        self, scores: pd.DataFrame, ids: Ids, similarity: Path | None, seed: int
    ) -> tuple[list[str], pd.DataFrame]:
        assert similarity
        settings, rng = self.config.filter, np.random.default_rng(seed)
        sources = Similarity.read(similarity).sources if settings.keep_source_shares else None
        decisions = in_order(choose_pool(scores, sources, settings, fewest_samples(self.config), rng), ids)
        return decisions.loc[decisions["kept"], "id"].tolist(), decisions

    def filter_inputs(self, digest: Digest, similarity: Path | None) -> Inputs:
        fewest = fewest_samples(self.config)
        return {"beliefs": POSTERIOR_VERSION, "fewest": fewest, "similarity": similarity and digest(similarity)}


def assess(seen: pd.DataFrame, posteriors: Posteriors, group_size: int, min_chance: float) -> pd.DataFrame:
    """Return `seen`, which has the round's own figures for each sample, with the posteriors' scores and statuses."""
    score, low, high = score_and_interval(posteriors)
    trainable = chance_of_being_trainable(posteriors, group_size, min_chance)
    # This holds however well similar samples do. They can bring it back a round later.
    was_only_wrong = (seen["graded"] >= _WRONG_ANSWERS_THAT_SETTLE_IT) & (seen["score"] == 0) & ~posteriors.has_scored
    status = first_that_holds(
        [
            ("broken", seen["status"] == "broken"),
            ("too_hard", was_only_wrong),
            ("trainable", trainable >= SURE),
            # Similar samples may make one unlikely to be drawn, but only its own rollouts can drop it.
            ("unsure", (trainable > 1 - SURE) | ~posteriors.was_tried),
            ("too_hard", score < 0.5),
        ],
        "too_easy",
    )
    return seen.assign(
        score=np.where(status == "broken", np.nan, score),
        low=low,
        high=high,
        status=status,
        chance_to_differ=posteriors.chance_to_differ(group_size),
        chance_trainable=trainable,
        uses=posteriors.uses,
    )


def fewest_samples(config: Config) -> int:
    """Return the smallest pool with which a round need use no sample twice."""
    return max((config.train.steps or 1) * config.train.prompts_per_step, config.filter.min_samples)


def choose_pool(
    scores: pd.DataFrame, sources: Ints | None, settings: FilterConfig, fewest: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return `kept` and `reason` for each row of `assess`'s table. With `sources`, each keeps its share."""
    status = scores["status"]
    is_wanted, is_usable = status.isin(["trainable", "unsure"]).to_numpy(), (status != "broken").to_numpy()
    wanted = int(is_wanted.sum())
    size = max(math.ceil(wanted / (1 - settings.explore)), fewest)
    size = min(size, settings.max_samples or size, int(is_usable.sum()))

    priority = log_priority(scores["chance_to_differ"].to_numpy(), scores["uses"].to_numpy())
    # The wanted samples come first, unless there is no room for them all.
    keys = priority + rng.gumbel(size=len(scores)) + 1000 * is_wanted
    exploring = int(settings.explore * size + rng.random())

    def draw(among: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
        rows, chosen = np.flatnonzero(among), np.zeros(len(among), bool)
        shares = None if sources is None else (sources[rows], np.bincount(sources))
        chosen[rows[highest(keys[rows], count, rng, shares)]] = True
        return chosen

    # Where there is room for all that are wanted, exploring takes the place of none.
    on_merit = draw(is_usable, keys, max(size - exploring, wanted if wanted <= size else 0))
    explored = draw(is_usable & ~on_merit, rng.random(len(scores)), size - int(on_merit.sum()))
    cases = [("kept", on_merit & is_wanted), ("topped_up", on_merit), ("explored", explored)]
    reason = first_that_holds(cases, "over_max_samples" if sources is None else "over_share")
    reason = reason.where(on_merit | explored | is_wanted, status)
    return pd.DataFrame({"id": scores["id"], "kept": on_merit | explored, "reason": reason})
