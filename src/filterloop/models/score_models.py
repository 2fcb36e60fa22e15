"""Reward models, critics and process reward models (PRMs).

A reward model or critic is a language model whose output layer has given way to a head with one output. It is still a
transformers model, so towers, fused layers and strategies take it as they take a policy.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoModelForTokenClassification
from transformers.utils import ModelOutput, logging

from filterloop import heartbeat
from filterloop.errors import BadInput
from filterloop.kernels.attention.shared_prompt import PackedRow, TokenGroup
from filterloop.models.loading import (
    Model,
    language_model_class,
    load_weights,
    name_backbone,
    require_weights,
    with_adapter,
)
from filterloop.models.score_files import Head, find_head, require_one_output
from filterloop.models.shared_prompt import NO_LABEL, allow_own_attention, packed_inputs, padded_inputs
from filterloop.models.towers import MediaInputs
from filterloop.records.checkpoints import Checkpoint

Stepped = tuple[list[int], list[int]]
"""A text's tokens, and the index of each step's last token."""

_TOKENS_IN_A_PASS = 8192
_HEADS = ("score", "classifier")


@dataclass
class Scored(ModelOutput):  # type: ignore[misc]
    logits: Tensor | None = None
    """The value of each row's last real token, [rows, 1]. It has the name that a sequence classifier gives it."""
    token_values: Tensor | None = None
    """The value of every token, [rows, tokens]."""


class _Scoring:
    """A mixin that goes before the language model's own class, and replaces its forward pass."""

    base_model: Model
    score: torch.nn.Linear

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any) -> Scored:
        last = torch.full((len(input_ids), 1), input_ids.shape[1] - 1, device=input_ids.device)
        if attention_mask is not None and attention_mask.dim() == 2:
            counts = attention_mask.long().cumsum(1)
            last = counts.argmax(1, keepdim=True)
            inputs.setdefault("position_ids", (counts - 1).clamp(min=0))
        inputs["use_cache"] = False
        states = self.base_model(input_ids=input_ids, attention_mask=attention_mask, **inputs).last_hidden_state
        # bfloat16 would round close scores to a tie.
        with torch.autocast(states.device.type, enabled=False):
            values = states.float() @ self.score.weight[0].float()
            if self.score.bias is not None:
                values = values + self.score.bias.float()
        return Scored(logits=values.gather(1, last), token_values=values)

    def get_output_embeddings(self) -> None:
        return None

    @classmethod
    def can_generate(cls) -> bool:
        return False


def load_score_model(folder: Path, dtype: str, *, trust_remote_code: bool = False) -> Model:
    """Load a sequence classifier with one label, or a score model of align-anything's or ours. It must have a head."""
    head = find_head(folder)
    if not head.reads_each_token:
        model, missing = load_weights(AutoModelForSequenceClassification, folder, dtype, trust_remote_code)
        require_weights(folder, missing)
        require_one_output(folder, model.config.num_labels)
        return model
    with _without_load_report():
        model, missing = load_weights(language_model_class(folder), folder, dtype, trust_remote_code)
    _give_head(model, _read_head(head, folder))
    require_weights(folder, missing & model.state_dict().keys())
    return model


def with_new_head(language_model: Model, seed: int) -> Model:
    """Give the model a score head, in place. Its weights are small, so that training starts from scores near zero."""
    width = language_model.get_output_embeddings().weight.shape[1]
    weight = torch.randn(1, width, generator=torch.Generator().manual_seed(seed)) / (width + 1)
    _give_head(language_model, {"weight": weight})
    return language_model


def completion_values(
    model: Model, groups: Sequence[TokenGroup], device: torch.device, *, shared: bool, media: MediaInputs | None = None
) -> Tensor:
    """Return the value of the state before each completion token, in the layout of `completion_logprobs`."""
    if shared:
        row = PackedRow(groups, device)
        pixels = media.pixels(range(len(groups))) if media else {}
        values: Tensor = model(**packed_inputs(row, device, media), **pixels).token_values
        return values[0, row.prefix_tokens :]
    inputs, labels = padded_inputs(groups, device, media)
    predicting: Tensor = model(**inputs).token_values[labels != NO_LABEL]
    return predicting


def completion_scores(
    model: Model, groups: Sequence[TokenGroup], device: torch.device, *, shared: bool, media: MediaInputs | None = None
) -> Tensor:
    """Return each completion's score, read at its last token. An encoder cannot share prompts."""
    # A row leaves out a completion's last token, which predicts nothing. So each gets one more.
    longer = [(prompt, [[*completion, 0] for completion in completions]) for prompt, completions in groups]
    if not shared:
        scores: Tensor = model(**padded_inputs(longer, device, media)[0]).logits[:, 0].float()
        return scores
    lengths = torch.tensor([len(completion) for _, completions in longer for completion in completions], device=device)
    return completion_values(model, longer, device, shared=True, media=media)[lengths.cumsum(0) - 1]


