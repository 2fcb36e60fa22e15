"""The loss terms beside the policy loss: the KL penalty, the value loss and the preference loss."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from filterloop.kernels.rl.policy_losses import MAX_LOG_RATIO

_MAX_K3 = 10.0


def kl_estimate(logp: Tensor, reference_logp: Tensor, kind: str) -> Tensor:
    """Return a one-sample estimate of KL(policy || reference), from x = logp - reference_logp."""
    x = logp - reference_logp
    if kind.endswith("+"):
        # k1 and k3 estimate the value without bias, but only k2's gradient estimates the gradient.
        k2 = x.square() / 2
        return kl_estimate(logp, reference_logp, kind[:-1]).detach() + (k2 - k2.detach())
    match kind:
        case "k1":
            return x
        case "abs":
            return x.abs()
        case "k2":
            return x.square() / 2
        case "k3-unclamped":
            return torch.expm1(-x) + x
        case "k3":
            x = x.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
            return (torch.expm1(-x) + x).clamp(max=_MAX_K3)
    raise ValueError(f"unknown KL estimate {kind!r}")


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float) -> tuple[Tensor, Tensor]:
    """Return half the larger squared error, of the value or of the clipped value, and where the clip acted."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2, clipped > plain


def preference_losses(chosen: Tensor, rejected: Tensor, regularization: float) -> Tensor:
    """The Bradley-Terry loss sees only differences, so the penalty is all that keeps the scores near zero."""
    return -logsigmoid(chosen - rejected) + regularization * mean_squares(chosen, rejected)


def mean_squares(chosen: Tensor, rejected: Tensor) -> Tensor:
    return (chosen.square() + rejected.square()) / 2


def accuracy(chosen: Tensor, rejected: Tensor) -> float:
    """Return the share of pairs whose chosen reply scores higher. A tie counts as wrong."""
    return float((chosen > rejected).double().mean())
