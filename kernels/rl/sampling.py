"""Drawing tokens from random numbers that the caller supplies, so that each rollout can have its own stream."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 512


def draw_tokens(
    logits: Tensor, uniforms: Tensor, *, temperature: float, top_k: int, top_p: float
) -> tuple[Tensor, Tensor]:
    """Draw tokens [rows] from logits [rows, vocabulary]. Return them with their log-probabilities as sampled."""
    logits = logits.float()
    if temperature == 0:
        logp, tokens = logits.log_softmax(-1).max(-1)
        return tokens, logp
    logp = _truncate(logits / temperature, top_k, top_p).log_softmax(-1)
    tokens = _quantiles(logp.exp(), uniforms[:, None]).clamp(max=logits.shape[-1] - 1)
    return tokens[:, 0], logp.gather(-1, tokens)[:, 0]


def _quantiles(weights: Tensor, levels: Tensor) -> Tensor:
    """Invert the CDF in float64, which keeps rare tokens, and by blocks, since a long cumsum is slow on a GPU."""
    if weights.shape[-1] <= _BLOCK:
        cumulative = weights.cumsum(-1, dtype=torch.float64)
        return torch.searchsorted(cumulative, levels * cumulative[:, -1:], right=True)
    blocks = pad(weights, (0, -weights.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK))
    totals = blocks.sum(-1, dtype=torch.float64)
    cumulative = totals.cumsum(-1)
    wanted = levels * cumulative[:, -1:]
    block = torch.searchsorted(cumulative, wanted, right=True).clamp(max=totals.shape[-1] - 1)
    within = blocks.take_along_dim(block[..., None], 1)[:, 0].cumsum(-1, dtype=torch.float64)
    rest = (wanted - (cumulative - totals).gather(-1, block)).clamp(min=0)
    return block * _BLOCK + torch.searchsorted(within, rest, right=True)


def _truncate(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logits
