"""A model's score from its rollouts on held-out samples, with pass@k and the metrics of episodes and grounding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from filterloop.config.schema import RolloutSpec
from filterloop.config.task import RewardPart
from filterloop.kernels.pass_rates import pass_rates
from filterloop.records.rollouts import EPISODE_COUNTS
from filterloop.records.samples import read_samples
from filterloop.records.stored import read_batches, read_table
from filterloop.records.summary import Evaluation, Metrics
from filterloop.rewards.answers import spans
from filterloop.rewards.answers.tags import Turn
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.builtin import mode_of, span_of

_THRESHOLDS = (0.3, 0.5, 0.7)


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
    """Return each model's score on the samples graded for all of them, so that losing a hard sample is no gain."""
    tables = (read_table(file, ["set", "sample_id", "score"]).to_pandas() for file in rollouts_files)
    graded = pd.concat([table.groupby(["set", "sample_id"])["score"].mean() for table in tables], axis=1)
    graded = graded.where(graded.notna().all(axis=1), axis=0)
    sets = pd.Series(graded.index.get_level_values("set"), graded.index)
    return [overall_score(_means(scores, sets), deciding_sets) for _, scores in graded.items()]


def overall_score(sets: Mapping[str, float | None], deciding_sets: Sequence[str] | None) -> float | None:
    """Return the mean over sets of the mean over samples, so that a large set does not drown a small one."""
    deciding = [sets.get(name) for name in deciding_sets or sets]
    known = [score for score in deciding if score is not None]
    return round(fmean(known), 12) if known and len(known) == len(deciding) else None


def measure(
    rollouts_file: Path, samples_file: Path, config: RolloutSpec, deciding_sets: Sequence[str] | None = None
) -> Evaluation:
    """Return the result of `evaluate`, with pass@k and the task's own metrics added."""
    metrics = span_metrics(rollouts_file, samples_file, config.reward)
    for name, figures in (*episode_metrics(rollouts_file).items(), *pass_metrics(rollouts_file).items()):
        metrics[name] = metrics.get(name, {}) | figures
    return evaluate(rollouts_file, deciding_sets).model_copy(update={"task_metrics": metrics})


def pass_metrics(rollouts_file: Path) -> Metrics:
    """Return pass@k of each set with several rollouts of a sample. Like its score, it leaves out ungraded samples."""
    scores: defaultdict[str, defaultdict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for row in read_table(rollouts_file, ["set", "sample_id", "score"]).to_pylist():
        scores[row["set"]][row["sample_id"]].append(row["score"])
    graded = {name: [own for own in samples.values() if set(own) != {None}] for name, samples in scores.items()}
    return {name: pass_rates(samples) for name, samples in graded.items() if min(map(len, samples), default=0) > 1}


def episode_metrics(rollouts_file: Path) -> Metrics:
    """Return the mean counts of each set that has episodes."""
    table = read_table(rollouts_file, ["set", *EPISODE_COUNTS])
    if "turns" not in table.column_names:  # an earlier release stored it
        return {}
    episodes = table.filter(table["turns"].is_valid()).to_pandas()
    means: Metrics = episodes.fillna(0).groupby("set").mean().to_dict("index")
    return means


def episode_figures(rollouts: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Return the mean counts of the episodes among the rollouts, graded or not."""
    episodes = [row for row in rollouts if row.get("turns") is not None]
    return {name: fmean(row[name] or 0 for row in episodes) for name in EPISODE_COUNTS} if episodes else {}


def overall_counts(metrics: Metrics) -> dict[str, float]:
    """Return the episodes' mean counts over the sets that have them, each set counting once."""
    return episode_figures(metrics.values())


def scoring_metrics(scoring_rollouts: Path) -> dict[str, float]:
    return {f"scoring/{name}": mean for name, mean in overall_counts(episode_metrics(scoring_rollouts)).items()}


def _means(scores: "pd.Series[float]", labels: "pd.Series[str]") -> dict[str, float | None]:
    return {str(label): None if pd.isna(mean) else float(mean) for label, mean in scores.groupby(labels).mean().items()}


def grounding_figures(overlaps: Sequence[float]) -> dict[str, float]:
    """Return mIoU and the recalls in percent, as Time-R1 reports them."""
    figures = {"mIoU": 100 * fmean(overlaps)}
    figures |= {f"R1@{least}": 100 * fmean(overlap > least for overlap in overlaps) for least in _THRESHOLDS}
    return figures | {"avg": fmean(figures.values())}


def span_metrics(rollouts_file: Path, samples_file: Path, reward: Sequence[RewardPart]) -> Metrics:
    return span_figures(_rows(rollouts_file), samples_file, reward)


def span_figures(rollouts: Iterable[Mapping[str, Any]], samples_file: Path, reward: Sequence[RewardPart]) -> Metrics:
    """Return metrics of the samples that `iou` or `iou_v2` grades, by plain IoU. An answer with no span counts 0."""
    parts = [part for part in reward if part.name in ("iou", "iou_v2")]
    if not parts:
        return {}
    samples = {(sample.set, sample.id): sample for sample in read_samples(samples_file)}
    overlaps: dict[str, list[float]] = {}
    for row in rollouts:
        sample = samples[row["set"], row["sample_id"]]
        if part := next((part for part in parts if part.grades(sample.source)), None):
            if mode_of(part) == "default":
                said = Attempt.stored(dict(row))
                predicted = span_of(Turn(said.tagged_text, said.opening, said.is_cut_off), "default")
            else:
                predicted = spans.read_span_like_time_r1_eval(row["text"])
            overlap = spans.overlap(predicted, spans.true_span(sample.answer)) if predicted else 0.0
            overlaps.setdefault(sample.set, []).append(overlap)
    return {name: grounding_figures(values) for name, values in overlaps.items()}


def _rows(rollouts_file: Path) -> Iterator[dict[str, Any]]:
    return (row for batch in read_batches(rollouts_file) for row in batch.to_pylist())
