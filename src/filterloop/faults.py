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
_VLLM_LACKS_CACHE = (
    "no available memory for the cache blocks",
    "larger than the available kv cache memory",
    "exceeds available mamba cache blocks",
)
# The second sign comes from vLLM's allocator, when it wakes.
_VLLM_LACKS_ITS_SHARE = ("less than desired gpu memory utilization", "cumem_allocator.cpp")
_HOST_SIGNS = ("can't allocate memory", "cannot allocate memory")
_MEMORY_SIGNS = ("out of memory", "memoryerror", *_HOST_SIGNS, *_VLLM_LACKS_CACHE, _VLLM_LACKS_ITS_SHARE[0])
_PASSING_TYPES = {"ConnectionError", "TimeoutError", "DistError", "AcceleratorError"}
_KEEPS_THE_WORK = "`filterloop resume --set KEY=VALUE` then keeps the work done."
_TRAINING_JOBS = ("train", "trial", "fit")


def is_disk_full(error: BaseException) -> bool:
    return _shows(error, _DISK_FULL_SIGNS)


def is_out_of_memory(error: BaseException) -> bool:
    return _shows(error, _MEMORY_SIGNS)


def is_retryable(error: BaseException) -> bool:
    """Whether a retry may help, because a network, another rank or a device is at fault."""
    by_type = any(kind.__name__ in _PASSING_TYPES for cause in _causes(error) for kind in type(cause).__mro__)
    return by_type or _shows(error, ("connection closed by peer", "connection reset by peer", "timed out waiting"))


def memory_advice(job_kind: str, error: BaseException, *, on_cpu: bool) -> str:
    """Return advice that starts with a space. vLLM's share can be too small or too large, and its errors say which."""
    share = "infer.vllm.gpu_memory_utilization" if job_kind == "infer" else "train.vllm_memory_share"
    if _shows(error, _VLLM_LACKS_CACHE):
        share = "VLLM_CPU_KVCACHE_SPACE in compute.env" if on_cpu else share
        advice = (
            f"vLLM's share is too small for its cache. Raise {share}, or lower infer.vllm.max_num_seqs or "
            "prompt.max_completion_tokens."
        )
    elif _shows(error, _VLLM_LACKS_ITS_SHARE):
        advice = f"vLLM's share is more than is free. Lower {share}, or end any other program that uses the device."
    elif on_cpu or _shows(error, _HOST_SIGNS) or any(type(cause) is MemoryError for cause in _causes(error)):
        return host_memory_advice(job_kind, on_cpu=on_cpu)
    elif job_kind == "infer":
        advice = f"Lower infer.batch_size (transformers), or infer.vllm.max_num_seqs or {share} (vLLM)."
    elif job_kind in _TRAINING_JOBS:
        advice = "Lower train.micro_batch_tokens, or set compute.strategy to fsdp2, with compute.offload if need be."
        if job_kind != "fit":
            advice += f" If it was generating, lower infer.batch_size (transformers) or {share} (vLLM) instead."
    else:
        return ""
    return f" {advice} {_KEEPS_THE_WORK}"


def host_memory_advice(job_kind: str, *, on_cpu: bool) -> str:
    """Return advice that starts with a space. With an accelerator, smaller batches would not help and offload harms."""
    if job_kind not in (*_TRAINING_JOBS, "infer"):
        return ""
    processes = "infer.shards" if job_kind == "infer" else "compute.processes"
    if on_cpu:
        batches = {"fit": "train.micro_batch_tokens", "infer": "infer.batch_size"}
        own = batches.get(job_kind, "train.micro_batch_tokens (in the update), infer.batch_size (in generation)")
        return f" Lower {own} or {processes}. {_KEEPS_THE_WORK}"
    offload = "" if job_kind == "infer" else ", turn compute.offload off"
    return (
        f" To need less of the host's memory, lower {processes}{offload}, or under SLURM ask for more with "
        f"compute.sbatch.mem. {_KEEPS_THE_WORK}"
    )


def _shows(error: BaseException, signs: tuple[str, ...]) -> bool:
    return any(sign in f"{type(cause).__name__} {cause}".lower() for cause in _causes(error) for sign in signs)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
