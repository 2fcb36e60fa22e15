"""Telling kinds of fault apart. Our libraries each raise their own type for them, so it is mostly done by message."""

import errno
from collections.abc import Iterator

# A worker on a full disk cannot write down why it failed.
DISK_FULL_STATUS = errno.ENOSPC
DISK_FULL = (
    "The disk is full. Nothing half written was published. Make room (`filterloop gc` shows what can go), "
    "then `filterloop resume`."
)

_DISK_FULL_SIGNS = ("no space left on device", "disk quota exceeded", "database or disk is full")
_MEMORY_SIGNS = (
    "out of memory",
    "memoryerror",
    "can't allocate memory",
    "cannot allocate memory",
    "no available memory for the cache blocks",
    "less than desired gpu memory utilization",
    "larger than the available kv cache memory",
)
_PASSING_TYPES = {"ConnectionError", "TimeoutError", "DistError", "AcceleratorError"}
_SETTINGS_THAT_TAKE_MEMORY = {
    "train": "train.micro_batch_tokens (in the update), infer.batch_size or train.vllm_memory_share (in generation)",
    "fit": "train.micro_batch_tokens",
    "infer": "infer.batch_size (transformers), infer.vllm.max_num_seqs or infer.vllm.gpu_memory_utilization (vLLM), "
    "or on a CPU infer.shards",
}


def is_disk_full(error: BaseException) -> bool:
    return _shows(error, _DISK_FULL_SIGNS)


def is_out_of_memory(error: BaseException) -> bool:
    return _shows(error, _MEMORY_SIGNS)


def may_pass(error: BaseException) -> bool:
    """Whether a network, another rank or a device is at fault."""
    by_type = any(kind.__name__ in _PASSING_TYPES for cause in _causes(error) for kind in type(cause).__mro__)
    return by_type or _shows(error, ("connection closed by peer", "connection reset by peer", "timed out waiting"))


def memory_advice(job_kind: str) -> str:
    settings = _SETTINGS_THAT_TAKE_MEMORY.get("train" if job_kind == "trial" else job_kind)
    sharding = ", or see compute.strategy and compute.offload" * (job_kind in ("train", "trial", "fit"))
    return (
        f" Lower {settings}{sharding}. `filterloop resume --set KEY=VALUE` then keeps the work done."
        if settings
        else ""
    )


def _shows(error: BaseException, signs: tuple[str, ...]) -> bool:
    return any(sign in f"{type(cause).__name__} {cause}".lower() for cause in _causes(error) for sign in signs)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
