"""What the curriculum saves in real GRPO: python benchmarks/curriculum.py [--json]

Every arm trains the same warm-started models with the same compute: tokens generated, plus three times those trained.
Each gets the learning rate that does best on the tuning seeds, and is then run on the reported ones.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from filterloop.kernels.stats import compute_to_reach, seeds_and_samples_interval
from toy.decisions import describe, saving
from toy.tasks import TASKS
from toy.trials import ARMS, MARKS, Result, Trial, decision_errors, run_trial

SEEDS, TUNING_SEEDS = (0, 1, 2, 3, 4), (100, 101)
LEARNING_RATES = (1e-4, 2e-4, 4e-4)
CONTROLS = ("unfiltered", "skipping")


def tune(pool: ProcessPoolExecutor, folder: Path, task: str) -> dict[str, dict[float, float]]:
    """Each arm's score at each rate, averaged over the second half of the run, which is less noisy than its end."""
    trials = {
        (arm, rate): [pool.submit(run_trial, Trial(task, arm, rate, seed, MARKS[-3:]), folder) for seed in TUNING_SEEDS]
        for rate in LEARNING_RATES
        for arm in ARMS
    }
    scores = {key: fmean(fmean(future.result().curve) for future in futures) for key, futures in trials.items()}
    return {arm: {rate: scores[arm, rate] for rate in LEARNING_RATES} for arm in ARMS}


def summarise(results: dict[str, list[Result]]) -> dict[str, dict[str, Any]]:
    """A saving is the budget over the compute at which an arm's mean curve reaches a control's final score.

    The curves are first made to rise throughout, by least squares, so that no lucky or unlucky point decides it.
    """
    means = {arm: np.mean([result.curve for result in own], 0) for arm, own in results.items()}
    rising = {arm: isotonic_regression(mean).x for arm, mean in means.items()}
    finals = {arm: np.array([result.final_scores for result in own]) for arm, own in results.items()}
    found = {}
    for arm, own in results.items():
        found[arm] = {
            "curve": means[arm].tolist(),
            "finals": finals[arm].mean(1).tolist(),
            # Each seed has its own test samples, so the seeds are the only draws.
            "against_skipping": seeds_and_samples_interval((finals[arm] - finals["skipping"]).mean(1, keepdims=True)),
            "teaching_share": fmean(result.teaching_share for result in own),
            "compute_used": fmean(result.compute_used for result in own),
        }
        for control in CONTROLS:
            needed = compute_to_reach(np.array(MARKS), rising[arm], rising[control][-1])
            found[arm][f"saving_vs_{control}"] = 1 / needed if needed else None
    return found


def measure(pool: ProcessPoolExecutor, folder: Path, task: str) -> dict[str, Any]:
    tuning = tune(pool, folder, task)
    rates = {arm: max(scores, key=scores.__getitem__) for arm, scores in tuning.items()}
    runs = {
        arm: [pool.submit(run_trial, Trial(task, arm, rates[arm], seed, MARKS), folder) for seed in SEEDS]
        for arm in ARMS
    }
    decisions = [pool.submit(decision_errors, task, rates["adaptive"], seed, folder) for seed in SEEDS]
    arms = summarise({arm: [future.result() for future in futures] for arm, futures in runs.items()})
    for arm in ARMS:
        arms[arm] |= {"learning_rate": rates[arm], "tuning": tuning[arm]}
    return {"arms": arms, "scoring": saving([future.result() for future in decisions])}


def print_task(task: str, found: dict[str, Any]) -> None:
    print(f"\n{task}, from {found['arms']['skipping']['curve'][0]:.4f}")
    for arm, own in found["arms"].items():
        savings = (own[f"saving_vs_{control}"] for control in CONTROLS)
        print(
            f"  {arm:16} rate {own['learning_rate']:.0e}  end {own['curve'][-1]:.4f}  "
            "against skipping {:+.4f} ({:+.4f} to {:+.4f})  ".format(*own["against_skipping"])
            + f"teaching {own['teaching_share']:.0%}  compute used {own['compute_used']:.0%}  savings "
            + ", ".join(f"{value:.2f}" if value else "never" for value in savings)
        )
    print(f"  generations to decide: {describe(found['scoring'])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--keep", type=Path, help="a folder of finished trials, to go on from. Empty it after any edit")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    tasks = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool,
    ):
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for task in TASKS:
            print(f"Running {task}.", file=sys.stderr)
            tasks[task] = measure(pool, folder, task)
            if not options.json:
                print_task(task, tasks[task])
    # An arm that never reaches a control's score counts as 0.
    savings = {
        name: fmean(found["arms"]["adaptive"][name] or 0 for found in tasks.values())
        for name in (f"saving_vs_{control}" for control in CONTROLS)
    }
    if options.json:
        print(json.dumps(savings | {"marks": MARKS, "tasks": tasks}))
    else:
        print("\nadaptive, averaged over the tasks: " + ", ".join(f"{k} {v:.2f}" for k, v in savings.items()))


if __name__ == "__main__":
    main()
