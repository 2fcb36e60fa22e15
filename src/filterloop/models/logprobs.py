"""Log-probabilities of completions under a model, with each prompt computed once where that is possible."""

from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import add_fused_lm_head

from filterloop.kernels.attention.shared_prompt import PackedRow, TokenGroup, checkpoint_contexts
from filterloop.models.loading import Model, name_backbone
from filterloop.models.shared_prompt import NO_LABEL, allow_own_attention, packed_inputs, padded_inputs
from filterloop.models.towers import MediaInputs

_Scored = tuple[Any, Tensor | int]
"""A model's output, and the index of the completions' tokens in it."""


def prepare_for_logprobs(model: Model, temperature: float, *, with_entropy: bool = False) -> None:
    """Call once on a plain model, before PEFT or DDP wraps it. It still generates as before."""
    name_backbone(model)
    add_fused_lm_head(model)
    plain = model.forward
    add_fused_lm_head(model, temperature, outputs=("log_probs", "entropy") if with_entropy else ("log_probs",))
    tempered = model.forward

    @wraps(tempered)
    def forward(*arguments: object, untempered: bool = False, **options: object) -> object:
        return (plain if untempered else tempered)(*arguments, **options)

    model.forward = forward
    allow_own_attention(model)
    model.base_model.register_forward_hook(_drop_unlabelled_states, with_kwargs=True)


def checkpoint_layers(model: Model) -> None:
    """Turn on gradient checkpointing. The backward pass recomputes all but the attention over a packed row."""
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": checkpoint_contexts})


def _drop_unlabelled_states(backbone: Model, arguments: object, options: dict[str, Any], output: Any) -> None:
    """On a CPU, the fused head would score the prompts' tokens too."""
    if unlabelled := options.get("unlabelled_tokens"):
        output.last_hidden_state = output.last_hidden_state[:, unlabelled:]


def completion_logprobs(
    model: Model, groups: Sequence[TokenGroup], device: torch.device, *, shared: bool, media: MediaInputs | None = None
) -> Tensor:
    """Return the log-probability of every completion token, in one flat tensor. `media` has each group's prompt."""
    output, scored = (_packed if shared else _padded)(model, groups, device, media)
    logprobs: Tensor = output.log_probs[scored]
    return logprobs


def completion_logprobs_and_entropy(
    model: Model, groups: Sequence[TokenGroup], device: torch.device, *, shared: bool, media: MediaInputs | None = None
) -> Tensor:
    """Return two rows: the log-probabilities, and the entropy at each token. The model must be prepared for it."""
    output, scored = (_packed if shared else _padded)(model, groups, device, media)
    return torch.stack([output.log_probs[scored], output.entropy[scored]])


def untempered(model: Model) -> Model:
    """Return the model without the sampling temperature, which does not apply to text that was not sampled."""
    return partial(model, untempered=True)


def _packed(model: Model, groups: Sequence[TokenGroup], device: torch.device, media: MediaInputs | None) -> _Scored:
    row = PackedRow(groups, device)
    output = model(
        **packed_inputs(row, device, media),
        **(media.pixels(range(len(groups))) if media else {}),
        shift_labels=torch.tensor([row.labels], device=device),
        unlabelled_tokens=row.prefix_tokens,
        fused_lm_head=True,
    )
    return output, 0


def _padded(model: Model, groups: Sequence[TokenGroup], device: torch.device, media: MediaInputs | None) -> _Scored:
    inputs, labels = padded_inputs(groups, device, media)
    return model(**inputs, shift_labels=labels, fused_lm_head=True), labels != NO_LABEL
