"""The models that RL trains: the policy, with the reference that its KL is measured against, and PPO's critic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
import trl.trainer.utils
from peft.tuners.lora import LoraLayer
from torch import Tensor

from filterloop.config.training import LoraConfig
from filterloop.engines.vllm.weights import Gather, Weights, checkpoint_weights
from filterloop.errors import BadInput
from filterloop.memory.activations import TILE_WORDS_ON_A_CPU
from filterloop.models.loading import (
    TRAINED_ADAPTER,
    Model,
    adapts_tied_ends,
    inside_peft,
    load_base,
    load_merged,
    with_adapter,
)
from filterloop.models.logprobs import prepare_for_logprobs
from filterloop.models.score_models import load_score_model, with_new_head
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import derive_seed
from filterloop.training.distributed.protocol import Forward
from filterloop.training.trained_model import TrainedModel

if TYPE_CHECKING:
    from filterloop.media.vision import Vision


_REFERENCE = "reference"


class Policy(TrainedModel):
    _peft_task = "CAUSAL_LM"

    def __init__(self, job: LearningJob, device: torch.device, vision: "Vision | None" = None) -> None:
        super().__init__(job, job.checkpoint, device, vision)
        self._reference: Forward | None = None
        if job.config.train.has_reference and not job.config.train.lora:
            reference = self._load(job.reference, job.runtime.dtype).requires_grad_(False)
            self._prepare(reference)
            self._reference = self.strategy.place_frozen(reference)

    def _load(self, checkpoint: Checkpoint, dtype: str) -> Model:
        model = load_merged(self._job, checkpoint, dtype)
        settings = self._job.config.train
        if self._job.runtime.device == "cpu":
            # Without Triton, TRL's fused output layer goes over each tile a dozen times, so one must fit in the cache.
            trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = TILE_WORDS_ON_A_CPU
        prepare_for_logprobs(model, settings.temperature, with_entropy=bool(settings.loss.entropy_weight))
        return model

    def _add_frozen_adapters(self, model: Model) -> None:
        settings, reference = self._job.config.train, self._job.reference
        require_plain_output_layer(model)
        if settings.has_reference and settings.lora and reference.adapter:
            model.load_adapter(reference.adapter, _REFERENCE, torch_device="cpu")
            self._mark_trained_weights()

    @contextmanager
    def reference(self) -> Iterator[Forward]:
        """With LoRA the reference shares the frozen weights, and only the adapter is swapped or switched off."""
        if self._reference is not None:
            yield self._reference
            return
        model = self._trained_model
        with ExitStack() as afterwards:
            afterwards.callback(self._mark_trained_weights)
            if _REFERENCE in model.peft_config:
                afterwards.callback(model.set_adapter, TRAINED_ADAPTER)
                model.set_adapter(_REFERENCE)
            else:
                afterwards.enter_context(model.disable_adapter())
            self._mark_trained_weights()
            yield self.strategy.forward

    def _mark_trained_weights(self) -> None:
        """PEFT changes `requires_grad` with the adapter, and FSDP goes by what it finds in its first pass."""
        for name, weight in self._trained_model.named_parameters():
            weight.requires_grad_(name in self._trained_names)

    def checkpoint_weights(self, *, text_only: bool = False, merges: bool = True) -> Weights:
        """Return the weights for vLLM. Under a sharded strategy every rank must iterate over all of them."""
        require_sendable(self.model)
        dtype = self._job.runtime.dtype
        return checkpoint_weights(self.model, self.gatherer(), dtype, text_only=text_only, merges=merges)

    def gatherer(self) -> Gather:
        """Return the function that gathers a weight of `model`. Under a sharded strategy every rank must call it."""
        names = {weight: name for name, weight in self.model.named_parameters()}

        def gather(weight: Tensor) -> Tensor:
            name = names[weight]
            if self._job.config.train.lora and name in self._trained_names:
                return self.strategy.read(name, "weight")
            return self.strategy.working_weight(name)

        return gather


def with_seeded_head(language_model: Model, seed: int) -> Model:
    model = with_new_head(language_model, derive_seed(seed, "head"))
    model.score.float()  # it is trained even where the rest is not
    return model


class CriticModel(TrainedModel):
    _peft_task = "SEQ_CLS"  # with which the head is trained, and saved with the adapter

    def __init__(
        self, job: LearningJob, start: Checkpoint, device: torch.device, vision: "Vision | None", *, new_head: bool
    ) -> None:
        """With `new_head`, `start.model` is a language model. Any adapter is a score model's, and brings its head."""
        self._new_head = new_head
        super().__init__(job, start, device, vision)

    def _load(self, checkpoint: Checkpoint, dtype: str) -> Model:
        config = self._job.config
        if self._new_head:
            model = with_seeded_head(load_base(self._job, checkpoint, dtype), config.seed)
        else:
            model = load_score_model(checkpoint.model, dtype, trust_remote_code=config.trust_remote_code)
            model.score.float()
        # A policy's output layer is often wider than its tokenizer, and a score model's embeddings may not be.
        last = model.get_input_embeddings().weight.shape[0] - 1
        model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: inputs[0].clamp(max=last))
        return with_adapter(model, checkpoint.adapter, merges=True)


def require_plain_output_layer(model: Model) -> None:
    """Log-probabilities are computed from that layer's own weight. An adapter that is still zero changes nothing."""
    output = inside_peft(model).get_output_embeddings()
    if isinstance(output, LoraLayer) and any(weight.any() for weight in output.lora_B.parameters()):
        raise BadInput(
            "The starting adapter changes the output layer, which LoRA training cannot follow. Merge it into its base "
            "model, or unset train.lora."
        )


def require_sendable(model: Model) -> None:
    """vLLM gets the layers' own weights with the adapter merged in, and nothing else."""
    for settings in getattr(model, "peft_config", {}).values():
        kinds = {
            "holds whole layers": settings.modules_to_save or getattr(settings, "trainable_token_indices", None),
            "changes tied embeddings": adapts_tied_ends(inside_peft(model)),
        }
        if kind := next(filter(kinds.get, kinds), None):
            raise BadInput(f"The adapter {kind}, so it cannot be sent to vLLM. Set train.engine to transformers.")


def ignored_lora_settings(model: Model, asked: LoraConfig) -> Iterator[str]:
    own = model.peft_config[TRAINED_ADAPTER]
    if (own.r, own.lora_alpha) != (asked.rank, asked.alpha):
        yield f"The starting adapter keeps its own modules, rank ({own.r}) and alpha ({own.lora_alpha})."
    if isinstance(inside_peft(model).get_output_embeddings(), LoraLayer):
        yield "The adapter on the output layer is not trained."
