"""The bytes that each rank holds of a model's weights, gradients and Adam's state, under each strategy."""

from dataclasses import dataclass, replace
from typing import Literal

from filterloop.config.strategies import StrategyName, read_deepspeed_file
from filterloop.config.training import TrainConfig
from filterloop.memory.workloads import Workload
from filterloop.records.shapes import ModelShape

_FLOAT32 = 4
_ADAM = 2 * _FLOAT32
# Stacked experts have one tensor for both of these.
_STACKED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


@dataclass(frozen=True)
class TrainedState:
    weights: float
    gradients: float
    optimizer: float
    keeps_gradients: bool
    """Whether the gradients stay allocated between updates."""
    exchange: float = 0
    """The bytes of gathered parameters and of gradients that are not yet sharded, during a pass."""
    offloaded: float = 0
    """The bytes that the host holds in the device's place."""
    scores: bool = False
    """Whether the model is a critic or a reward model, and so has no output layer."""

    @property
    def between_updates(self) -> float:
        return self.weights + self.optimizer + (self.gradients if self.keeps_gradients else 0)


def score_model_parameters(shape: ModelShape) -> int:
    """A score model has a head of one row in place of the output layer."""
    return shape.parameters - (0 if shape.ties_embeddings else shape.output_parameters)


def trained_parameters(shape: ModelShape, settings: TrainConfig, parameters: int) -> int:
    if lora := settings.lora:
        if lora.modules == "all-linear":
            return lora.rank * sum(shape.lora_widths.values())
        names = {module.rpartition(".")[2] for module in lora.modules}
        names |= {_STACKED[name] for name in names & _STACKED.keys()}
        return lora.rank * sum(shape.lora_widths.get(name, 0) for name in names)
    return parameters - (shape.vision.parameters if shape.vision and settings.freeze_vision else 0)


def trained_state(work: Workload, strategy: StrategyName, shape: ModelShape, *, scores: bool) -> TrainedState:
    parameters = score_model_parameters(shape) if scores else shape.parameters
    return replace(_state(work, strategy, shape, parameters), scores=scores)


def _state(work: Workload, strategy: StrategyName, shape: ModelShape, parameters: int) -> TrainedState:
    settings, ranks, size = work.config.train, work.hardware.processes, work.number_bytes
    trained = trained_parameters(shape, settings, parameters)
    # Only LoRA's base model is loaded in the compute type. A frozen tower stays in float32.
    loaded = size * parameters + _FLOAT32 * trained if settings.lora else _FLOAT32 * parameters
    if strategy == "ddp":
        # Between several ranks, the gradients are views of DDP's buckets.
        return TrainedState(loaded, _FLOAT32 * trained, _ADAM * trained, keeps_gradients=ranks > 1)
    offload, exchange = _offload(work), _exchange(work, strategy, shape)
    gradients, adam = _FLOAT32 * trained / ranks, _ADAM * trained / ranks
    if strategy == "fsdp2":
        if offload == "all":
            return TrainedState(0, 0, 0, False, exchange, offloaded=loaded / ranks + gradients + adam)
        if offload == "optimizer":
            # The step is taken on copies of the weights and the gradients.
            return TrainedState(loaded / ranks, gradients, 0, False, exchange, offloaded=adam + 2 * gradients)
        return TrainedState(loaded / ranks, gradients, adam, False, exchange)
    # ZeRO computes with rounded weights, and keeps the float32 ones with Adam's state.
    weights = size * (parameters + (trained if settings.lora else 0)) / (ranks if strategy == "zero3" else 1)
    optimizer = adam + _FLOAT32 * trained / ranks
    if offload == "none":
        # For its step, it copies the gradients into one flat tensor.
        return TrainedState(weights, gradients, optimizer, strategy == "zero3", max(exchange, gradients))
    on_the_host = weights if offload == "all" else 0
    return TrainedState(weights - on_the_host, 0, 0, False, exchange, offloaded=on_the_host + gradients + optimizer)


def reference_bytes(work: Workload, strategy: StrategyName) -> float:
    """With LoRA, the reference shares the frozen weights."""
    settings = work.config.train
    if work.kind != "train" or settings.lora or not settings.has_reference or _offload(work) == "all":
        return 0
    return work.number_bytes * work.model.parameters / (work.hardware.processes if shards_parameters(strategy) else 1)


def shards_parameters(strategy: StrategyName) -> bool:
    return strategy in ("fsdp2", "zero3")


def _offload(work: Workload) -> Literal["none", "optimizer", "all"]:
    compute = work.config.compute
    if work.on_cpu:
        return "none"
    if compute.deepspeed and compute.offload == "none":
        file = read_deepspeed_file(compute.deepspeed)
        return "all" if file.offloads("param") else "optimizer" if file.offloads("optimizer") else "none"
    return compute.offload


def _exchange(work: Workload, strategy: StrategyName, shape: ModelShape) -> float:
    size, settings = work.number_bytes, work.config.train
    # An unsharded gradient arrives in the compute dtype, and is reduced in float32.
    gradient = 0 if settings.lora else size + _FLOAT32
    if not shards_parameters(strategy):
        return gradient * shape.largest_tensor
    frozen = shape.vision.parameters if shape.vision and settings.freeze_vision else 0
    # Gathering takes a buffer beside its result. The next layer is gathered while this one runs.
    others = size * shape.other_parameters
    others += max(others, gradient * (shape.other_parameters - frozen))
    return others + (3 * size + gradient) * shape.layer_parameters
