"""The GRPO objective: what there is to learn from graded groups, and its loss."""

from collections.abc import Sequence

from torch import Tensor

from filterloop.config.training import LossConfig
from filterloop.engines.rollouts import Group
from filterloop.kernels.advantages import group_advantages
from filterloop.kernels.torch_losses import clipped_policy_loss, importance_weights, kl_estimate
from filterloop.training.micro_batches import Example, MicroBatch


def counted_tokens(group: Group, settings: LossConfig) -> list[int]:
    return [
        0 if settings.mask_truncated and rollout.finish_reason == "length" else rollout.completion_tokens
        for rollout in group.rollouts
    ]


def examples_of(group: Group, weights: Sequence[float], settings: LossConfig) -> list[Example]:
    """The rollouts that have a gradient. Without a KL term, a group of equal rewards has none."""
    advantages = group_advantages(
        [rollout.reward for rollout in group.rollouts],
        scale=settings.scale_advantages,
        epsilon=settings.advantage_epsilon,
    )
    return [
        Example(group.prompt, completion, advantage, weight, group.media)
        for completion, advantage, weight in zip(group.completions, advantages.tolist(), weights, strict=True)
        if weight and (advantage or settings.kl_weight)
    ]


def grpo_loss(logp: Tensor, batch: MicroBatch, settings: LossConfig) -> tuple[Tensor, dict[str, float]]:
    """This micro-batch's share of the update's loss, and sums for the step's metrics."""
    old_logp = logp.detach() if batch.old_logp is None else batch.old_logp
    losses, clipped = clipped_policy_loss(
        logp,
        old_logp,
        batch.per_token(lambda example: example.advantage, logp),
        low=settings.clip_low,
        high=settings.clip_high,
        dual=settings.dual_clip,
    )
    sums = {"tokens": float(len(logp)), "clipped": float(clipped.sum())}
    if (engine_logp := batch.engine_logp(logp)) is not None:
        sums["engine_gap"] = float((old_logp - engine_logp).abs().sum())
        if settings.importance_cap is not None:
            losses = losses * importance_weights(old_logp, engine_logp, settings.importance_cap)
    if batch.reference_logp is not None:
        kl = kl_estimate(logp, batch.reference_logp, settings.kl)
        sums["kl"] = float(kl.detach().sum())
        losses = losses + settings.kl_weight * kl
    loss = (losses * batch.per_token(lambda example: example.weight, logp)).sum()
    return loss, sums | {"loss": float(loss.detach())}
