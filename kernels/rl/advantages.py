"""The advantage estimators that `train.loss.advantage` names, PPO's GAE, and the weights that average token losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from filterloop.kernels.arrays import Floats


@dataclass(frozen=True)
class AdvantageOptions:
    scale: bool
    epsilon: float


Estimator = Callable[[Floats, AdvantageOptions], Floats]
"""An estimator maps the rewards of a group's graded rollouts to their advantages."""


def grpo_advantages(rewards: Floats, options: AdvantageOptions) -> Floats:
    """Return the reward minus the group's mean, divided by the group's standard deviation."""
    return (rewards - float(rewards.mean())) / (float(rewards.std(ddof=1)) + options.epsilon if options.scale else 1.0)


def rloo_advantages(rewards: Floats, options: AdvantageOptions) -> Floats:
    """Return the reward minus the mean of the group's other rollouts."""
    return rewards - (float(rewards.sum()) - rewards) / (len(rewards) - 1)


def maxrl_advantages(rewards: Floats, options: AdvantageOptions) -> Floats:
    """Return the reward minus the group's mean, divided by that mean, so that rare successes count for more."""
    return (rewards - float(rewards.mean())) / (float(rewards.mean()) + options.epsilon)


ESTIMATORS: dict[str, Estimator] = {"grpo": grpo_advantages, "rloo": rloo_advantages, "maxrl": maxrl_advantages}


def group_advantages(
    rewards: Sequence[float | None], *, scale: bool, epsilon: float, estimator: Estimator = grpo_advantages
) -> Floats:
    """A missing reward takes no part in the estimate, and gets no advantage.

    A group of one has no baseline, so, as in verl, it uses mean 0 and deviation 1.
    """
    values = np.array(rewards, dtype=np.float64)
    graded = ~np.isnan(values)
    advantages, known = np.zeros_like(values), values[graded]
    if estimator is maxrl_advantages and (known < 0).any():
        raise ValueError(f"it divides by the mean reward, so none may be negative, and one is {known.min():g}")
    if len(values) == 1:
        advantages[graded] = known / (1.0 + epsilon if scale else 1.0)
    # The mean of equal floats can differ from them by a rounding error, which scaling would blow up.
    elif len(known) > 1 and (estimator not in ESTIMATORS.values() or np.ptp(known) > 1e-12 * np.abs(known).max()):
        advantages[graded] = estimator(known, AdvantageOptions(scale, epsilon))
    return advantages


def overlong_penalty(tokens: int, limit: int, last_tokens: int) -> float:
    """DAPO's penalty grows from 0 to 1 over the `last_tokens` before the length limit."""
    return min(1.0, max(0.0, (tokens - limit + last_tokens) / last_tokens))


def rollout_weights(lengths: Sequence[Sequence[int]], average: str, max_tokens: int) -> list[Floats]:
    """Return weights w, by group, such that an update's loss is the sum over rollouts of w * (summed token losses).

    `lengths` holds the counted tokens of every rollout in the update, on all ranks. Settling the denominators here
    makes the loss a plain sum, which can be cut into micro-batches and ranks in any way, and from which a group that
    adds nothing can be left out. Rollouts of length 0 count nowhere.
    """
    denominator = update_denominator(lengths, average, max_tokens)
    return [weights_within_group(group, average) / denominator for group in lengths]


def weights_within_group(lengths: Sequence[int], average: str) -> Floats:
    """Return the factor of `rollout_weights` that is known before the update's other groups are."""
    group = np.array(lengths, dtype=np.float64)
    own = {"group-mean-token-mean": group.sum(), "seq-mean-token-mean": group}.get(average, 1.0)
    return np.asarray((group > 0) / np.maximum(own, 1.0))


def update_denominator(lengths: Sequence[Sequence[int]], average: str, max_tokens: int) -> int:
    """Return the divisor that all of an update's `rollout_weights` have in common."""
    rollouts = sum(length > 0 for group in lengths for length in group)
    denominator = {
        "token-mean": sum(map(sum, lengths)),
        "group-mean-token-mean": sum(map(any, lengths)),
        "seq-mean-token-mean": rollouts,
        "seq-mean-token-sum": rollouts,
        "seq-mean-token-sum-norm": max_tokens,
        "dr-grpo": rollouts * max_tokens,
    }[average]
    return max(denominator, 1)


def shaped_rewards(reward: float, log_ratios: Floats, *, kl_weight: float, clip: float) -> Floats:
    """Return each token's reward: a KL penalty on its log-ratio, plus the rollout's reward on the last token."""
    rewards = -kl_weight * log_ratios
    rewards[-1] += reward
    return rewards.clip(-clip, clip)


def generalized_advantages(rewards: Floats, values: Floats, *, gamma: float, gae_lambda: float) -> Floats:
    """A(t) = TD error(t) + gamma * lambda * A(t + 1). The critic's target returns are these plus `values`.

    values[t] is the value of the text before token t, and nothing has a value after the last token.
    """
    advantages: Floats = rewards + gamma * np.append(values[1:], 0.0) - values
    for place in reversed(range(len(advantages) - 1)):
        advantages[place] += gamma * gae_lambda * advantages[place + 1]
    return advantages
