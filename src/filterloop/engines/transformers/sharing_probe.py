"""Finding out whether a model gives the same results when its completions share a prompt."""

from typing import Any

import torch
from torch import Tensor

from filterloop.engines.transformers.decoders import Decoder
from filterloop.kernels.attention.shared_prompt import PackedRow
from filterloop.models.loading import Model
from filterloop.models.shared_prompt import packed_inputs, takes_own_attention

MOST_NOISE = {"float32": 1e-3, "bfloat16": 0.3}
"""The largest gap between the shared path and the plain one that rounding explains, on a first batch."""
# One token comes from the prefill, and one each from a step that warms up, is captured and is replayed.
_CHECKED_TOKENS = 4


@torch.no_grad()
def why_prompts_cannot_be_shared(model: Model, longest_sequence: int, device: torch.device) -> str | None:
    if not takes_own_attention(model):
        return "its attention cannot be replaced"
    config = model.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    if any(window and window < longest_sequence for window in windows):
        return "its attention window is shorter than the longest sample"
    # Llama 4 scales queries only thousands of tokens into a row, which no probe reaches.
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales queries by their place in the row"
    # Special tokens lie at the vocabulary's ends, and a jumble of them can magnify bfloat16's noise fiftyfold.
    prompt, first, changed, second = (torch.arange(12).view(4, 3) + config.vocab_size // 3).tolist()
    # A leak between completions is no larger than that noise, so it is looked for directly.
    try:
        rows = [PackedRow([(prompt, [neighbour, second])], device) for neighbour in (first, changed)]
        before, after = (_outputs(model, packed_inputs(row, device))[-len(second) :] for row in rows)
        # Where tokens are routed to experts, a neighbour moves the last bits by changing the matmuls' shapes.
        leaks = not torch.equal(before.nan_to_num(), after.nan_to_num()) and _has_gradient_across(
            model, rows[0], device
        )
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        return f"it does not take packed input ({error})"
    if leaks:
        return "one completion would influence the next"
    plain = _outputs(model, {"input_ids": torch.tensor([prompt + second[:-1]], device=device), "use_cache": False})
    packed, plain = before.float(), plain[-len(second) :].float()
    if plain.dim() == 2:
        packed, plain = (logits.log_softmax(-1)[range(3), second] for logits in (packed, plain))
    if not torch.allclose(packed, plain, rtol=0, atol=0.5 if torch.is_autocast_enabled(device.type) else 1e-3):
        return "packed and plain log-probabilities differ"
    return None


def why_decoding_differs(shared: Decoder, owner: int, plain: Decoder, max_tokens: int, dtype: str) -> str | None:
    """Compare the decoders on the start of two completions. `plain` has only the prompt that is `owner` in `shared`."""
    length = min(max_tokens, _CHECKED_TOKENS)
    expected, found = plain.start([0, 0], length), shared.start([owner, owner], length)
    gaps = [_distance(expected, found)]
    for _ in range(length - 1):
        # One row takes its likeliest token, and the other its second.
        tokens = expected.topk(2).indices.diagonal()
        expected, found = plain.step(tokens), shared.step(tokens)
        gaps.append(_distance(expected, found))
    gap = float(torch.stack(gaps).max())
    # A model that has diverged is reported as such when it is sampled.
    if gap <= MOST_NOISE[dtype] or expected.isnan().any():
        return None
    return f"on the first batch, shared and plain probabilities differ by {gap:.2g}"


def _distance(logits: Tensor, others: Tensor) -> Tensor:
    """Return the Hellinger distance, scaled to about the typical gap between a drawn token's log-probabilities."""
    first, second = (one.float().softmax(-1).sqrt() for one in (logits, others))
    return 2 * torch.sqrt((first - second).square().sum(-1)).mean()


def _outputs(model: Model, inputs: dict[str, Any]) -> Tensor:
    """Return a language model's logits or a score model's value for each token of one row."""
    output = model(**inputs)
    rows: Tensor = output.token_values if "token_values" in output else output.logits
    return rows[0]


@torch.enable_grad()
def _has_gradient_across(model: Model, row: PackedRow, device: torch.device) -> bool:
    """Whether the row's last branch depends on an earlier one."""
    embedded: list[Tensor] = []

    def watch(module: torch.nn.Module, tokens: object, embeddings: Tensor) -> Tensor:
        embedded.append(embeddings.detach().requires_grad_())
        return embedded[-1].clone()

    last = len(row.runs[-1].places)
    with model.get_input_embeddings().register_forward_hook(watch):
        logits = _outputs(model, packed_inputs(row, device))[-last:]
    [gradient] = torch.autograd.grad(logits.float().square().sum(), embedded[0])
    return bool(gradient[0, row.prefix_tokens : -last].any())
