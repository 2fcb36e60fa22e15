"""Settings that say where and with what the work is done."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from filterloop.config.section import UNKEYED, Section

Count = Literal["auto"] | PositiveInt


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


class ComputeConfig(Section):
    launcher: Literal["local"] = "local"
    """Where workers run."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if a GPU is visible."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type that models compute in. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    processes: Count = "auto"
    """Training processes. `auto` is one per GPU, or one on a CPU."""
    strategy: Literal["auto", "ddp"] = "auto"
    """How processes share the training."""

    @field_validator("strategy", mode="before")
    @classmethod
    def _is_available(cls, strategy: object) -> object:
        if strategy in ("zero2", "zero3", "fsdp2"):
            raise ValueError(f"{strategy} is not available yet; use ddp, with train.lora if the model does not fit")
        return strategy
