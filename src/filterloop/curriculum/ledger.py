"""The ledger: a row for every training sample, with what a round saw of it, its score and the decision."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

from filterloop.curriculum.scores import TALLIED_COLUMNS, Tally
from filterloop.records.samples import Ids, id_array, places_of
from filterloop.records.stored import read_table, write_table

_JUDGEMENT = ["score", "low", "high", "status"]


def with_training(scores: pd.DataFrame, training: Sequence[Path], scoring: Path, ids: Ids) -> pd.DataFrame:
    """Returns all that was seen of every sample. Where the policy read a score, that one stands."""
    return with_judgement(observed(training, tally_file(scoring, ids), ids), scores)


def join_ledger(all_samples: pd.DataFrame, decisions: pd.DataFrame) -> pd.DataFrame:
    return in_order(all_samples, decisions["id"]).assign(kept=decisions["kept"], reason=decisions["reason"])


def with_judgement(seen: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    read = scores.reindex(places_of(seen["id"], scores["id"])).reset_index(drop=True)
    return seen.assign(**{name: seen[name].mask(read["graded"] > 0, read[name]) for name in _JUDGEMENT})


def observed(training: Sequence[Path], in_scoring: Tally, ids: Ids) -> pd.DataFrame:
    in_all = sum((tally_file(file, ids) for file in training), in_scoring)
    seen = in_all.table(ids)
    seen.insert(2, "training_rollouts", (in_all.rollouts - in_scoring.rollouts).astype(int))
    return seen.assign(status=seen["status"].mask(in_all.rollouts == 0, "unsure"))


def tally_file(file: Path, ids: Ids) -> Tally:
    return Tally.of(read_table(file, TALLIED_COLUMNS), ids)


def in_order(table: pd.DataFrame, ids: Ids) -> pd.DataFrame:
    return table.take(places_of(ids, table["id"])).reset_index(drop=True)


def ids_in(file: Path) -> Ids:
    return id_array(read_table(file, ["id"])["id"])


def count_statuses(scores: pd.DataFrame) -> dict[str, float]:
    return {str(status): float(count) for status, count in scores["status"].value_counts().items()}


def write_frame(path: Path, table: pd.DataFrame) -> None:
    write_table(path, pa.Table.from_pandas(table, preserve_index=False), values_repeat=False)
