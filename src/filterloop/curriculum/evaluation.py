"""From rollouts on held-out samples to a model's score."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import pandas as pd

from filterloop.config.schema import Config
from filterloop.curriculum.span_metrics import span_metrics
from filterloop.records.stored import read_table
from filterloop.records.summary import Evaluation


def evaluate(rollouts_file: Path, deciding_sets: Sequence[str] | None = None) -> Evaluation:
    rollouts: pd.DataFrame = read_table(rollouts_file, ["sample_id", "set", "source", "score"]).to_pandas()
    samples = rollouts.groupby(["set", "sample_id"], as_index=False).agg({"score": "mean", "source": "first"})
    sets = _means(samples["score"], samples["set"])
    sourced = samples.dropna(subset="source")
    return Evaluation(
        score=overall_score(sets, deciding_sets),
        sets=sets,
        sources=_means(sourced["score"], sourced["set"] + "/" + sourced["source"]),
        ungraded_samples=int(samples["score"].isna().sum()),
    )


def paired_scores(rollouts_files: Sequence[Path], deciding_sets: Sequence[str] | None) -> list[float | None]:
    """Each model's score on the samples that were graded for all of them. Leaving out a hard one is no gain."""
    tables = (read_table(file, ["set", "sample_id", "score"]).to_pandas() for file in rollouts_files)
    graded = pd.concat([table.groupby(["set", "sample_id"])["score"].mean() for table in tables], axis=1)
    graded = graded.where(graded.notna().all(axis=1), axis=0)
    sets = pd.Series(graded.index.get_level_values("set"), graded.index)
    return [overall_score(_means(scores, sets), deciding_sets) for _, scores in graded.items()]


def overall_score(sets: Mapping[str, float | None], deciding_sets: Sequence[str] | None) -> float | None:
    """The mean over sets of the mean over samples, so that a large set does not drown a small one."""
    deciding = [sets.get(name) for name in deciding_sets or sets]
    known = [score for score in deciding if score is not None]
    return round(fmean(known), 12) if known and len(known) == len(deciding) else None


def measure(rollouts_file: Path, samples_file: Path, config: Config) -> Evaluation:
    """`evaluate`, with the task's own figures."""
    metrics = span_metrics(rollouts_file, samples_file, config.reward)
    return evaluate(rollouts_file).model_copy(update={"task_metrics": metrics})


def _means(scores: "pd.Series[float]", labels: "pd.Series[str]") -> dict[str, float | None]:
    return {str(label): None if pd.isna(mean) else float(mean) for label, mean in scores.groupby(labels).mean().items()}
