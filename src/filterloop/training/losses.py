"""A micro-batch's share of an update's loss, for GRPO and for PPO's actor and critic.

Each loss comes with sums, from which the step's metrics are made.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from filterloop import plugins
from filterloop.config.training import LossConfig, PpoConfig
from filterloop.errors import BadInput
from filterloop.kernels.rl.advantages import generalized_advantages, shaped_rewards
from filterloop.kernels.rl.losses import clipped_value_loss, kl_estimate
from filterloop.kernels.rl.policy_losses import POLICY_LOSSES, LossInputs, importance_weights, ppo_loss
from filterloop.rewards.advantages import advantage_function
from filterloop.rollouts.micro_batches import MicroBatch
from filterloop.training.passes import Sums


class PolicyLoss:
    """The loss and the advantage estimator that `train.loss` names, with the terms that go with any of them."""

    def __init__(self, settings: LossConfig) -> None:
        self._settings = settings
        self._token_losses = POLICY_LOSSES.get(settings.kind) or _users_loss(settings.kind)
        self.advantages = advantage_function(settings)

    @property
    def skips_zero_advantages(self) -> bool:
        """Whether a rollout without an advantage has no gradient, and so can be left out."""
        return self._settings.kind in POLICY_LOSSES and not (self._settings.kl_weight or self._settings.entropy_weight)

    def grpo(self, logp: Tensor, batch: MicroBatch, entropy: Tensor | None = None) -> tuple[Tensor, Sums]:
        losses, sums = self._policy_terms(logp, batch.per_token(lambda example: example.advantage, logp), batch)
        if batch.reference_logp is not None:
            kl = kl_estimate(logp, batch.reference_logp, self._settings.kl)
            sums["kl"] = float(kl.detach().sum())
            losses = losses + self._settings.kl_weight * kl
        return self._total(losses, entropy, batch, sums)

    def actor(
        self, logp: Tensor, batch: MicroBatch, ppo: PpoConfig, entropy: Tensor | None = None
    ) -> tuple[Tensor, Sums]:
        """The first call for a batch settles its advantages."""
        if batch.old_logp is None:
            batch.old_logp = logp.detach()
        log_ratios = torch.zeros_like(logp) if batch.reference_logp is None else batch.old_logp - batch.reference_logp
        if batch.advantages is None:
            batch.advantages = _token_advantages(batch, log_ratios, ppo)
        losses, sums = self._policy_terms(logp, batch.advantages, batch)
        if batch.reference_logp is not None:
            sums["kl"] = float(log_ratios.sum())
        return self._total(losses, entropy, batch, sums | {"advantage": float(batch.advantages.sum())})

    def _policy_terms(self, logp: Tensor, advantages: Tensor, batch: MicroBatch) -> tuple[Tensor, Sums]:
        settings, old_logp = self._settings, logp.detach() if batch.old_logp is None else batch.old_logp
        clips = settings.clip_low, settings.clip_high, settings.dual_clip
        inputs = LossInputs(logp, old_logp, advantages, batch.lengths, *clips)
        # A user's loss may be NaN on a rank's placeholder of one token, and its weight of 0 would not cancel that.
        is_a_placeholder = not any(example.weight for example in batch.examples)
        losses, clipped = (ppo_loss if is_a_placeholder else self._token_losses)(inputs)
        sums = {"tokens": float(len(logp)), "computed_tokens": batch.computed_tokens, "clipped": float(clipped.sum())}
        if (engine_logp := batch.engine_logp(logp)) is not None:
            sums["engine_gap"] = float((old_logp - engine_logp).abs().sum())
            sums["engine_excess"] = float((engine_logp - old_logp).clamp(min=0).sum())
            if settings.importance_cap is not None:
                losses = losses * importance_weights(inputs, engine_logp, settings.importance, settings.importance_cap)
        return losses, sums

    def _total(self, losses: Tensor, entropy: Tensor | None, batch: MicroBatch, sums: Sums) -> tuple[Tensor, Sums]:
        loss = batch.weighted_sum(losses)
        # As in TRL, the bonus is a mean over tokens however the other terms are averaged. A placeholder has none.
        if entropy is not None and batch.update_tokens:
            loss = loss - self._settings.entropy_weight * entropy.sum() / batch.update_tokens
            sums["entropy"] = float(entropy.detach().sum())
        return loss, sums | {"loss": float(loss.detach())}


def critic_loss(values: Tensor, batch: MicroBatch, settings: PpoConfig) -> tuple[Tensor, Sums]:
    assert batch.advantages is not None
    assert batch.old_values is not None
    returns = batch.advantages + batch.old_values
    losses, clipped = clipped_value_loss(values, batch.old_values, returns, clip=settings.value_clip)
    loss = batch.weighted_sum(losses)
    return loss, {
        "value_loss": float(loss.detach()),
        "value": float(batch.old_values.sum()),
        "value_clipped": float(clipped.sum()),
        "computed_tokens": batch.computed_tokens,
    }


def _token_advantages(batch: MicroBatch, log_ratios: Tensor, settings: PpoConfig) -> Tensor:
    assert batch.old_values is not None
    ratios, values = (flat.cpu().double().split(batch.lengths) for flat in (log_ratios, batch.old_values))
    advantages = [
        generalized_advantages(
            shaped_rewards(example.reward, own_ratios.numpy(), kl_weight=settings.kl_weight, clip=settings.reward_clip),
            own_values.numpy(),
            gamma=settings.gamma,
            gae_lambda=settings.gae_lambda,
        )
        for example, own_ratios, own_values in zip(batch.examples, ratios, values, strict=True)
    ]
    return batch.old_values.new_tensor(np.concatenate(advantages))


def _users_loss(reference: str) -> Callable[[LossInputs], tuple[Tensor, Tensor]]:
    function = plugins.load(reference)

    def token_losses(batch: LossInputs) -> tuple[Tensor, Tensor]:
        result = function(batch)
        losses, clipped = result if isinstance(result, tuple) else (result, torch.zeros(1))
        if not (isinstance(losses, Tensor) and losses.shape == batch.logp.shape and losses.requires_grad):
            raise BadInput(
                f"train.loss.kind: {reference} must return a loss for each token, computed from `logp` and of its "
                "shape. `train.loss.average` then averages them."
            )
        return losses, clipped

    return token_losses
