"""From a group's rewards to its advantages. Training and `filterloop rollouts` share this, since none are stored."""

from collections.abc import Callable, Sequence

import numpy as np

from filterloop import plugins
from filterloop.config.training import LossConfig
from filterloop.errors import BadInput
from filterloop.kernels.arrays import Floats
from filterloop.kernels.rl.advantages import (
    ESTIMATORS,
    AdvantageOptions,
    Estimator,
    group_advantages,
    overlong_penalty,
)
from filterloop.records.rollouts import Rollout

AdvantageFunction = Callable[[Sequence[float | None]], Floats]


def trained_rewards(rollouts: Sequence[Rollout], settings: LossConfig, max_tokens: int) -> list[float | None]:
    """Return the rewards that are trained on, which overlong shaping lowers."""
    if not (last_tokens := settings.overlong_tokens):
        return [rollout.reward for rollout in rollouts]
    return [
        None
        if one.reward is None
        else one.reward - settings.overlong_weight * overlong_penalty(one.completion_tokens, max_tokens, last_tokens)
        for one in rollouts
    ]


def advantage_function(settings: LossConfig) -> AdvantageFunction:
    """Return the function from a group's trained rewards to its advantages. A user's estimator is loaded here."""
    estimator = ESTIMATORS.get(settings.advantage) or _users_estimator(settings.advantage)
    scale, epsilon = settings.scale_advantages, settings.advantage_epsilon

    def advantages(rewards: Sequence[float | None]) -> Floats:
        try:
            return group_advantages(rewards, scale=scale, epsilon=epsilon, estimator=estimator)
        except ValueError as error:
            raise BadInput(f"train.loss.advantage: {settings.advantage} cannot be used: {error}.") from None

    return advantages


def _users_estimator(reference: str) -> Estimator:
    function = plugins.load(reference)

    def estimate(rewards: Floats, options: AdvantageOptions) -> Floats:
        advantages = np.asarray(function(rewards), dtype=np.float64)
        if advantages.shape != rewards.shape or not np.isfinite(advantages).all():
            raise ValueError(f"it must give a finite number for each reward, and for {rewards} gave {advantages}")
        return advantages

    return estimate
