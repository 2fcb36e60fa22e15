"""GRPO's advantages, and the weights that turn token losses into an update's loss."""

from collections.abc import Sequence

import numpy as np

from filterloop.kernels.arrays import Floats


def group_advantages(rewards: Sequence[float | None], *, scale: bool, epsilon: float) -> Floats:
    """(reward - mean) / (standard deviation + epsilon) within one group.

    A missing reward takes no part in the statistics and gets no advantage. A group of one has no baseline, so,
    as in verl, it uses mean 0 and deviation 1.
    """
    values = np.array(rewards, dtype=np.float64)
    graded = ~np.isnan(values)
    advantages = np.zeros_like(values)
    known = values[graded]
    if len(values) == 1:
        mean, deviation = 0.0, 1.0
    elif len(known) < 2 or np.ptp(known) <= 1e-12 * np.abs(known).max():
        # The mean of equal floats can differ from them by a rounding error, which scaling would blow up.
        return advantages
    else:
        mean, deviation = float(known.mean()), float(known.std(ddof=1))
    advantages[graded] = (known - mean) / (deviation + epsilon if scale else 1.0)
    return advantages


def rollout_weights(lengths: Sequence[Sequence[int]], average: str, max_tokens: int) -> list[Floats]:
    """Weights w, by group, such that an update's loss is the sum over rollouts of w * (their summed token losses).

    `lengths` holds the counted tokens of every rollout in the update, on all ranks. Settling the denominators here
    makes the loss a plain sum, which can be cut into micro-batches and ranks in any way, and from which a group that
    adds nothing can be left out. Rollouts of length 0 count nowhere.
    """
    groups = [np.array(group, dtype=np.float64) for group in lengths]
    tokens = sum(group.sum() for group in groups)
    rollouts = sum(np.count_nonzero(group) for group in groups)
    counted_groups = sum(bool(group.any()) for group in groups)

    def weights(group: Floats) -> Floats:
        denominator = {
            "token-mean": tokens,
            "group-mean-token-mean": counted_groups * group.sum(),
            "seq-mean-token-mean": rollouts * group,
            "seq-mean-token-sum": rollouts,
            "seq-mean-token-sum-norm": max_tokens,
            "dr-grpo": rollouts * max_tokens,
        }[average]
        return np.asarray((group > 0) / np.maximum(denominator, 1.0))

    return [weights(group) for group in groups]


# MERGED: PPO's rewards and advantages for one completion. Arrays have an entry for each of its tokens, and no padding.
def shaped_rewards(reward: float, log_ratios: Floats, *, kl_weight: float, clip: float) -> Floats:
    """Each token pays for its log-ratio of policy to reference, and the last one also earns the rollout's reward."""
    rewards = -kl_weight * log_ratios
    rewards[-1] += reward
    return rewards.clip(-clip, clip)


def generalized_advantages(rewards: Floats, values: Floats, *, gamma: float, gae_lambda: float) -> Floats:
    """A(t) = surprise(t) + gamma * lambda * A(t + 1). The returns, which the critic learns, are these plus `values`.

    values[t] is that of all before token t, and nothing has a value after the last token.
    """
    advantages: Floats = rewards + gamma * np.append(values[1:], 0.0) - values
    for place in reversed(range(len(advantages) - 1)):
        advantages[place] += gamma * gae_lambda * advantages[place + 1]
    return advantages
