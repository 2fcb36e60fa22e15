"""Log-probabilities of completions under a model, with each prompt computed once where that is possible."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from trl.trainer.utils import add_fused_lm_head

from filterloop.engines.media_inputs import MediaInputs
from filterloop.engines.models import Model
from filterloop.kernels.torch_shared_prompt import NO_LABEL, TokenGroup, pack, shared_prompt_attention
from filterloop.media.models import FAMILIES

_ATTENTION = "filterloop_shared_prompt"


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    shared_prompt_layout: list[list[int]] | None = None,
    **kwargs: Any,
) -> Any:
    if shared_prompt_layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return shared_prompt_attention(query, key, value, shared_prompt_layout, kwargs.get("scaling"))[None], None


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)


def prepare_for_logprobs(model: Model, temperature: float) -> None:
    """Call once on a plain model, before PEFT or DDP wraps it. It still generates as before."""
    add_fused_lm_head(model, temperature=temperature)
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        # A vision tower keeps its own attention.
        model.set_attn_implementation({"text_config": _ATTENTION} if _has_a_tower(model) else _ATTENTION)


def _has_a_tower(model: Model) -> bool:
    return model.config.model_type in FAMILIES


def completion_logprobs(
    model: Model, groups: Sequence[TokenGroup], device: torch.device, *, shared: bool, media: MediaInputs | None = None
) -> Tensor:
    """The log-probability of every completion token, in one flat tensor. `media` has a prompt for each group."""
    inputs: dict[str, Any] = {}
    if shared:
        rows, owners = [pack(groups)], list(range(len(groups)))
        places = torch.tensor([rows[0].positions], device=device)
        if media:
            by_group = places.split([sum(lengths) for lengths in rows[0].layout], dim=1)
            places = torch.cat([media.positions([owner], by_group[owner]) for owner in owners], dim=-1)
        inputs = {"position_ids": places, "shared_prompt_layout": rows[0].layout}
    else:
        rows = [pack([(prompt, [completion])]) for prompt, completions in groups for completion in completions]
        owners = [owner for owner, (_, completions) in enumerate(groups) for _ in completions]
        if media:
            places = torch.arange(max(len(row.tokens) for row in rows)).expand(len(rows), -1)
            inputs = {"position_ids": media.positions(owners, places)}

    def padded(values: list[list[int]], padding: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in values], batch_first=True, padding_value=padding).to(device)

    labels = padded([row.labels for row in rows], NO_LABEL)
    output = model(
        input_ids=padded([row.tokens for row in rows], 0),
        # Given no mask, transformers would infer one of tokens x tokens from the positions.
        attention_mask=padded([[1] * len(row.tokens) for row in rows], 0),
        shift_labels=labels,
        fused_lm_head=True,
        **inputs,
        **(media.pixels(owners) if media else {}),
    )
    logprobs: Tensor = output.log_probs[labels != NO_LABEL]
    return logprobs


@torch.no_grad()
def why_prompts_cannot_be_shared(model: Model, longest_sequence: int, device: torch.device) -> str | None:
    config = model.config.get_text_config()
    if config._attn_implementation != _ATTENTION:
        return "its attention cannot be replaced"
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    if any(window and window < longest_sequence for window in windows):
        return "its attention window is shorter than the longest sample"
    # A leak between completions is no larger than bfloat16's noise, so it is looked for directly.
    prompt, first, changed, second = [1, 2, 3], [4, 5, 6], [7, 8, 9], [6, 5, 4]
    try:
        before, after = (
            completion_logprobs(model, [(prompt, [neighbour, second])], device, shared=True)[-len(second) :]
            for neighbour in (first, changed)
        )
    except (TypeError, ValueError) as error:
        return f"it does not take packed input ({error})"
    if not torch.equal(before, after):
        return "one completion would influence the next"
    plain = completion_logprobs(model, [(prompt, [second])], device, shared=False)
    if not torch.allclose(before, plain, rtol=0, atol=0.5 if torch.is_autocast_enabled(device.type) else 1e-3):
        return "packed and plain log-probabilities differ"
    return None