def _give_head(model: Model, tensors: dict[str, Tensor]) -> None:
    name_backbone(model)
    backbone = model.base_model
    for name in [name for name, part in model.named_children() if part is not backbone]:
        delattr(model, name)
    model.score = torch.nn.Linear(tensors["weight"].shape[1], 1, bias="bias" in tensors, device="meta")
    model.score.load_state_dict({name: tensor.to(backbone.dtype) for name, tensor in tensors.items()}, assign=True)
    # The name is saved as the architecture. transformers reads the module's source to see what attention it allows.
    kind = type(model)
    name = f"{type(backbone).__name__.removesuffix('Model')}ForSequenceClassification"
    model.__class__ = type(name, (_Scoring, kind), {"__module__": kind.__module__, "_tied_weights_keys": None})
    model.all_tied_weights_keys = {}
    model.config.num_labels = 1
    text = model.config.get_text_config()
    ends = getattr(text, "eos_token_id", None)
    if getattr(text, "pad_token_id", None) in (ends if isinstance(ends, list) else [ends]):
        # transformers' classifiers would take a reply's last token for padding, and read the one before it.
        text.pad_token_id = None
    allow_own_attention(model)


def _read_head(head: Head, folder: Path) -> dict[str, Tensor]:
    tensors = {}
    for name, file in head.files.items():
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as stored:
                tensor = stored.get_tensor(name)
        else:
            tensor = torch.load(file, "cpu", weights_only=True, mmap=True)[name]
        tensors[name.rpartition(".")[2]] = tensor.clone()
    require_one_output(folder, len(tensors["weight"]))
    return tensors


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Silence transformers, which would warn of an unused head and a missing output layer."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


class StepModel:
    """A PRM, which is a transformers classifier over tokens or over sequences."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, device: torch.device, *, trust_remote_code: bool) -> None:
        self.by_token, self._model = _load(checkpoint, dtype, trust_remote_code)
        self._model.requires_grad_(False).to(device)
        self._device = device
        self.labels: int = self._model.config.num_labels
        self.positions: int | None = getattr(self._model.config, "max_position_embeddings", None)

    @torch.no_grad()
    def scores(self, texts: Sequence[Stepped], good_label: int, closing: Sequence[int] = ()) -> list[list[float]]:
        """Return the probability that each step is good. `closing` is the tokens that an encoder expects at the end."""
        if self.by_token or hasattr(self._model, "score"):
            rows = self._in_passes([[*tokens, *closing] for tokens, _ in texts], each_token=True)
            logits = [row[ends] for row, (_, ends) in zip(rows, texts, strict=True)]
        else:
            prefixes = [[*tokens[: end + 1], *closing] for tokens, ends in texts for end in ends]
            logits = list(torch.stack(self._in_passes(prefixes, each_token=False)).split([len(e) for _, e in texts]))
        return [(own[:, 0].sigmoid() if self.labels == 1 else own.softmax(1)[:, good_label]).tolist() for own in logits]

    def _in_passes(self, rows: list[list[int]], *, each_token: bool) -> list[Tensor]:
        size, logits = max(1, _TOKENS_IN_A_PASS // max(map(len, rows))), list[Tensor]()
        for start in range(0, len(rows), size):
            tokens = [torch.tensor(row, device=self._device) for row in rows[start : start + size]]
            mask = pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True)
            inputs = {"input_ids": pad_sequence(tokens, batch_first=True), "attention_mask": mask}
            if each_token and not self.by_token:
                # A decoder sees nothing of what follows, so one pass classifies every prefix.
                logits += self._model.score(self._model.base_model(**inputs).last_hidden_state).float()
            else:
                logits += self._model(**inputs).logits.float()
            heartbeat.beat()
        return logits


def _load(checkpoint: Checkpoint, dtype: str, trust_remote_code: bool) -> tuple[bool, Model]:
    """Return whether the model classifies tokens, and the model. A head that was never trained is refused."""
    options, in_adapter = {}, set[str]()
    if checkpoint.adapter:
        by_token = json.loads((checkpoint.adapter / "adapter_config.json").read_bytes())["task_type"] == "TOKEN_CLS"
        heads = _heads_in(checkpoint.adapter)
        in_adapter = set(heads)
        options = {"num_labels": min(len(weight) for weight in heads.values())} if heads else {}
    else:
        architectures = AutoConfig.from_pretrained(checkpoint.model, trust_remote_code=trust_remote_code).architectures
        by_token = any(name.endswith("ForTokenClassification") for name in architectures or ())
    kind = AutoModelForTokenClassification if by_token else AutoModelForSequenceClassification
    model, missing = load_weights(kind, checkpoint.model, dtype, trust_remote_code, **options)
    if any(name.startswith(_HEADS) for name in missing - in_adapter):
        raise BadInput(f"{checkpoint.folder} has no classifier's head, so its scores would be random.")
    require_weights(checkpoint.model, missing - in_adapter)
    return by_token, with_adapter(model, checkpoint.adapter).eval()


def _heads_in(adapter: Path) -> dict[str, Tensor]:
    from peft.utils import load_peft_weights

    weights = {name.removeprefix("base_model.model."): one for name, one in load_peft_weights(adapter, "cpu").items()}
    return {name: weight for name, weight in weights.items() if name.startswith(_HEADS) and "lora_" not in name}
