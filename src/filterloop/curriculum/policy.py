"""What a filter policy does in each stage of a round. The stages ask it, and know no policy by name.

Each `…_inputs` method gives what that stage's cache key must hold for the policy's part in it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from filterloop.config.schema import Config
from filterloop.curriculum.ledger import (
    count_statuses,
    ids_in,
    join_ledger,
    observed,
    tally_file,
    with_judgement,
    write_frame,
)
from filterloop.curriculum.rules import filter_samples, load_rule, survive_an_outage
from filterloop.records.ledger import FilterFolder, History, ScoreFolder
from filterloop.records.rollouts import GroupRequest, plan_groups
from filterloop.records.samples import Ids, places_of, stream_samples, write_pool
from filterloop.records.stored import read_table

Digest = Callable[[Path], str]
Inputs = dict[str, Any]
Wave = Callable[[Iterable[GroupRequest]], Iterator[pa.Table]]
"""A function that generates and grades some requests, and yields their rollouts in order."""


@dataclass(frozen=True)
class ScoringPlan:
    """Which training samples the infer stage generates rollouts for. This base class asks for none."""

    config: Config

    def most_rollouts(self, pool_size: int, candidates: int) -> int:
        return self.later_rollouts(pool_size)

    def later_rollouts(self, pool_size: int) -> int:
        """Return the most rollouts that `later_waves` will ask for."""
        return 0

    def first_wave(self, samples: Path, ids: Path, round_number: int | None) -> Iterable[GroupRequest]:
        return ()

    def later_waves(
        self,
        samples: Path,
        history: History,
        pool_size: int,
        round_number: int | None,
        wave: Wave,
        keep: Callable[[pa.Table], None],
    ) -> None:
        """Ask for more rollouts in the light of earlier ones, and pass them all to `keep`."""

    def inputs(self, digest: Digest, samples: Path, ids: Path, history: History, pool_size: int) -> Inputs:
        return {"pool": None, "score": None}


class FixedScoring(ScoringPlan):
    """Every candidate gets `score.rollouts`."""

    def most_rollouts(self, pool_size: int, candidates: int) -> int:
        return candidates * self.config.score.rollouts

    def first_wave(self, samples: Path, ids: Path, round_number: int | None) -> Iterable[GroupRequest]:
        config, chosen = self.config, stream_samples(samples, read_table(ids, ["id"])["id"])
        return plan_groups(
            chosen, "train", config.score, config.prompt.max_completion_tokens, (config.seed, round_number)
        )

    def inputs(self, digest: Digest, samples: Path, ids: Path, history: History, pool_size: int) -> Inputs:
        return {"pool": {"samples": digest(samples), "ids": digest(ids)}, "score": self.config.score.sampling_inputs()}


@dataclass(frozen=True)
class FilterPolicy:
    """This base class scores a sample by the mean of its rollouts, and chooses the pool by the policy's rule."""

    config: Config
    has_posterior = False
    """Whether it learns across samples and rounds, and so needs intake to note what the samples have in common."""

    @property
    def scoring(self) -> ScoringPlan:
        return (FixedScoring if load_rule(self.config.filter.policy).reads_scores else ScoringPlan)(self.config)

    def steering(self, history: History) -> History | None:
        """Return what training draws each step's samples by, or None if it takes the pool in order."""
        return None

    def train_inputs(self, digest: Digest, history: History) -> Inputs:
        return {}

    def write_scores(
        self, output: ScoreFolder, history: History, scoring_rollouts: Path, scored_ids: Path, all_ids: Path
    ) -> dict[str, float]:
        """Write each sample's score, and return the stage's metrics."""
        ids, scored = ids_in(all_ids), ids_in(scored_ids)
        in_scoring = tally_file(scoring_rollouts, ids)
        scores = in_scoring.at(places_of(scored, ids)).table(scored)
        write_frame(output.scores, scores)
        write_frame(output.all_samples, with_judgement(observed(history.training_rollouts, in_scoring, ids), scores))
        return count_statuses(scores)

    def score_inputs(self, digest: Digest, history: History) -> Inputs:
        return {}

    def evidence_after(self, history: History, scored: ScoreFolder) -> tuple[Path, ...]:
        """Return the files of evidence that the next round starts with."""
        return history.evidence

    def choose(
        self, scores: pd.DataFrame, ids: Ids, similarity: Path | None, seed: int
    ) -> tuple[list[str], pd.DataFrame]:
        """Return the next pool, in order, and a table of id, kept and reason for all of `ids`."""
        return filter_samples(scores, ids, self.config.filter, seed)

    def filter_inputs(self, digest: Digest, similarity: Path | None) -> Inputs:
        return {}

    def write_decisions(
        self, output: FilterFolder, scored: ScoreFolder, similarity: Path | None, all_ids: Path, seed: int
    ) -> None:
        scores = read_table(scored.scores).to_pandas()
        pool, decisions = self.choose(scores, ids_in(all_ids), similarity, seed)
        pool, decisions = survive_an_outage(pool, decisions, scores, self.config.filter)
        write_pool(output.pool, pool)
        write_frame(output.decisions, decisions)
        if to_try_again := decisions.loc[decisions["reason"] == "broken", "id"].tolist():
            write_pool(output.to_score, pool + to_try_again)
        all_samples = read_table(scored.all_samples).to_pandas() if scored.all_samples.exists() else scores
        write_frame(output.ledger, join_ledger(all_samples, decisions))
