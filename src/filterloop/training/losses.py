"""The policy's and the critic's loss on a micro-batch."""

import numpy as np
import torch
from torch import Tensor

from filterloop.config.training import LossConfig, PpoConfig, TrainConfig
from filterloop.kernels.rl.advantages import generalized_advantages, shaped_rewards
from filterloop.kernels.rl.losses import clipped_policy_loss, clipped_value_loss, importance_weights
from filterloop.training.micro_batches import MicroBatch


def policy_losses(
    logp: Tensor, advantages: Tensor, batch: MicroBatch, settings: LossConfig
) -> tuple[Tensor, dict[str, float]]:
    """One for each token, and sums for the step's metrics."""
    old_logp = logp.detach() if batch.old_logp is None else batch.old_logp
    losses, clipped = clipped_policy_loss(
        logp, old_logp, advantages, low=settings.clip_low, high=settings.clip_high, dual=settings.dual_clip
    )
    sums = {"tokens": float(len(logp)), "clipped": float(clipped.sum())}
    if (engine_logp := batch.engine_logp(logp)) is not None:
        sums["engine_gap"] = float((old_logp - engine_logp).abs().sum())
        sums["engine_excess"] = float((engine_logp - old_logp).clamp(min=0).sum())
        if settings.importance_cap is not None:
            losses = losses * importance_weights(old_logp, engine_logp, settings.importance_cap)
    return losses, sums


def actor_loss(logp: Tensor, batch: MicroBatch, settings: TrainConfig) -> tuple[Tensor, dict[str, float]]:
    """The first call settles the batch's advantages."""
    if batch.old_logp is None:
        batch.old_logp = logp.detach()
    log_ratios = torch.zeros_like(logp) if batch.reference_logp is None else batch.old_logp - batch.reference_logp
    if batch.advantages is None:
        batch.advantages = _advantages(batch, log_ratios, settings.ppo)
    losses, sums = policy_losses(logp, batch.advantages, batch, settings.loss)
    if batch.reference_logp is not None:
        sums["kl"] = float(log_ratios.sum())
    loss = batch.weighted_sum(losses)
    return loss, sums | {"loss": float(loss.detach()), "advantage": float(batch.advantages.sum())}


def critic_loss(values: Tensor, batch: MicroBatch, settings: PpoConfig) -> tuple[Tensor, dict[str, float]]:
    assert batch.advantages is not None
    assert batch.old_values is not None
    returns = batch.advantages + batch.old_values
    losses, clipped = clipped_value_loss(values, batch.old_values, returns, clip=settings.value_clip)
    loss = batch.weighted_sum(losses)
    return loss, {
        "value_loss": float(loss.detach()),
        "value": float(batch.old_values.sum()),
        "value_clipped": float(clipped.sum()),
        "other_tokens": float(len(values)),
    }


def _advantages(batch: MicroBatch, log_ratios: Tensor, settings: PpoConfig) -> Tensor:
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
