"""Settings of inference."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from filterloop.config.compute import Count
from filterloop.config.section import UNKEYED, Section
from filterloop.config.servers import InferenceServerConfig

VLLM_PARALLELISM = {
    "data_parallel_size",
    "decode_context_parallel_size",
    "disable_custom_all_reduce",
    "distributed_executor_backend",
    "enable_expert_parallel",
    "mm_encoder_tp_mode",
    "pipeline_parallel_size",
    "tensor_parallel_size",
}
_VLLM_QUANTIZATION = {"quantization", "quantization_config"}


def changes_the_model(arguments: Mapping[str, Any]) -> bool:
    """Whether these arguments ask vLLM for other numbers than transformers gives."""
    asked = {name for name, value in arguments.items() if value not in (None, "auto")}
    return bool(asked & {*_VLLM_QUANTIZATION, "kv_cache_dtype", "hf_overrides"})


class InferConfig(Section):
    engine: Annotated[str, UNKEYED] = "auto"
    """`auto` (vLLM where it can run), `vllm`, `transformers`, `openai` (not for the loop), or your own class."""
    shards: Annotated[Count, UNKEYED] = "auto"
    """Inference workers. `auto` is one per GPU, or one on a CPU."""
    chunk_size: Annotated[PositiveInt, UNKEYED] = 16
    """Samples in a chunk, the unit that a shard claims and publishes."""
    batch_size: Annotated[PositiveInt, UNKEYED] = 64
    """Completions that the transformers engine decodes at once, in training too."""
    vllm: Annotated[dict[str, Any], UNKEYED] = Field({})
    """Arguments for vLLM's `LLM`. Training uses them too, except those of parallelism and quantization, and
    `gpu_memory_utilization`."""
    server: Annotated[InferenceServerConfig, UNKEYED] = InferenceServerConfig()
    python: Annotated[str | None, UNKEYED] = None
    """The interpreter for inference. Unset: this one."""

    @property
    def quantizes(self) -> bool:
        return any(map(self.vllm.get, _VLLM_QUANTIZATION))

    @property
    def vllm_in_training(self) -> dict[str, Any]:
        """Beside each rank vLLM has one device and its own share of it, and weights are copied into it as they are."""
        left_out = VLLM_PARALLELISM | _VLLM_QUANTIZATION | {"gpu_memory_utilization"}
        if self.vllm.keys() & _VLLM_QUANTIZATION:
            left_out |= {"load_format"}
        return {name: value for name, value in self.vllm.items() if name not in left_out}
