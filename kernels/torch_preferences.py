"""A reward model's loss. The arguments hold a score for each pair."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def preference_losses(chosen: Tensor, rejected: Tensor, regularization: float) -> Tensor:
    """Bradley and Terry's. It sees only differences, so the penalty is all that keeps the scores near zero."""
    return -logsigmoid(chosen - rejected) + regularization * mean_squares(chosen, rejected)


def mean_squares(chosen: Tensor, rejected: Tensor) -> Tensor:
    return (chosen.square() + rejected.square()) / 2


def accuracy(chosen: Tensor, rejected: Tensor) -> float:
    """A tie is wrong."""
    return float((chosen > rejected).double().mean())
