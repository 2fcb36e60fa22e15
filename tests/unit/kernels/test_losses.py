import numpy as np
import pytest

from common import config_with, vectors
from filterloop.config.training import LossConfig
from filterloop.curriculum.feasibility import require_feasible
from filterloop.curriculum.outside import describe_unheeded
from filterloop.errors import BadInput
from filterloop.kernels.rl.advantages import group_advantages, rollout_weights
from filterloop.kernels.rl.losses import kl_estimate
from filterloop.rollouts.groups import Trajectory
from filterloop.rollouts.micro_batches import Example, MicroBatch
from filterloop.training.losses import PolicyLoss
from policy_losses import double, loss_of


def test_advantages_match_verl_and_time_r1():
    for case in vectors("grpo_advantage"):
        rewards, groups = np.array(case["rewards"]), np.array(case["groups"])
        advantages = np.empty_like(rewards)
        for members in (groups == label for label in set(groups)):
            advantages[members] = group_advantages(rewards[members], scale=case["normalize_std"], epsilon=case["eps"])
        assert advantages == pytest.approx(case["expected"], abs=1e-6), case


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [0.1 + 0.2, 0.3], [2, None, 2, 2], [None, 1], [None, None]])
def test_equal_rewards_give_advantages_of_exactly_zero(rewards, scale):
    assert group_advantages(rewards, scale=scale, epsilon=0).tolist() == [0.0] * len(rewards)


def test_a_missing_reward_is_left_out_of_the_baseline():
    assert group_advantages([1, None, 0], scale=False, epsilon=0).tolist() == [0.5, 0, -0.5]


def test_kl_matches_verl_and_time_r1():
    our_names = {"kl": "k1", "mse": "k2", "low_var_kl": "k3", "time_r1_unclamped_k3": "k3-unclamped"}
    for case in vectors("kl"):
        kl = kl_estimate(double(case["logp"]), double(case["ref_logp"]), our_names.get(case["kind"], case["kind"]))
        assert kl.tolist() == pytest.approx(case["expected"], abs=1e-6), case


@pytest.mark.parametrize("kind", ["k1", "k3"])
def test_a_plus_keeps_the_value_and_takes_the_gradient_of_k2(kind):
    logp, reference = double([-0.7, -3.6]).requires_grad_(), double([-1.6, -3.4])
    kl = kl_estimate(logp, reference, f"{kind}+")
    kl.sum().backward()
    assert kl.tolist() == kl_estimate(logp, reference, kind).tolist()
    assert logp.grad.tolist() == pytest.approx([0.9, -0.2])


def test_losses_match_verl():
    for case in vectors("policy_loss", style="verl"):
        settings = LossConfig(clip_low=case["clip_low"], clip_high=case["clip_high"], dual_clip=case["clip_c"])
        sums = loss_of(case, case["advantages"], settings)
        assert sums["clipped"] / sums["tokens"] == pytest.approx(case["expected"]["pg_clipfrac"], abs=1e-6)


def test_losses_match_time_r1():
    for case in vectors("policy_loss", style="time_r1"):
        advantages = group_advantages(case["rewards"], scale=True, epsilon=1e-4)
        loss_of(case, advantages, LossConfig(kl_weight=case["beta"], kl="k3-unclamped"))


@pytest.mark.parametrize(
    ("average", "expected"),
    [
        ("token-mean", [1 / 10, 1 / 10, 1 / 10, 0]),
        ("group-mean-token-mean", [1 / 8, 1 / 8, 1 / 12, 0]),
        ("seq-mean-token-mean", [1 / 3, 1 / 9, 1 / 18, 0]),
        ("seq-mean-token-sum", [1 / 3, 1 / 3, 1 / 3, 0]),
        ("seq-mean-token-sum-norm", [1 / 8, 1 / 8, 1 / 8, 0]),
        ("dr-grpo", [1 / 24, 1 / 24, 1 / 24, 0]),
    ],
)
def test_weights_over_several_groups(average, expected):
    assert np.concatenate(rollout_weights([[1, 3], [6, 0]], average, max_tokens=8)) == pytest.approx(expected)


def test_tokens_from_another_engine_are_importance_weighted_up_to_the_cap():
    logp = double([-1.0, -1.0]).requires_grad_()
    batch = MicroBatch([Example([0], Trajectory([0, 0], logprobs=[-0.5, -4.0]), advantage=1.0, weight=1.0)])
    PolicyLoss(LossConfig(importance_cap=2)).grpo(logp, batch)[0].backward()
    assert logp.grad.tolist() == pytest.approx([-np.exp(-0.5), -2])


def test_maxrl_divides_by_the_mean_and_refuses_negative_rewards():
    maxrl = PolicyLoss(LossConfig(advantage="maxrl", advantage_epsilon=0)).advantages
    assert maxrl([1, 0, None, 0, 0]).tolist() == [3, -1, 0, -1, -1]
    assert maxrl([0, 0]).tolist() == maxrl([1, 1]).tolist() == maxrl([1, None]).tolist() == [0, 0]
    with pytest.raises(BadInput, match="none may be negative, and one is -1"):
        maxrl([1, -1])


def test_rloo_leaves_out_the_rollout_itself_and_those_without_a_grade():
    assert PolicyLoss(LossConfig(advantage="rloo")).advantages([1, None, 0, 0]).tolist() == [1, 0, -0.5, -0.5]


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        ("{kind: gsp}", "there is no 'gsp'.*gspo"),
        ("{advantage: loo}", "there is no 'loo'.*rloo"),
        ("{kind: 'gone.py:loss'}", "Cannot load .*gone.py:loss"),
        (f"{{advantage: '{__file__}:group_advantage'}}", "no function or class named.*group_advantages"),
        ("{overlong_tokens: 9999}", "more than a completion's limit"),
        ("{overlong_tokens: 2, advantage: maxrl}", "makes rewards negative"),
    ],
)
def test_an_objective_that_cannot_work_is_refused_before_the_run(loss, cause):
    with pytest.raises(BadInput, match=cause):
        require_feasible(config_with(f"train.loss={loss}"))


def test_gspo_is_refused_for_ppo():
    with pytest.raises(BadInput, match="gspo would average away"):
        require_feasible(config_with("train.loss.kind=gspo", "train.algorithm=ppo"))


def test_your_own_functions_get_neither_a_placeholder_nor_a_lone_reward(tmp_path):
    (file := tmp_path / "own.py").write_text(
        "def whitened(batch): return -batch.advantages / batch.advantages.std() * batch.logp\n"
        "def z_scores(rewards): return (rewards - rewards.mean()) / rewards.std(ddof=1)\n"
    )
    own, logp = PolicyLoss(LossConfig(kind=f"{file}:whitened", advantage=f"{file}:z_scores")), double([-1.0])
    own.grpo(logp.requires_grad_(), MicroBatch([Example([0], Trajectory([0]), 0.0, 0.0)]))[0].backward()
    assert logp.grad.tolist() == [0]
    assert own.advantages([1, None, None]).tolist() == [0, 0, 0]


def test_an_outside_trainer_is_said_not_to_get_the_loss():
    config = config_with("train.outside.command=train {model} {data} {output}", "train.loss.kind=cispo")
    assert "train.loss.kind" in describe_unheeded(config)
