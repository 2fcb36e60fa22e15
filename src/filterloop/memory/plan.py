"""A stage's memory on each device, phase by phase, and the fastest strategy that fits."""

import math
from dataclasses import dataclass
from typing import Any

from filterloop.config.strategies import StrategyName, strategy_of
from filterloop.memory.activations import REWARD_PASS_TOKENS, decoding_bytes, forward_bytes, update_bytes
from filterloop.memory.state import (
    TrainedState,
    reference_bytes,
    score_model_parameters,
    shards_parameters,
    trained_state,
)
from filterloop.memory.vllm_budget import GRAPH_BYTES, fixed_share, vllm_needs
from filterloop.memory.workloads import GIB, Workload
from filterloop.records.shapes import ModelShape

USABLE_SHARE = 0.92
"""The rest of a device is left for fragmentation and for the plan's own error. vLLM's default leaves as much."""
PARTS = ("weights", "gradients", "optimizer", "reference", "critic", "reward_model", "activations", "vllm", "overhead")
# These allow for memory outside tensors: CUDA's context or the interpreter's libraries, and NCCL's buffers.
_DEVICE_OVERHEAD, _HOST_OVERHEAD, _COLLECTIVES_OVERHEAD = GIB, 0.6 * GIB, GIB
# glibc's heap keeps freed blocks that it cannot use again. This is a share of what an update allocates and frees.
_HEAP_GAPS = 0.5
# ZeRO-3 is left out, since it is slower than FSDP2 here and holds more.
_FASTEST_FIRST: tuple[StrategyName, ...] = ("ddp", "zero2", "fsdp2")

Parts = dict[str, float]


@dataclass(frozen=True)
class VllmPlan:
    share: float
    max_num_seqs: int
    shortfall: float
    """The bytes by which the share that the settings give is too small."""
    wanted: float
    """The bytes of cache, beyond the least, without which generation is slow."""


@dataclass(frozen=True)
class MemoryPlan:
    work: Workload
    strategy: StrategyName | None
    phases: dict[str, Parts]
    """Each phase's bytes by part. Unless the settings fix its share, vLLM counts with the least that it needs."""
    vllm: VllmPlan | None = None
    offloaded: float = 0
    """The bytes that all ranks together keep in their hosts' memory."""

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())

    @property
    def fits(self) -> bool:
        """A plan also fits if the device's size is not known."""
        return self.peak <= (self.work.hardware.device_bytes or math.inf) and not (self.vllm and self.vllm.shortfall)

    @property
    def has_room(self) -> bool:
        """Whether it fits with the usual margin, and with a cache that lets vLLM run at speed."""
        wanted = sum(self.phases["generation"].values()) + self.vllm.wanted if self.vllm else 0
        return self.fits and max(self.peak, wanted) <= USABLE_SHARE * (self.work.hardware.device_bytes or math.inf)

    def as_json(self) -> dict[str, Any]:
        return {
            "stage": self.work.kind,
            "strategy": self.strategy,
            "processes": self.work.hardware.processes,
            "device_bytes": self.work.hardware.device_bytes,
            "peak_bytes": round(self.peak),
            "offloaded_bytes": round(self.offloaded),
            "phases": {
                phase: {part: round(parts.get(part, 0)) for part in PARTS} for phase, parts in self.phases.items()
            },
            "vllm": self.vllm and {"share": self.vllm.share, "max_num_seqs": self.vllm.max_num_seqs},
        }


def plan_memory(work: Workload) -> MemoryPlan:
    """Plan with the fastest strategy that has room, or else with the strategy that needs least."""
    if not work.trains:
        return _inference_plan(work)
    plans = [_training_plan(work, strategy) for strategy in _strategies(work)]
    return next((plan for plan in plans if plan.has_room), None) or min(plans, key=lambda plan: plan.peak)


def _strategies(work: Workload) -> list[StrategyName]:
    compute, hardware = work.config.compute, work.hardware
    can_be_sharded = all(shape.can_be_sharded for shape in (work.model, work.critic) if shape)
    if compute.strategy != "auto" or compute.deepspeed or hardware.processes == 1 or not can_be_sharded:
        return [strategy_of(compute)]
    return [name for name in _FASTEST_FIRST if hardware.has_deepspeed or not name.startswith("zero")]


