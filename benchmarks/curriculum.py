"""What the curriculum saves in real GRPO: python benchmarks/curriculum.py [--arm NAME]... [--json]

Every arm trains the same warm-started models with the same compute: tokens generated, plus three times those trained.
Each gets the learning rate and the prompts per step that do best on the tuning seeds, and is then run on ten others.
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

from filterloop.kernels.stats import paired_interval
from toy.decisions import describe, saving
from toy.savings import TRAINED_TOKEN_COSTS, savings_by_draw, with_interval
from toy.tasks import TASKS
from toy.trials import ABLATED_TASK, ABLATIONS, ARMS, MARKS, Result, Trial, decision_errors, run_trial

SEEDS, TUNING_SEEDS = range(10), (100, 101)
CONTROLS = ("skipping", "dynamic", "by length", "unfiltered")
_DECISION_SEEDS = range(5)
_SECOND_HALF, _LAST_FIFTH = MARKS >= 0.5, MARKS >= 0.8

Setting = tuple[float, int]
"""A learning rate, and the prompts per step."""
Results = dict[str, list[Result]]


def tune(pool: ProcessPoolExecutor, folder: Path, task: str, arm: str) -> dict[Setting, float]:
    """Halve and double each of the two settings, and move to the best, until no neighbour of it is better.

    So the best is never at the edge of what was tried. A run is judged by its second half.
    """
    scores: dict[Setting, float] = {}
    rate, prompts = TASKS[task].first_learning_rate, ARMS[arm].first_prompts
    while True:
        near = [
            (rate, prompts),
            (rate / 2, prompts),
            (rate * 2, prompts),
            (rate, max(1, prompts // 2)),
            (rate, prompts * 2),
        ]
        runs = {
            setting: [pool.submit(run_trial, Trial(task, arm, *setting, seed), folder) for seed in TUNING_SEEDS]
            for setting in near
            if setting not in scores
        }
        if not runs:
            return scores
        for setting, futures in runs.items():
            scores[setting] = float(np.mean([future.result().scores for future in futures], 0)[_SECOND_HALF].mean())
        rate, prompts = max(scores, key=scores.__getitem__)


def summary(arm: str, by_task: dict[str, Results], tunings: dict[str, dict[Setting, float]]) -> dict[str, Any]:
    tasks, savings = {}, {}
    for task, results in by_task.items():
        ours, theirs = (np.array([result.scores for result in results[name]]) for name in (arm, "skipping"))
        rate, prompts = max(tunings[task], key=tunings[task].__getitem__)
        tasks[task] = {
            "learning_rate": rate,
            "prompts_per_step": prompts,
            "tuning": [[*setting, score] for setting, score in tunings[task].items()],
            "curve": ours.mean(0).tolist(),
            "end": float(ours[:, _LAST_FIFTH].mean()),
            "end_against_skipping": paired_interval((ours - theirs)[:, _LAST_FIFTH].mean(1)),
            "curve_against_skipping": paired_interval((ours - theirs).mean(1)),
            "teaching_share": fmean(result.teaching_share for result in results[arm]),
        }
    for control in (name for name in CONTROLS if all(name in results for results in by_task.values())):
        for measure in TRAINED_TOKEN_COSTS:
            draws = {
                task: savings_by_draw(results[arm], results[control], measure) for task, results in by_task.items()
            }
            draws["mean"] = np.mean(list(draws.values()), 0)
            savings[f"{control}, {measure}"] = {task: with_interval(own) for task, own in draws.items()}
    return {"tasks": tasks, "savings": savings}


def print_arm(arm: str, found: dict[str, Any]) -> None:
    print(f"\n{arm}")
    for task, own in found["tasks"].items():
        print(
            f"  {task}: rate {own['learning_rate']:.0e}, {own['prompts_per_step']} prompts, "
            f"{own['teaching_share']:.0%} mixed; from {own['curve'][0]:.4f} to {own['end']:.4f}; against skipping "
            + "{:+.4f} ({:+.4f} to {:+.4f}) at the end, ".format(*own["end_against_skipping"])
            + "{:+.4f} ({:+.4f} to {:+.4f}) over the curve".format(*own["curve_against_skipping"])
        )
    for name, by_task in found["savings"].items():
        figures = ("{} {:.2f} ({:.2f} to {:.2f})".format(task, *interval) for task, interval in by_task.items())
        print(f"  saving on {name}: {', '.join(figures)}", flush=True)


def measure(pool: ProcessPoolExecutor, folder: Path, arms: list[str]) -> dict[str, Any]:
    by_task: dict[str, Results] = {task: {} for task in TASKS}
    tunings: dict[str, dict[str, dict[Setting, float]]] = {arm: {} for arm in arms}
    for arm in arms:
        for task in TASKS:
            print(f"Running {arm} on {task}.", file=sys.stderr)
            tuning = tunings[arm][task] = tune(pool, folder, task, arm)
            by_task[task][arm] = on_every_seed(pool, folder, task, arm, max(tuning, key=tuning.__getitem__))
    return {arm: summary(arm, by_task, tunings[arm]) for arm in arms}


def on_every_seed(pool: ProcessPoolExecutor, folder: Path, task: str, arm: str, setting: Setting) -> list[Result]:
    return list(pool.map(run_trial, [Trial(task, arm, *setting, seed) for seed in SEEDS], [folder] * len(SEEDS)))


def ablate(pool: ProcessPoolExecutor, folder: Path, name: str) -> dict[str, Any]:
    tuning = tune(pool, folder, ABLATED_TASK, ABLATIONS[name].changes)
    setting = max(tuning, key=tuning.__getitem__)
    changed, default = (
        on_every_seed(pool, folder, ABLATED_TASK, arm, setting) for arm in (name, ABLATIONS[name].changes)
    )
    differences = np.array([one.scores for one in changed]) - [one.scores for one in default]
    return {
        "curve_against_adaptive": paired_interval(differences.mean(1)),
        "saving_on_adaptive": {
            one: with_interval(savings_by_draw(changed, default, one)) for one in TRAINED_TOKEN_COSTS
        },
    }


def decisions(pool: ProcessPoolExecutor, folder: Path, task: str) -> dict[str, Any]:
    rate = TASKS[task].first_learning_rate
    runs = [pool.submit(decision_errors, task, rate, seed, folder) for seed in _DECISION_SEEDS]
    return saving([future.result() for future in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arm", action="append", choices=ARMS | ABLATIONS, help="run only these, beside skipping")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--keep", type=Path, help="a folder of finished trials, to go on from. Empty it after any edit")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool,
    ):
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        names = dict.fromkeys(["skipping", *(options.arm or ARMS | ABLATIONS)])
        arms = measure(pool, folder, [name for name in names if name in ARMS])
        ablations = {name: ablate(pool, folder, name) for name in names if name in ABLATIONS}
        scoring = {} if options.arm else {task: decisions(pool, folder, task) for task in TASKS}
    if options.json:
        of_the_default = arms.get("adaptive", {}).get("savings", {})
        headline = {
            f"saving_vs_{control.replace(' ', '_')}": savings["mean"][0]
            for control in CONTROLS
            if (savings := of_the_default.get(f"{control}, tokens"))
        }
        print(
            json.dumps(headline | {"marks": MARKS.tolist(), "arms": arms, "ablations": ablations, "scoring": scoring})
        )
        return
    for arm, found in arms.items():
        print_arm(arm, found)
    for name, found in ablations.items():
        print(
            f"{name}, on {ABLATED_TASK} against {ABLATIONS[name].changes}: "
            + "{:+.4f} ({:+.4f} to {:+.4f}) over the curve, ".format(*found["curve_against_adaptive"])
            + ", ".join(
                "saving in {} {:.2f} ({:.2f} to {:.2f})".format(name, *one)
                for name, one in found["saving_on_adaptive"].items()
            )
        )
    for task, found in scoring.items():
        print(f"Generations to decide, on {task}: {describe(found)}")


if __name__ == "__main__":
    main()
