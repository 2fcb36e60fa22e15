"""One arm on one task with one seed."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from safetensors.torch import load_file, save_file

from filterloop.config.loading import load_config
from filterloop.files import replacing, write_text
from filterloop.files.hashing import digest_of
from filterloop.records.compute import Compute
from toy.decisions import BUDGETS, ROUNDS, Round, errors_of_plans
from toy.grpo import Learner, Problems, pool_and_test, warm_start
from toy.loop import Loop
from toy.model import Transformer
from toy.tasks import TASKS

ARMS = {
    "unfiltered": ["filter.policy=none"],
    "skipping": ["filter.policy=none"],
    # Scoring the whole pool once would take more than the budget, so this arm works on a tenth of it.
    "band": ["filter.policy=band", "data.limit=2000"],
    "adaptive": ["filter.policy=adaptive"],
    "adaptive, ngrams": ["filter.policy=adaptive", "filter.similar.embedding=ngrams"],
}
MARKS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 0.9, 1)
"""The shares of the budget at which the model is tested."""
_POOL, _TEST = 20_000, 2000
_SAMPLES_DECIDED_ON = 500
_ROLLOUTS_FOR_THE_TRUTH = 96
_COMMON = ["score={rollouts: 8, temperature: 1}", "train={steps: 60, prompts_per_step: 16, group_size: 8}"]


@dataclass(frozen=True)
class Trial:
    task: str
    arm: str
    learning_rate: float
    seed: int
    marks: tuple[float, ...]


@dataclass(frozen=True)
class Result:
    curve: list[float]
    final_scores: list[float]
    teaching_share: float
    """Of the training groups: those whose rewards differed."""
    compute_used: float


def run_trial(trial: Trial, folder: Path) -> Result:
    return Result(**_kept(folder, asdict(trial), lambda: asdict(_run(trial, folder))))


def decision_errors(task: str, learning_rate: float, seed: int, folder: Path) -> dict[str, Any]:
    """Both scoring plans on the rollouts of five real rounds, each of which trains on about half of the samples."""

    def measure() -> dict[str, Any]:
        own = [*ARMS["adaptive"], "filter.steer=false", f"data.limit={_SAMPLES_DECIDED_ON}", "train.steps=16"]
        loop, rounds = _start(task, own, learning_rate, seed, folder)[0], []
        for number in range(ROUNDS):
            groups = list(loop.train(number))
            rows, steps = np.concatenate([rows for rows, _ in groups]), np.arange(loop.steps - len(groups), loop.steps)
            scores = loop.learner.sample(loop.problems, loop.pool, Round.ROLLOUTS + _ROLLOUTS_FOR_THE_TRUTH).scores
            training = np.concatenate([group.scores for _, group in groups])
            steps = steps.repeat([len(rows) for rows, _ in groups])
            truth = [_chance_to_differ(row, training.shape[1]) for row in scores[:, Round.ROLLOUTS :]]
            rounds.append(Round(loop.steps, rows, steps, training, scores[:, : Round.ROLLOUTS], np.array(truth)))
        return errors_of_plans(loop.features, rounds, BUDGETS)

    return _kept(folder, ["decisions", task, learning_rate, seed], measure)


def _chance_to_differ(scores: np.ndarray, group_size: int) -> float:
    return float(1 - ((np.unique(scores, return_counts=True)[1] / len(scores)) ** group_size).sum())


def _run(trial: Trial, folder: Path) -> Result:
    loop, test = _start(trial.task, ARMS[trial.arm], trial.learning_rate, trial.seed, folder)
    steps, curve, spent = loop.run(), [], loop.spent

    def share_used() -> float:
        # Skipping a group changes no weight, so the two unfiltered arms differ only in what they are charged.
        trained = spent.generated if trial.arm == "unfiltered" else spent.trained
        return Compute(generated_tokens=spent.generated, trained_tokens=trained).cost() / TASKS[trial.task].budget

    for mark in trial.marks:
        while share_used() < mark and next(steps, None) is not None:
            pass
        scores = loop.learner.sample(test, np.arange(_TEST), 1, temperature=0).scores[:, 0]
        curve.append(float(scores.mean()))
    return Result(curve, scores.tolist(), spent.teaching_groups / spent.groups, share_used())


def _start(task: str, overrides: list[str], learning_rate: float, seed: int, folder: Path) -> tuple[Loop, Problems]:
    weights, model = folder / f"{task}-{seed}.safetensors", Transformer()
    with FileLock(weights.with_suffix(".lock")):
        if not weights.exists():
            with replacing(weights) as temporary:
                save_file(warm_start(TASKS[task], seed).state_dict(), temporary)
    model.load_state_dict(load_file(weights))
    config = load_config("smoke", [*_COMMON, f"seed={seed}", f"train.learning_rate={learning_rate}", *overrides])
    pool, test = pool_and_test(TASKS[task], seed, _POOL, _TEST)
    return Loop(config, Learner(model, TASKS[task], config.train, seed), pool), test


def _kept(folder: Path, key: object, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not (file := folder / f"{digest_of(key)[:16]}.json").exists():
        write_text(file, json.dumps({"key": key, "result": make()}))
    return dict(json.loads(file.read_text())["result"])
