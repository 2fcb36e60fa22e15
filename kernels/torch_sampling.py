"""Drawing tokens from random numbers that the caller supplies, so that each rollout can have its own stream."""

import torch
from torch import Tensor


def draw_tokens(
    logits: Tensor, uniforms: Tensor, *, temperature: float, top_k: int, top_p: float
) -> tuple[Tensor, Tensor]:
    """Tokens [rows] for logits [rows, vocabulary], with their log-probabilities under the distribution drawn from."""
    logits = logits.float()
    if temperature == 0:
        logp, tokens = logits.log_softmax(-1).max(-1)
        return tokens, logp
    logp = _truncate(logits / temperature, top_k, top_p).log_softmax(-1)
    # In float32, a running sum over a whole vocabulary would swallow the rare tokens near its end.
    cumulative = logp.exp().cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=logits.shape[-1] - 1)
    return tokens[:, 0], logp.gather(-1, tokens)[:, 0]


def _truncate(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logits
