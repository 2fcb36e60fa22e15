"""One arm on one task with one seed."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from safetensors.torch import load_file, save_file

from filterloop.config.loading import load_config
from filterloop.files import replacing, write_text
from filterloop.files.hashing import digest_of
from filterloop.records.compute import Compute
from toy.ablations import Overlapped, WithoutFeatures, WithoutPool, WithoutWear
from toy.controls import ByLength, DynamicSampling
from toy.decisions import BUDGETS, ROUNDS, Round, errors_of_plans
from toy.grpo import Learner, Problems, pool_and_test, warm_start
from toy.loop import Loop
from toy.model import Transformer
from toy.tasks import TASKS

_PAIR = ("filter.policy=adaptive", "train.trained_rollouts=2")


@dataclass(frozen=True)
class Arm:
    settings: tuple[str, ...] = ("filter.policy=none",)
    loop: type[Loop] = Loop
    first_prompts: int = 32
    """The prompts in a step at which tuning starts."""
    changes: str = "adaptive, 2 of 8 trained"
    """For an ablation, the arm of which it changes one thing."""


ARMS = {
    "skipping": Arm(),
    "dynamic": Arm(loop=DynamicSampling, first_prompts=8),
    "adaptive": Arm(("filter.policy=adaptive",)),
    "adaptive, 2 of 8 trained": Arm(_PAIR, first_prompts=16),
    "by length": Arm(loop=ByLength, first_prompts=16),
    "adaptive, 2 of 4 trained": Arm((*_PAIR, "train.group_size=4"), first_prompts=16),
    "unfiltered": Arm(),
    # Scoring the whole pool once would take more than the budget, so this arm works on a tenth of it.
    "band": Arm(("filter.policy=band", "data.limit=2000"), first_prompts=16),
}
ABLATIONS = {
    "no pool": Arm(_PAIR, WithoutPool),
    "no wear": Arm(_PAIR, WithoutWear),
    "no features": Arm(_PAIR, WithoutFeatures),
    "scoring waves": Arm((*_PAIR, "score.plan=adaptive")),
    "overlap": Arm(("filter.policy=adaptive",), Overlapped, changes="adaptive"),
    "overlap, sequence weights": Arm(
        ("filter.policy=adaptive", "train.loss.importance=sequence-cap"), Overlapped, changes="adaptive"
    ),
    "no curriculum": Arm(("filter.policy=none", "train.trained_rollouts=2")),
}
"""Each keeps the learning rate and the prompts per step of the arm that it changes."""
ABLATED_TASK = "sorting"
"""On addition, all arms are too close for a part of one to show."""
MARKS = np.linspace(0, 1, 17)
"""The shares of the budget at which the model is tested."""
_POOL, _TEST = 20_000, 1000
_GROUPS_IN_A_ROUND = 1024
_SAMPLES_DECIDED_ON = 500
_ROLLOUTS_FOR_THE_TRUTH = 96
_COMMON = ["score={rollouts: 8, temperature: 1}", "train.group_size=8"]


@dataclass(frozen=True)
class Trial:
    task: str
    arm: str
    learning_rate: float
    prompts: int
    seed: int


@dataclass(frozen=True)
class Result:
    """Each list has an entry for each of the marks."""

    scores: list[float]
    generated: list[int]
    trained: list[int]
    teaching_share: float
    """Of the training groups: those whose rewards differed."""


def run_trial(trial: Trial, folder: Path) -> Result:
    return Result(**_kept(folder, asdict(trial), lambda: asdict(_run(trial, folder))))


def decision_errors(task: str, learning_rate: float, seed: int, folder: Path) -> dict[str, Any]:
    """Both scoring plans on the rollouts of five real rounds, each of which trains on about half of the samples."""

    def measure() -> dict[str, Any]:
        own = ["filter.steer=false", f"data.limit={_SAMPLES_DECIDED_ON}", "train.steps=16"]
        loop, rounds = _start(Trial(task, "adaptive", learning_rate, 16, seed), folder, *own)[0], []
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
    loop, test = _start(trial, folder)
    steps, points, spent = loop.run(), [], loop.spent

    def trained() -> int:
        # Skipping a group changes no weight, so the two unfiltered arms differ only in what they are charged.
        return spent.generated if trial.arm == "unfiltered" else spent.trained

    for budget in MARKS * TASKS[trial.task].budget:
        while Compute(generated_tokens=spent.generated, trained_tokens=trained()).cost() < budget:
            if next(steps, StopIteration) is StopIteration:
                break
        score = float(loop.learner.sample(test, np.arange(_TEST), 1, temperature=0).scores.mean())
        points.append((score, spent.generated, trained()))
    steps.close()
    scores, generated, charged = map(list, zip(*points, strict=True))
    return Result(scores, generated, charged, spent.teaching_groups / spent.groups)


def _start(trial: Trial, folder: Path, *overrides: str) -> tuple[Loop, Problems]:
    task, arm, seed = TASKS[trial.task], (ARMS | ABLATIONS)[trial.arm], trial.seed
    weights, model = folder / f"{trial.task}-{seed}.safetensors", Transformer()
    with FileLock(weights.with_suffix(".lock")):
        if not weights.exists():
            with replacing(weights) as temporary:
                save_file(warm_start(task, seed).state_dict(), temporary)
    model.load_state_dict(load_file(weights))
    train = {"learning_rate": trial.learning_rate, "prompts_per_step": trial.prompts}
    train["steps"] = max(1, _GROUPS_IN_A_ROUND // trial.prompts)
    config = load_config("smoke", [*_COMMON, f"seed={seed}", f"train={json.dumps(train)}", *arm.settings, *overrides])
    pool, test = _problems(trial.task, seed)
    return arm.loop(config, Learner(model, task, config.train, seed), pool), test


@cache
def _problems(task: str, seed: int) -> tuple[Problems, Problems]:
    return pool_and_test(TASKS[task], seed, _POOL, _TEST)


def _kept(folder: Path, key: object, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not (file := folder / f"{digest_of(key)[:16]}.json").exists():
        write_text(file, json.dumps({"key": key, "result": make()}))
    return dict(json.loads(file.read_text())["result"])
