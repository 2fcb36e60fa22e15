"""Settings of inference, and of the running servers that rollouts can come from."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from filterloop.config.compute import Count
from filterloop.config.section import (
    PATH,
    PROGRAM,
    UNKEYED,
    USER_CODE,
    Section,
)

KEY_VARIABLE = "FILTERLOOP_API_KEY"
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


def _checked_url(url: str) -> str:
    if any(mark in url for mark in "@?#"):
        raise ValueError(f"a config is stored, so it may hold no password or query. Put the key in {KEY_VARIABLE}")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give an address such as http://127.0.0.1:8000")
    return url.rstrip("/")


ServerUrl = Annotated[str, AfterValidator(_checked_url)]


class ServerConfig(Section):
    url: Annotated[ServerUrl | None, UNKEYED] = None
    """The server's address."""
    concurrency: Annotated[PositiveInt, UNKEYED] = 64
    """Requests that each process has under way at once."""
    timeout_seconds: Annotated[PositiveFloat, UNKEYED] = 600.0
    """How long one answer may take."""
    retries: Annotated[NonNegativeInt, UNKEYED] = 8
    """How often a request is repeated while the server is away or busy. The pauses double, up to a minute."""


class InferenceServerConfig(ServerConfig):
    model: Annotated[str, Field(min_length=1)] | None = None
    """The model's name on the server."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """Any text that you change whenever the weights behind that name change. With it, later runs reuse the replies."""
    api: Literal["auto", "chat", "completions"] = "auto"
    """`chat` sends messages, and `completions` token ids. `auto` is `chat` where that gives the same prompt."""


class TrainingServerConfig(ServerConfig):
    weights_folder: Annotated[str | None, UNKEYED, PATH] = None
    """Where each step's weights are put for the server, which must see the same path. Unset: shared memory for a
    server on this host, and else the store."""


def changes_the_model(arguments: Mapping[str, Any]) -> bool:
    """Whether these arguments ask vLLM for other numbers than transformers gives."""
    asked = {name for name, value in arguments.items() if value not in (None, "auto")}
    return bool(asked & {*_VLLM_QUANTIZATION, "kv_cache_dtype", "hf_overrides"})


class InferConfig(Section):
    engine: Annotated[str, UNKEYED, USER_CODE] = "auto"
    """`auto` (vLLM where it can run), `vllm`, `transformers`, `openai` (not for the loop), or your own class."""
    shards: Annotated[Count, UNKEYED] = "auto"
    """Inference workers. `auto` is one per GPU, or one on a CPU."""
    chunk_size: Annotated[PositiveInt, UNKEYED] = 16
    """Samples in a chunk, the unit that a shard claims and publishes. In a large stage, chunks grow up to 1,024."""
    batch_size: Annotated[PositiveInt, UNKEYED] = 64
    """Completions that the transformers engine decodes at once, in training too."""
    vllm: Annotated[dict[str, Any], UNKEYED] = Field({})
    """Arguments for vLLM's `LLM`. Training uses them too, except those of parallelism and quantization, and
    `gpu_memory_utilization`."""
    server: Annotated[InferenceServerConfig, UNKEYED] = InferenceServerConfig()
    python: Annotated[str | None, UNKEYED, PROGRAM] = None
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
