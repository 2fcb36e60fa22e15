"""PPO's mathematics against align-anything's recorded results."""

import numpy as np
import pytest
import torch

from common import vectors
from filterloop.config.training import LossConfig, PpoConfig, TrainConfig
from filterloop.kernels.rl.advantages import generalized_advantages, rollout_weights, shaped_rewards
from filterloop.rollouts.groups import Trajectory
from filterloop.rollouts.micro_batches import Example, MicroBatch
from filterloop.training.losses import PolicyLoss, critic_loss


def unpadded(case, rows):
    return [np.array(row, float)[np.array(mask, bool)] for row, mask in zip(rows, case["mask"], strict=True)]


def flat(case, name):
    return torch.from_numpy(np.concatenate(unpadded(case, case[name])))


def batch_of(case, **known):
    lengths = [sum(mask) for mask in case["mask"]]
    weights = np.concatenate(rollout_weights([[length] for length in lengths], PpoConfig().average, 0))
    return MicroBatch([Example([0], Trajectory([0] * n), 0, w) for n, w in zip(lengths, weights, strict=True)], **known)


def test_shaped_rewards():
    for case in vectors("ppo", kind="kl_shaped_reward"):
        columns = (unpadded(case, case[name]) for name in ("logp", "ref_logp", "expected"))
        for score, logp, reference, expected in zip(case["score"], *columns, strict=True):
            found = shaped_rewards(score, logp - reference, kl_weight=case["kl_coeff"], clip=case["clip_range_score"])
            assert found == pytest.approx(expected, abs=1e-6)


def test_advantages_and_returns():
    for case in vectors("ppo", kind="gae"):
        tables = case["rewards"], case["values"], case["expected"]["advantages"], case["expected"]["returns"]
        for rewards, values, advantages, returns in zip(*(unpadded(case, rows) for rows in tables), strict=True):
            found = generalized_advantages(rewards, values, gamma=case["gamma"], gae_lambda=case["gae_lambda"])
            assert found == pytest.approx(advantages, abs=1e-6)
            assert found + values == pytest.approx(returns, abs=1e-6)


def test_the_actors_loss():
    for case in vectors("ppo", kind="actor_loss"):
        clip = LossConfig(clip_low=case["clip_range_ratio"], clip_high=case["clip_range_ratio"])
        batch = batch_of(case, old_logp=flat(case, "old_logp"), advantages=flat(case, "advantages"))
        loss, _ = PolicyLoss(clip).actor(flat(case, "logp"), batch, PpoConfig())
        assert loss.item() == pytest.approx(case["expected"], abs=1e-6)


def test_the_critics_loss():
    for case in vectors("ppo", kind="value_loss"):
        old_values = flat(case, "old_values")
        batch = batch_of(case, old_values=old_values, advantages=flat(case, "returns") - old_values)
        loss, _ = critic_loss(flat(case, "values"), batch, PpoConfig(value_clip=case["clip_range_value"]))
        assert loss.item() == pytest.approx(case["expected"], abs=1e-6)


def test_the_defaults_are_align_anythings():
    train = TrainConfig(algorithm="ppo")
    ppo = train.ppo
    assert (ppo.kl_weight, ppo.reward_clip, ppo.gamma, ppo.gae_lambda, ppo.value_clip) == (0.02, 50, 1, 0.95, 5)
    assert (ppo.ptx.weight, ppo.ptx.limit) == (16, 25_000)
    assert (train.loss.clip_low, train.loss.clip_high, train.loss.dual_clip) == (0.2, 0.2, None)
