"""The policy's loss on given numbers."""

import numpy as np
import pytest
import torch

from filterloop.kernels.rl.advantages import rollout_weights
from filterloop.rollouts.groups import Trajectory
from filterloop.rollouts.micro_batches import Example, MicroBatch
from filterloop.training.losses import PolicyLoss


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def loss_of(case, advantages, settings):
    """The trainer's own loss on a padded case, with its gradient in the case's shape."""
    mask = torch.tensor(case["mask"], dtype=torch.bool)
    lengths = mask.sum(1).tolist()
    [weights] = rollout_weights([lengths], case["mode"], max_tokens=mask.shape[1])
    batch = MicroBatch(
        [Example([0], Trajectory([0] * n), a, w) for n, a, w in zip(lengths, advantages, weights, strict=True)],
        old_logp=double(case["old_logp"])[mask] if "old_logp" in case else None,
        reference_logp=double(case["ref_logp"])[mask] if "ref_logp" in case else None,
    )
    logp = double(case["logp"]).requires_grad_()
    loss, sums = PolicyLoss(settings).grpo(logp[mask], batch)
    loss.backward()
    assert loss.item() == pytest.approx(case["expected"]["loss"], abs=1e-6), case
    assert logp.grad.numpy() == pytest.approx(np.array(case["expected"]["grad_logp"]), abs=1e-6), case
    return sums
