"""The policy losses that `train.loss.kind` names, and the correction for an engine's log-probabilities.

The orchestrator checks a config's name against the table, so this file uses tensors' methods and never imports torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """A micro-batch of whole rollouts. Each tensor is flat, with an entry for each token that the policy sampled."""

    logp: Tensor
    """The current log-probabilities. Only these carry a gradient."""
    old_logp: Tensor
    """The log-probabilities before the step's first update."""
    advantages: Tensor
    lengths: list[int]
    """The number of tokens that each rollout has in these tensors."""
    clip_low: float
    clip_high: float
    dual_clip: float | None

    def sequence_sum(self, values: Tensor) -> Tensor:
        """Give each token the sum of `values` over its rollout."""
        lengths = values.new_zeros(0).long().new_tensor(self.lengths)
        # Padded rows sum in a fixed order, which `index_add` on a GPU does not.
        is_token = lengths.new_ones(max(self.lengths)).cumsum(0) <= lengths[:, None]
        return values.new_zeros(is_token.shape).masked_scatter(is_token, values).sum(1).repeat_interleave(lengths)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Give each token the mean of `values` over its rollout."""
        return self.sequence_sum(values) / self.sequence_sum(values.new_ones(len(values)))


def ppo_loss(batch: LossInputs) -> tuple[Tensor, Tensor]:
    """Compute PPO's clipped surrogate, which GRPO and DAPO use too."""
    return _clipped_surrogate(batch, batch.logp - batch.old_logp)


def gspo_loss(batch: LossInputs) -> tuple[Tensor, Tensor]:
    """GSPO clips one ratio for each rollout: the geometric mean of its tokens' ratios."""
    return _clipped_surrogate(batch, batch.sequence_mean(batch.logp - batch.old_logp))


def cispo_loss(batch: LossInputs) -> tuple[Tensor, Tensor]:
    """CISPO caps the importance weight and not the update, so that every token keeps a gradient."""
    ratio, cap = (batch.logp - batch.old_logp).detach().exp(), 1 + batch.clip_high
    return -ratio.clamp(max=cap) * batch.advantages * batch.logp, ratio > cap


POLICY_LOSSES: dict[str, Callable[[LossInputs], tuple[Tensor, Tensor]]] = {
    "ppo": ppo_loss,
    "gspo": gspo_loss,
    "cispo": cispo_loss,
}
"""Each loss returns every token's loss and whether it was clipped. A token with no advantage must have no gradient."""


def importance_weights(batch: LossInputs, engine_logp: Tensor, mode: str, cap: float) -> Tensor:
    """Return the trainer's probability over the engine's, for each token or rollout, capped or masked above `cap`."""
    level, _, beyond_the_cap = mode.partition("-")
    log_ratio = batch.old_logp - engine_logp
    ratio = (batch.sequence_sum(log_ratio) if level == "sequence" else log_ratio).exp()
    return ratio.masked_fill(ratio > cap, 0.0 if beyond_the_cap == "mask" else cap)


def _clipped_surrogate(batch: LossInputs, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    plain = -batch.advantages * ratio
    clipped = -batch.advantages * ratio.clamp(1 - batch.clip_low, 1 + batch.clip_high)
    loss = plain.maximum(clipped)
    if batch.dual_clip is not None:
        # With a negative advantage the loss would grow with the ratio, without bound.
        loss = loss.minimum(-batch.advantages * batch.dual_clip).where(batch.advantages < 0, loss)
    return loss, clipped > plain
