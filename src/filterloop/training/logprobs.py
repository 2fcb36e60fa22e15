"""Log-probabilities of completions under a model, with each prompt computed once where that is possible."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.utils import add_fused_lm_head

from filterloop.engines.media_inputs import MediaInputs
from filterloop.engines.models import Model
from filterloop.engines.sharing import allow_own_attention, packed_inputs
from filterloop.errors import BadInput
from filterloop.kernels.torch_kept_results import checkpoint_contexts
from filterloop.kernels.torch_shared_prompt import PackedRow, TokenGroup

_NO_LABEL = -100


def prepare_for_logprobs(model: Model, temperature: float) -> None:
    """Call once on a plain model, before PEFT or DDP wraps it. It still generates as before."""
    if model.base_model is model:
        # The fused head runs `base_model`. Llama 4's text model, for one, names a part that it does not have.
        model.base_model_prefix = _name_of_backbone(model)
    add_fused_lm_head(model, temperature=temperature)
    allow_own_attention(model)
    model.base_model.register_forward_hook(_drop_unlabelled_states, with_kwargs=True)


def checkpoint_layers(model: Model) -> None:
    """The backward pass then computes each layer again, except for its attention over a packed row."""
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": checkpoint_contexts})


def _name_of_backbone(model: Model) -> str:
    embeddings = model.get_input_embeddings()
    for name, part in model.named_children():
        if part is not embeddings and embeddings in part.modules():
            return str(name)
    raise BadInput(f"{type(model).__name__} cannot be trained: it has no backbone that runs without its output layer.")


def _drop_unlabelled_states(backbone: Model, arguments: object, options: dict[str, Any], output: Any) -> None:
    """On a CPU, the fused head would score the prompts' tokens too."""
    if unlabelled := options.get("unlabelled_tokens"):
        output.last_hidden_state = output.last_hidden_state[:, unlabelled:]


def completion_logprobs(
    model: Model, groups: Sequence[TokenGroup], device: torch.device, *, shared: bool, media: MediaInputs | None = None
) -> Tensor:
    """The log-probability of every completion token, in one flat tensor. `media` has a prompt for each group."""
    return (_packed if shared else _padded)(model, groups, device, media)


def _packed(model: Model, groups: Sequence[TokenGroup], device: torch.device, media: MediaInputs | None) -> Tensor:
    row = PackedRow(groups, device)
    output = model(
        **packed_inputs(row, device, media),
        **(media.pixels(range(len(groups))) if media else {}),
        shift_labels=torch.tensor([row.labels], device=device),
        unlabelled_tokens=row.prefix_tokens,
        fused_lm_head=True,
    )
    logprobs: Tensor = output.log_probs[0]
    return logprobs


def _padded(model: Model, groups: Sequence[TokenGroup], device: torch.device, media: MediaInputs | None) -> Tensor:
    def padded(values: list[list[int]], padding: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in values], batch_first=True, padding_value=padding).to(device)

    pairs = [(prompt, completion) for prompt, completions in groups for completion in completions]
    rows = [[*prompt, *completion[:-1]] for prompt, completion in pairs]
    labels = padded([[_NO_LABEL] * (len(prompt) - 1) + [*completion] for prompt, completion in pairs], _NO_LABEL)
    inputs = {"input_ids": padded(rows, 0), "attention_mask": padded([[1] * len(row) for row in rows], 0)}
    if media:
        owners = [owner for owner, (_, completions) in enumerate(groups) for _ in completions]
        places = torch.arange(labels.shape[1]).expand(len(rows), -1)
        inputs |= {"position_ids": media.positions(owners, places), **media.pixels(owners)}
    logprobs: Tensor = model(**inputs, shift_labels=labels, fused_lm_head=True).log_probs[labels != _NO_LABEL]
    return logprobs
