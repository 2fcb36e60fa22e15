"""What vLLM needs of a device, and how many sequences a budget holds.

vLLM's budget is a share of the whole device, and counts only what vLLM itself allocates. Its cache gets what is left
after the weights, the CUDA graphs and a trial pass, and must hold one sequence of the greatest length.
"""

from dataclasses import dataclass
from typing import Any

from filterloop.memory.activations import BYTES_PER_LOGIT, cache_bytes, forward_bytes, recurrent_bytes
from filterloop.memory.workloads import GIB, Workload

GRAPH_BYTES = GIB
"""This allows for CUDA graphs and attention's workspaces, which stay while vLLM sleeps."""
# vLLM's own defaults for (max_num_batched_tokens, max_num_seqs) are larger from this size of device.
_LARGE_DEVICE = 70 * GIB
_LARGE_BATCH, _SMALL_BATCH = (16384, 1024), (8192, 256)
# With fewer sequences, a step takes as long as reading the weights does.
_USEFUL_SEQUENCES = 16
# Validation during training may have more sequences than a step.
_FEWEST_IN_TRAINING = 64


@dataclass(frozen=True)
class VllmNeeds:
    engine: float
    """The bytes of vLLM's weights, its CUDA graphs and one forward pass."""
    least_cache: float
    useful_cache: float
    per_sequence: float
    """The bytes of cache and logits for a sequence of ordinary length."""
    most_sequences: int

    @property
    def least(self) -> float:
        return self.engine + self.least_cache

    def sequences_in(self, budget: float) -> int:
        """The count is a power of two, so that small changes in free memory do not change what vLLM compiles."""
        held = max(1, int((budget - self.engine) / self.per_sequence))
        return min(self.most_sequences, 1 << (held.bit_length() - 1))


def vllm_needs(work: Workload) -> VllmNeeds:
    shape, given, size = work.model, _given(work), work.number_bytes
    devices = 1 if work.trains else work.config.devices_per_vllm_shard
    method = given.get("quantization")
    bits = shape.weight_bits or ((8 if "8" in str(method) else 4) if method else 8 * size)
    weights = size * shape.other_parameters + bits / 8 * (shape.parameters - shape.other_parameters)
    weights = max(0, weights / devices - GIB * _number(given, "cpu_offload_gb"))
    tokens, most = _LARGE_BATCH if (work.hardware.device_bytes or 0) >= _LARGE_DEVICE else _SMALL_BATCH
    tokens = int(_number(given, "max_num_batched_tokens")) or tokens
    wanted = work.prompts_per_rank * work.config.train.group_size if work.trains else most
    # vLLM refuses more sequences than a batch has tokens.
    most = min(most, tokens, max(_FEWEST_IN_TRAINING, 1 << (wanted - 1).bit_length()))

    length = int(max(0, _number(given, "max_model_len"))) or work.longest_sequence
    cached_size = 1 if "8" in str(given.get("kv_cache_dtype")) else size
    keys = cache_bytes(shape, length, cached_size) / devices
    # With prefix caching, a sequence holds two blocks of state. vLLM refuses more sequences than it has blocks.
    fixed = 2 * recurrent_bytes(shape) / devices + shape.vocabulary * BYTES_PER_LOGIT
    least_sequences = int(_number(given, "max_num_seqs")) or 1
    least = max(keys + least_sequences * fixed, _number(given, "kv_cache_memory_bytes"))
    # Most sequences are far below the limit, and a group shares its prompt. vLLM pauses any that outgrow the cache.
    per_sequence = keys / 4 + fixed
    return VllmNeeds(
        engine=weights + forward_bytes(work, shape, tokens) + (0 if work.on_cpu else GRAPH_BYTES),
        least_cache=least,
        useful_cache=max(least, min(wanted, _USEFUL_SEQUENCES) * (keys + fixed)),
        per_sequence=per_sequence,
        most_sequences=most,
    )


def fixed_share(work: Workload) -> float | None:
    """Return the share of the device that the settings give vLLM, if they give one."""
    if not work.trains:
        return _number(work.config.infer.vllm, "gpu_memory_utilization") or None
    share = work.config.train.vllm_memory_share
    return None if share == "auto" else share


def _given(work: Workload) -> dict[str, Any]:
    return work.config.infer.vllm_in_training if work.trains else work.config.infer.vllm


def _number(arguments: dict[str, Any], name: str) -> float:
    """A value of another type is left for vLLM to explain."""
    value = arguments.get(name)
    return value if isinstance(value, int | float) else 0
