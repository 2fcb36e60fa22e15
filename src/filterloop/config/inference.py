"""Settings of inference."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from filterloop.config.compute import Count
from filterloop.config.section import UNKEYED, Section


class InferConfig(Section):
    engine: Annotated[str, UNKEYED] = "auto"
    """`auto` (vLLM where it can run), `vllm`, `transformers`, or your own class."""
    shards: Annotated[Count, UNKEYED] = "auto"
    """Inference workers. `auto` is one per GPU, or one on a CPU."""
    chunk_size: Annotated[PositiveInt, UNKEYED] = 16
    """Samples in a chunk, the unit that a shard claims and publishes."""
    batch_size: Annotated[PositiveInt, UNKEYED] = 64
    """Completions that the transformers engine decodes at once, in training too."""
    vllm: Annotated[dict[str, Any], UNKEYED] = Field({})
    """Arguments for vLLM's `LLM`, in training too."""
    python: Annotated[str | None, UNKEYED] = None
    """The interpreter for inference. Unset: this one."""