def _training_plan(work: Workload, strategy: StrategyName) -> MemoryPlan:
    model = trained_state(work, strategy, work.model, scores=work.kind in ("reward_model", "prm"))
    critic = trained_state(work, strategy, work.critic, scores=True) if work.critic else None
    held = {
        "weights": model.weights,
        "gradients": model.gradients if model.keeps_gradients else 0,
        "optimizer": model.optimizer,
        "reference": reference_bytes(work, strategy),
        "critic": critic.between_updates if critic else 0,
        "reward_model": _reward_model_bytes(work),
        "overhead": _overhead(work, work.hardware.processes),
    }
    # The policy and the critic take turns. Sharded parameters are also gathered, to probe the model.
    moments = [_in_a_pass(work, strategy, work.model, model, "gradients")]
    moments += [_in_a_pass(work, strategy, work.critic, critic, "critic")] if work.critic and critic else []
    gathered = work.number_bytes * work.model.parameters
    moments += [{"weights": gathered}] if shards_parameters(strategy) else []
    passing = max(moments, key=lambda parts: sum(parts.values()))
    update = _added(held, passing)
    if work.on_cpu:
        update["overhead"] += _HEAP_GAPS * sum(passing.values())
    offloaded = work.hardware.processes * (model.offloaded + (critic.offloaded if critic else 0))
    if not work.generates:
        return MemoryPlan(work, strategy, {"update": update}, offloaded=offloaded)

    vllm = None
    if work.runtime.engine == "transformers":
        # The engine decodes with a copy of all weights that are sharded, or that are not in the compute dtype.
        is_cast = strategy == "ddp" and work.runtime.dtype != "float32" and not work.config.train.lora
        copy = gathered if is_cast or shards_parameters(strategy) else 0
        generation = _added(held, {"weights": copy, "activations": decoding_bytes(work) + _grading_bytes(work)})
        if work.on_cpu and work.config.has_episodes:
            generation["gradients"] = model.gradients  # Backward passes run between turns.
    else:
        # Weights are sent one at a time, each merged in float32 and then cast.
        sending = (4 + work.number_bytes) * work.model.largest_tensor
        generation = _added(held, {"activations": max(sending, _grading_bytes(work))})
    if work.uses_vllm:
        generation, vllm = _with_vllm(work, generation)
        update["vllm"] = generation["vllm"] if work.on_cpu else GRAPH_BYTES
    return MemoryPlan(work, strategy, {"generation": generation, "update": update}, vllm, offloaded)


def _in_a_pass(work: Workload, strategy: StrategyName, shape: ModelShape, state: TrainedState, part: str) -> Parts:
    """`part` is where the model's gradients are counted."""
    gradients = 0 if state.keeps_gradients else state.gradients
    return {part: gradients, "activations": update_bytes(work, strategy, shape, state) + state.exchange}


def _inference_plan(work: Workload) -> MemoryPlan:
    shape, size = work.model, work.number_bytes
    parts = {"reward_model": _reward_model_bytes(work), "activations": _grading_bytes(work)}
    if work.kind == "verify":
        parts = {"reward_model": size * score_model_parameters(shape), "activations": _reward_pass_bytes(work, shape)}
    elif work.runtime.engine == "transformers":
        layers = shape.parameters - shape.other_parameters
        weights = size * shape.other_parameters + layers * (shape.weight_bits or 8 * size) / 8
        parts = _added(parts, {"weights": weights, "activations": decoding_bytes(work)})
    parts["overhead"] = _overhead(work, work.config.devices_per_vllm_shard if work.uses_vllm else 1)
    generation, vllm = _with_vllm(work, parts) if work.uses_vllm else (parts, None)
    return MemoryPlan(work, None, {"generation": generation}, vllm)


def _with_vllm(work: Workload, others: Parts) -> tuple[Parts, VllmPlan | None]:
    """vLLM gets what the others leave."""
    needs, device = vllm_needs(work), work.hardware.device_bytes
    if not device:
        return others | {"vllm": needs.least}, None
    if share := fixed_share(work):
        fixed = VllmPlan(share, needs.sequences_in(share * device), max(0, needs.least - share * device), wanted=0)
        if not work.trains:
            # The overhead is a guess, and vLLM itself says at once if its share is not free.
            others = others | {"overhead": min(others["overhead"], math.floor((1 - share) * device))}
        return others | {"vllm": share * device}, fixed
    left = math.floor(100 * (USABLE_SHARE - sum(others.values()) / device))
    share = min(100, max(left, math.ceil(100 * needs.least / device))) / 100
    plan = VllmPlan(share, needs.sequences_in(share * device), 0, wanted=needs.useful_cache - needs.least_cache)
    return others | {"vllm": needs.least}, plan


def _reward_model_bytes(work: Workload) -> float:
    return work.number_bytes * sum(map(score_model_parameters, work.reward_models))


def _grading_bytes(work: Workload) -> float:
    return max((_reward_pass_bytes(work, shape) for shape in work.reward_models), default=0)


def _reward_pass_bytes(work: Workload, shape: ModelShape) -> float:
    return forward_bytes(work, shape, max(REWARD_PASS_TOKENS, work.longest_sequence))


def _overhead(work: Workload, processes: int) -> float:
    return _HOST_OVERHEAD if work.on_cpu else _DEVICE_OVERHEAD + (_COLLECTIVES_OVERHEAD if processes > 1 else 0)


def _added(parts: Parts, more: Parts) -> Parts:
    return {name: parts.get(name, 0) + more.get(name, 0) for name in PARTS}
