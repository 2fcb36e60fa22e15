"""Running a transformers model with attention of ours, which computes a prompt once for all its completions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from filterloop.kernels.attention.shared_prompt import PackedRow, Run, TokenGroup, shared_prompt_attention
from filterloop.media.models import FAMILIES
from filterloop.models.loading import Model
from filterloop.models.towers import MediaInputs

Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""An attention function takes a layer's queries, keys and values, each [tokens, heads, width], and its scale."""

NO_LABEL = -100
_NAME = "filterloop_shared_prompt"
_UNHANDLED = ("softcap", "position_bias", "s_aux")


@dataclass(frozen=True)
class PackedAttention:
    row: PackedRow

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return shared_prompt_attention(query, key, value, self.row, scale)


def computing_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    own_attention: Attention | None = None,
    **kwargs: Any,
) -> Any:
    if own_attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if unhandled := [name for name in _UNHANDLED if kwargs.get(name) is not None]:
        raise ValueError(f"its attention takes {unhandled[0]}")
    if key.shape[-1] != value.shape[-1]:
        raise ValueError("its keys and values differ in width")
    # RoPE with float32 angles leaves queries and keys in float32.
    rows, dtype = len(query), computing_dtype(value)
    query, key, value = (tensor.to(dtype).transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    return own_attention(query, key, value, scale).unflatten(0, (rows, -1)), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, sdpa_mask)


def allow_own_attention(model: Model) -> None:
    """The model works as before unless it is called with `own_inputs`."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        # A vision tower keeps its own attention.
        model.set_attn_implementation({"text_config": _NAME} if model.config.model_type in FAMILIES else _NAME)


def takes_own_attention(model: Model) -> bool:
    return bool(model.config.get_text_config()._attn_implementation == _NAME)


def own_inputs(tokens: Tensor, positions: Tensor, attention: Attention) -> dict[str, Any]:
    # transformers passes on a mask with four axes as it is. Given none, it would make one of tokens x tokens.
    no_mask = tokens.new_empty((len(tokens), 1, 0, 0), dtype=torch.bool)
    return {
        "input_ids": tokens,
        "position_ids": positions,
        "attention_mask": no_mask,
        "use_cache": False,
        "own_attention": attention,
    }


def packed_inputs(row: PackedRow, device: torch.device, media: MediaInputs | None = None) -> dict[str, Any]:
    positions = positions_of(row.runs, media).to(device)
    return own_inputs(torch.tensor([row.tokens], device=device), positions, PackedAttention(row))


def padded_inputs(
    groups: Sequence[TokenGroup], device: torch.device, media: MediaInputs | None = None
) -> tuple[dict[str, Any], Tensor]:
    """Return inputs with a row for each completion, and labels: the completion token that each position predicts."""

    def padded(values: list[list[int]], padding: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in values], batch_first=True, padding_value=padding).to(device)

    pairs = [(prompt, completion) for prompt, completions in groups for completion in completions]
    rows = [[*prompt, *completion[:-1]] for prompt, completion in pairs]
    labels = padded([[NO_LABEL] * (len(prompt) - 1) + [*completion] for prompt, completion in pairs], NO_LABEL)
    inputs = {"input_ids": padded(rows, 0), "attention_mask": padded([[1] * len(row) for row in rows], 0)}
    if media:
        owners = [owner for owner, (_, completions) in enumerate(groups) for _ in completions]
        places = torch.arange(labels.shape[1]).expand(len(rows), -1)
        inputs |= {"position_ids": media.positions(owners, places), **media.pixels(owners)}
    return inputs, labels


def positions_of(runs: Sequence[Run], media: MediaInputs | None) -> Tensor:
    """Return the position ids of one row that holds these runs."""
    places = [(run.group, torch.arange(run.places.start, run.places.stop)[None]) for run in runs if run.places]
    return torch.cat([media.positions([group], some) if media else some for group, some in places], dim=-1)
