"""What vLLM is started with, and what it is told for each request. None of it needs vLLM installed."""

import math
from collections.abc import Set
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from filterloop.config.secrets import with_secrets
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.device_memory import device_memory, device_properties, min_over_ranks, plan_for_devices
from filterloop.engines.protocol import Request
from filterloop.errors import BadInput, StageFailed, did_you_mean
from filterloop.media.models import family_of
from filterloop.memory.cures import gib
from filterloop.memory.plan import USABLE_SHARE, MemoryPlan
from filterloop.memory.vllm_budget import fixed_share, vllm_needs
from filterloop.memory.workloads import UnknownShape
from filterloop.records.jobs import LearningJob, RolloutJob

# This is vLLM's share in training. Its CPU build takes it as a share of the host's memory.
_SHARE_WITHOUT_A_PLAN = 0.3
_SET_ELSEWHERE = {
    "model": "Each stage loads its own checkpoint; set `model`.",
    "tokenizer": "The tokenizer is always that of `model`.",
    "dtype": "Set compute.dtype.",
    "generation_config": "Sampling is set under `train`, `score` and `select`.",
}
# Saving a model may change these in its config, and none of them changes what vLLM computes.
_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


def engine_arguments(job: RolloutJob, known: Set[str]) -> dict[str, Any]:
    """`known` is the arguments that the installed vLLM has."""
    config, required = job.config, _required_arguments(job)
    for name, value in config.infer.vllm.items():
        if name not in known:
            raise BadInput(f"infer.vllm: vLLM has no argument {name!r}. {did_you_mean(name, known)}")
        if value != required.get(name, value):
            advice = _SET_ELSEWHERE.get(name, "")
            print(f"infer.vllm.{name} has no effect: vLLM must run with {required[name]!r}. {advice}".strip())
    defaults = {
        "max_model_len": job.longest_sequence,
        "enable_prefix_caching": True,
        "enforce_eager": job.runtime.device == "cpu",
        **memory_arguments(job),
    }
    own = _in_training(job, known) if isinstance(job, LearningJob) else _in_inference(job)
    return defaults | with_secrets(own) | required


def sampling_arguments(request: Request, codec: PromptCodec, *, logprobs: bool) -> dict[str, Any]:
    return {
        # vLLM refuses several greedy completions, which would be the same.
        "n": len(request.seeds) if request.sampling.temperature else 1,
        # vLLM counts up from this seed. Seeds are hashes, so no other request's is near.
        "seed": request.seeds[0],
        **request.sampling.model_dump(),
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,
        "stop_token_ids": sorted(codec.end_tokens),
        "stop": codec.stop_strings,
        "detokenize": bool(codec.stop_strings),
        # Stop strings are looked for in this text.
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0 if logprobs else None,
    }


def memory_arguments(job: RolloutJob) -> dict[str, Any]:
    """Return vLLM's memory limits. Call this just before it starts, with all other models loaded, on every rank."""
    if job.runtime.device == "cpu":
        return _without_a_plan(job)
    try:
        plan = plan_for_devices(job)
    except UnknownShape as error:
        print(f"vLLM's memory is not planned, because {error}.")
        return _without_a_plan(job)
    needs, total = vllm_needs(plan.work), device_properties(job.runtime).total_memory
    share = fixed_share(plan.work) or _share_of_what_is_free(job, plan, needs.least)
    # Beside the trainer, vLLM gives every rank the cache of the one that has least.
    sequences = needs.sequences_in(min_over_ranks(job, share * total))
    print(f"vLLM gets {share:g} of the device's {gib(total)}, which suits {sequences} sequences at once.")
    return {"gpu_memory_utilization": share, "max_num_seqs": sequences}


def _without_a_plan(job: RolloutJob) -> dict[str, Any]:
    if not isinstance(job, LearningJob):
        return {}
    share = job.config.train.vllm_memory_share
    return {"gpu_memory_utilization": _SHARE_WITHOUT_A_PLAN if share == "auto" else share}


def _share_of_what_is_free(job: RolloutJob, plan: MemoryPlan, least: float) -> float:
    """Return the plan's share, unless less is free than it expects. Another program may be using the device."""
    assert plan.vllm
    memory, parts = device_memory(job.runtime), plan.phases["generation"]
    # Adam's state does not exist yet, but will when vLLM wakes.
    tensors = sum(size for part, size in parts.items() if part not in ("vllm", "overhead"))
    available = memory.free - max(tensors - memory.allocated, parts["activations"])
    if available < least:
        raise StageFailed(
            f"vLLM needs {gib(least)}, and only {gib(max(0, available))} of the device's {gib(memory.total)} are left "
            f"for it. This worker's models hold {gib(memory.allocated)}, and {gib(memory.free)} are free. End any "
            "other program that uses the device, or see what `filterloop check` advises."
        )
    spare = math.floor(100 * (available / memory.total - (1 - USABLE_SHARE))) / 100
    return max(min(plan.vllm.share, spare), math.ceil(1000 * least / memory.total) / 1000)


def _in_inference(job: RolloutJob) -> dict[str, Any]:
    # `mp` keeps a shard on its host, and its processes meet in a file, so shards cannot collide on a port.
    executor = "mp" if job.config.devices_per_vllm_shard > 1 else "uni"
    parallelism = {"tensor_parallel_size": job.config.tensor_parallel, "distributed_executor_backend": executor}
    return parallelism | job.config.infer.vllm


def _in_training(job: LearningJob, known: Set[str]) -> dict[str, Any]:
    arguments = job.config.infer.vllm_in_training | {
        # vLLM's CPU build takes the calls to sleep and wake, but has no such mode.
        "enable_sleep_mode": job.runtime.device != "cpu",
        "distributed_executor_backend": "external_launcher" if torch.distributed.is_initialized() else "uni",
    }
    if "enable_extensible_kv_cache" in known:
        # It would cap the allocator that the trainer shares.
        arguments["enable_extensible_kv_cache"] = False
    return arguments


def _required_arguments(job: RolloutJob) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model": str(_folder_of_the_config(job)),
        "tokenizer": str(job.tokenizer),
        "dtype": job.runtime.dtype,
        "trust_remote_code": job.config.trust_remote_code,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "worker_extension_cls": "filterloop.engines.vllm.plugin.WorkerExtension",
    }
    if family_of(job.tokenizer):
        arguments["limit_mm_per_prompt"] = {"image": 0, "video": 0} | job.media.most
        # vLLM's cache of processed media would take gigabytes, and would hand us nothing to check.
        arguments["mm_processor_cache_gb"] = 0
        # On the device vLLM normalises a video by the image processor's figures, which the trainer does not.
        arguments["mm_device_do_normalize"] = False
    else:
        # A multimodal model that is given only text, such as Qwen3.5, then needs neither its tower nor its processor.
        arguments["language_model_only"] = True
    return arguments


def _folder_of_the_config(job: RolloutJob) -> Path:
    """Prefer the starting model's folder if the architecture is the same: vLLM compiles again for each new path."""

    def architecture(folder: Path) -> dict[str, Any]:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=job.config.trust_remote_code)
        settings = config.get_text_config().to_dict() | {"tied": getattr(config, "tie_word_embeddings", None)}
        return {name: value for name, value in settings.items() if name not in _INCIDENTAL}

    start, own = job.tokenizer, job.checkpoint.model
    return start if start == own or architecture(start) == architecture(own) else own
