"""A round's scores and decisions, from its files to theirs. The ledger has both, in a row for every training sample."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from filterloop.config.schema import Config
from filterloop.curriculum.adaptive.history import believe, scoring_evidence, training_evidence, write_evidence
from filterloop.curriculum.adaptive.policy import assess, choose_pool, fewest_samples, keeps_beliefs
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.filtering import filter_samples, survive_an_outage
from filterloop.curriculum.scores import TALLIED_COLUMNS, Tally
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.records.ledger import FilterFolder, History, ScoreFolder
from filterloop.records.samples import Ids, id_array, places_of, write_pool
from filterloop.records.stored import read_table, write_table

_JUDGEMENT = ["score", "low", "high", "status"]


def write_scores(
    output: ScoreFolder, config: Config, history: History, scoring_rollouts: Path, scored_ids: Path, all_ids: Path
) -> dict[str, float]:
    """Returns the number of samples of each status, and how much each trait says."""
    if not keeps_beliefs(config):
        ids, scored = _ids(all_ids), _ids(scored_ids)
        in_scoring = _tally(scoring_rollouts, ids)
        scores = in_scoring.at(places_of(scored, ids)).table(scored)
        _write(output.scores, scores)
        _write(output.all_samples, _with_judgement(_seen(history.training_rollouts, in_scoring, ids), scores))
        return _count_statuses(scores)
    assert history.similarity
    similarity = Similarity.read(history.similarity)
    scoring = scoring_evidence(read_table(scoring_rollouts, ["sample_id", "score"]), history.step, similarity)
    evidence = Evidence.joined(training_evidence(history, similarity), scoring)
    write_evidence(output.evidence, evidence, similarity)
    beliefs = believe(history, similarity, evidence)
    seen = _seen(history.training_rollouts, _tally(scoring_rollouts, similarity.ids), similarity.ids)
    scores = assess(seen, beliefs, config.train.group_size, config.filter.min_chance)
    _write(output.scores, scores)
    influences = zip(similarity.traits(), beliefs.influences().tolist(), strict=True)
    return _count_statuses(scores) | {f"influence/{name}": influence for name, influence in influences}


def with_training(scores: pd.DataFrame, training: Sequence[Path], scoring: Path, ids: Ids) -> pd.DataFrame:
    """All that was seen of every sample. Where the policy read a score, that one stands."""
    return _with_judgement(_seen(training, _tally(scoring, ids), ids), scores)


def write_decisions(
    output: FilterFolder, config: Config, scored: ScoreFolder, similarity: Path | None, all_ids: Path, seed: int
) -> None:
    settings, ids, scores = config.filter, _ids(all_ids), read_table(scored.scores).to_pandas()
    if settings.policy == "adaptive":
        assert similarity
        sources = Similarity.read(similarity).sources if settings.keep_source_shares else None
        decisions = choose_pool(scores, sources, settings, fewest_samples(config), np.random.default_rng(seed))
        decisions = _in_order(decisions, ids)
        pool = decisions.loc[decisions["kept"], "id"].tolist()
    else:
        pool, decisions = filter_samples(scores, ids, settings, seed)
    pool, decisions = survive_an_outage(pool, decisions, scores, settings)
    write_pool(output.pool, pool)
    _write(output.decisions, decisions)
    if to_try_again := decisions.loc[decisions["reason"] == "broken", "id"].tolist():
        write_pool(output.to_score, pool + to_try_again)
    all_samples = read_table(scored.all_samples).to_pandas() if scored.all_samples.exists() else scores
    _write(output.ledger, join_ledger(all_samples, decisions))


def join_ledger(all_samples: pd.DataFrame, decisions: pd.DataFrame) -> pd.DataFrame:
    return _in_order(all_samples, decisions["id"]).assign(kept=decisions["kept"], reason=decisions["reason"])


def _with_judgement(seen: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    read = scores.reindex(places_of(seen["id"], scores["id"])).reset_index(drop=True)
    return seen.assign(**{name: seen[name].mask(read["graded"] > 0, read[name]) for name in _JUDGEMENT})


def _seen(training: Sequence[Path], in_scoring: Tally, ids: Ids) -> pd.DataFrame:
    in_all = sum((_tally(file, ids) for file in training), in_scoring)
    seen = in_all.table(ids)
    seen.insert(2, "training_rollouts", (in_all.rollouts - in_scoring.rollouts).astype(int))
    return seen.assign(status=seen["status"].mask(in_all.rollouts == 0, "unsure"))


def _tally(file: Path, ids: Ids) -> Tally:
    return Tally.of(read_table(file, TALLIED_COLUMNS), ids)


def _in_order(table: pd.DataFrame, ids: Ids) -> pd.DataFrame:
    return table.take(places_of(ids, table["id"])).reset_index(drop=True)


def _ids(file: Path) -> Ids:
    return id_array(read_table(file, ["id"])["id"])


def _count_statuses(scores: pd.DataFrame) -> dict[str, float]:
    return {str(status): float(count) for status, count in scores["status"].value_counts().items()}


def _write(path: Path, table: pd.DataFrame) -> None:
    write_table(path, pa.Table.from_pandas(table, preserve_index=False), values_repeat=False)
