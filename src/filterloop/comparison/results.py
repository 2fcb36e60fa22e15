"""From the arms' finished runs to their scores, their differences, and the compute that each needed."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, compress
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd

from filterloop.comparison.arms import ArmPlan, charges
from filterloop.config.loading import load_config
from filterloop.errors import StageFailed
from filterloop.files.hashing import file_digest
from filterloop.kernels.stats import Curve, compute_to_reach, mean_curve, paired_interval, seeds_and_samples_interval
from filterloop.records.comparison import Arm, ArmRun, Comparison, Difference, Saving
from filterloop.records.compute import Compute, Measure
from filterloop.records.intake import Splits
from filterloop.records.stored import read_table
from filterloop.records.summary import RunSummary
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder

Runs = Mapping[int, RunSummary]
"""One arm's runs, by seed."""


def compare_arms(
    home: Home, arms: Sequence[tuple[ArmPlan, Runs]], measure: Measure, target: float | None, *, equal_compute: bool
) -> Comparison:
    """The first arm is the config's own. The target defaults to where the first control that validates alike ends."""
    tests = [pd.DataFrame({seed: scores_on_test(run) for seed, run in runs.items()}) for _, runs in arms]
    graded = pd.concat(tests, axis=1).dropna().index
    if graded.empty:
        raise StageFailed("No test sample could be graded in every run, so the arms cannot be compared.")
    scores = [test.loc[graded].to_numpy().T for test in tests]
    validations = [[_validation_samples(home, run) for run in runs.values()] for _, runs in arms]
    alike = [samples == validations[0] for samples in validations]
    curves = [
        [_curve(run, measure) if is_alike else None for run in runs.values()]
        for (_, runs), is_alike in zip(arms, alike, strict=True)
    ]
    means = [
        mean_curve(known) if len(known := [curve for curve in own if curve]) == len(own) else None for own in curves
    ]
    control = next(compress(means[1:], alike[1:]), None)
    if target is None and control and control[1][-1] > control[1][0]:
        target = float(control[1][-1])
    found = []
    for number, ((plan, runs), mean) in enumerate(zip(arms, means, strict=True)):
        arm_runs = [_arm_run(seed, run) for seed, run in runs.items()]
        total = sum((one.compute for one in arm_runs), Compute())
        found.append(
            Arm(
                name=plan.name,
                overrides=plan.overrides,
                test=float(scores[number].mean()),
                compute=total.divided_by(len(arm_runs)),
                compute_to_target=compute_to_reach(*mean, target) if mean and target is not None else None,
                difference=judged_difference(*seeds_and_samples_interval(scores[0] - scores[number]))
                if number
                else None,
                saving=_saving(curves[0], curves[number]) if number else None,
                same_validation=alike[number],
                runs=arm_runs,
            )
        )
    own = list(arms[0][1].values())
    starts = [run.test.start for run in own if run.test and run.test.start is not None]
    start = fmean(starts) if starts else None
    return Comparison(
        config=own[0].config,
        by=measure,
        equal_compute=equal_compute,
        test_samples=len(graded),
        test_at_start=start,
        target=target,
        arms=found,
    )


def last_test_stage(run: RunSummary) -> Path:
    """Return the folder of the best model's test. That model is the last to be tested."""
    return Path(str([stage for stage in run.stages if stage.name == "test"][-1].path))


def scores_on_test(run: RunSummary) -> "pd.Series[float]":
    """Return the best model's score on each test sample."""
    rollouts: pd.DataFrame = read_table(last_test_stage(run) / "test.parquet", ["sample_id", "score"]).to_pandas()
    return rollouts.groupby("sample_id")["score"].mean()


def _validation_samples(home: Home, run: RunSummary) -> tuple[str, set[str]]:
    """Return the digest of the validation samples, and the sets among them that make the score."""
    splits = Splits(Path(next(str(s.path) for s in run.stages if s.name == "intake" and not s.subject)))
    deciding = load_config(str(RunFolder.named(home, run.run).config)).select.sets
    return file_digest(splits.file("validation")), set(deciding or splits.report.validation)


def _curve(run: RunSummary, measure: Measure) -> Curve | None:
    """Return the best validation score so far against compute, since a run hands over its best model."""
    if run.baseline is None:
        return None
    points: list[tuple[float, float | None]] = [(0.0, run.baseline)]
    points += [(spent.cost(measure), row.validation) for spent, row in zip(charges(run), run.rounds, strict=True)]
    known = [(compute, score) for compute, score in points if score is not None]
    return [compute for compute, _ in known], list(accumulate((score for _, score in known), max))


def _saving(own: Sequence[Curve | None], control: Sequence[Curve | None]) -> Saving | None:
    """Compare, seed by seed, the compute to the highest score that both arms reach. None if one never improves."""
    ratios = []
    for pair in zip(own, control, strict=True):
        curves = [np.array(curve) for curve in pair if curve]
        target = min((scores[-1] for _, scores in curves), default=0)
        needed = [compute_to_reach(compute, scores, target) or 0 for compute, scores in curves]
        if len(needed) < 2 or not all(needed):
            return None
        ratios.append(needed[1] / needed[0])
    mean, low, high = np.exp(paired_interval(np.log(ratios)))
    return Saving(mean=mean, low=low, high=high)


def _arm_run(seed: int, run: RunSummary) -> ArmRun:
    compute, test = charges(run)[-1] if run.rounds else Compute(), run.test.best if run.test else None
    return ArmRun(seed=seed, run=run.run, rounds=len(run.rounds), test=test, compute=compute, stop_reason=run.reason)


def judged_difference(mean: float, low: float, high: float) -> Difference:
    if low <= 0 <= high:
        return Difference(mean=mean, low=low, high=high, verdict="no measurable difference")
    return Difference(mean=mean, low=low, high=high, verdict="better" if low > 0 else "worse")
