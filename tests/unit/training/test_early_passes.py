"""Backward passes that run while rewards and tools finish a step's other groups."""

from contextlib import closing, contextmanager

import pytest
import torch

from common import USER_CODE, run_worker, timeline_samples, train_job
from filterloop.launch.protocol import Resources
from filterloop.records.checkpoints import Checkpoint, Critic, TrainFolder
from filterloop.records.samples import message_text
from filterloop.rollouts.reward_models import grader_for
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.stepper import StepRunner
from scripted_episodes import PARITY
from strategies import assert_same_update

pytestmark = pytest.mark.lengthy

VARIED = f"reward={USER_CODE}/rewards.py:varied"
SMALL_PASSES = "train={prompts_per_step: 6, group_size: 4, micro_batch_tokens: 200}"
AFTER_A_PASS = """
import time
from pathlib import Path

def reward(completions, prompts, last, mark, **others):
    deadline = time.monotonic() + 20
    while last in str(prompts[0]) and not Path(mark).exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    late = last in str(prompts[0]) and not Path(mark).exists()
    return [-1.0 if late else index % 2 for index in range(len(completions))]
"""


@contextmanager
def stepper_for(folder, model, *overrides, **changes):
    job = train_job(folder, model, VARIED, SMALL_PASSES, *overrides, longest_prompt_tokens=200, **changes)
    with grader_for(job) as grader, closing(StepRunner(job, Ranks(job.runtime, folder), grader)) as stepper:
        yield stepper


def step(stepper, *, is_early):
    """Returns the metrics, and Adam's first moments, which show the gradient's size."""
    requests = stepper.requests(timeline_samples(6), 0)
    batch = stepper.collect(stepper.generate(requests, 0, [], None), 0) if is_early else stepper.sample(requests, 0)
    has_gradients = any(weight.grad is not None for weight in stepper.policy.trained.values())
    assert has_gradients == (is_early and stepper.learner.can_start_early)
    metrics = stepper.learn(batch, 1e-4)
    state = stepper.learner.optimizer.state()
    return metrics, torch.cat([moment.flatten() for name, moment in state.items() if name.endswith("exp_avg")])


@pytest.mark.parametrize(
    "setting",
    [
        "train.loss={average: token-mean, entropy_weight: 0.01}",
        "train.loss={average: group-mean-token-mean, entropy_weight: 0.01}",
        "train.loss={average: group-mean-token-mean, kl_weight: 0.1}",
        "train={lora: {}, loss: {average: seq-mean-token-mean, kl_weight: 0.1}}",
        "train={passes: 2, prompts_per_update: 4, loss: {average: dr-grpo}}",
        "train={trained_rollouts: 2, share_prompt: false}",
        "train.algorithm=ppo",
    ],
)
def test_the_update_is_that_of_a_step_which_waits_for_all_grades(tiny_model, tmp_path, setting):
    found, start = [], Checkpoint(model=tiny_model, critic=Critic(model=tiny_model, is_language_model=True))
    for is_early in (True, False):
        with stepper_for(tmp_path, tiny_model, setting, "train.max_grad_norm=null", checkpoint=start) as stepper:
            found.append(step(stepper, is_early=is_early))
    (metrics, moments), (expected_metrics, expected_moments) = found
    assert metrics == pytest.approx(expected_metrics, rel=1e-4, abs=1e-6)
    assert (moments - expected_moments).norm() < 1e-4 * expected_moments.norm()


@pytest.mark.parametrize("episodes", [(), PARITY], ids=["single turns", "episodes"])
def test_a_pass_runs_before_the_last_group_has_its_grades(tiny_model, tmp_path, episodes):
    (file := tmp_path / "reward.py").write_text(AFTER_A_PASS)
    *others, last = (message_text(sample.prompt[-1]).splitlines()[0] for sample in timeline_samples(6))
    mark = tmp_path / "passed"
    assert last not in others
    reward = f"reward={{name: '{file}:reward', options: {{last: '{last}', mark: {mark}}}}}"
    with stepper_for(tmp_path, tiny_model, *episodes, reward, "grading.concurrency=2") as stepper:
        next(iter(stepper.policy.trained.values())).register_hook(lambda gradient: mark.touch())
        batch = stepper.collect(stepper.generate(stepper.requests(timeline_samples(6), 0), 0, [], None), 0)
    assert [rollout.reward for rollout in batch.rollouts] == [0, 1] * 12


def test_two_ranks_with_early_passes_update_as_one_pass_does(tiny_model, tmp_path, launcher):
    def trained(name, ranks, tokens):
        (folder := tmp_path / name).mkdir()
        sizes = f"train={{steps: 2, learning_rate: 0.0001, micro_batch_tokens: {tokens}, carry: {{optimizer: true}}}}"
        job = train_job(folder, tiny_model, VARIED, SMALL_PASSES, sizes, samples=12)
        run_worker(job, folder, Resources(None, ranks, threads=1), launcher)
        return TrainFolder(job.output)

    assert_same_update(trained("early", 2, 200), trained("whole", 1, 100_000), 2)
