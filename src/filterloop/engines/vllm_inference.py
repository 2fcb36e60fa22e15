"""Starting vLLM on a checkpoint, and seeing that it computes what transformers does."""

import gc
import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from filterloop import heartbeat
from filterloop.config.inference import VLLM_QUANTIZATION
from filterloop.data.prompts import PromptCodec
from filterloop.engines.agreement import PROBE_ROLLOUTS, Agreement, probe_prompt
from filterloop.engines.models import (
    Model,
    adapts_tied_ends,
    device_of,
    is_quantized,
    load_adapter,
    load_base,
    release_cached_memory,
)
from filterloop.engines.vllm_engine import VllmEngine
from filterloop.engines.vllm_weights import checkpoint_weights, write_weights
from filterloop.errors import BadInput
from filterloop.records.jobs import InferJob


@dataclass(frozen=True)
class _Probe:
    prompt: list[int]
    completions: list[list[int]]
    logprobs: Tensor


def start_vllm(job: InferJob, codec: PromptCodec) -> VllmEngine:
    checkpoint = job.checkpoint
    agreement = Agreement.of(job, is_quantized=is_quantized(checkpoint.model))
    # transformers goes first, while the devices are free.
    probe = _sample_probe(job, codec)
    merged = _merge_once(job) if checkpoint.adapter else None
    gc.collect()
    release_cached_memory(job.runtime)
    engine = VllmEngine(job, codec, merged or checkpoint.model, adapter=None if merged else checkpoint.adapter)
    if unused := engine.unused_adapter_modules():
        raise agreement.failure(f"it would ignore {len(unused)} of the adapter's modules, such as {min(unused)}")
    if probe:
        gap = float((engine.logprobs(probe.prompt, probe.completions) - probe.logprobs).abs().mean())
        print(f"On a probe, vLLM's log-probabilities differ from transformers' by {gap:.2g}.")
        agreement.require(gap, "on a probe")
    return engine


def _sample_probe(job: InferJob, codec: PromptCodec) -> _Probe | None:
    device, checkpoint = device_of(job.runtime), job.checkpoint
    try:
        model = load_base(job, checkpoint, job.runtime.dtype, device_map=None if device.type == "cpu" else "auto")
    except BadInput as refusal:
        # vLLM has kernels for most kinds of quantization, while transformers needs a library for each.
        if not is_quantized(checkpoint.model):
            raise
        print(f"vLLM is not compared with transformers, which cannot run this quantized model. {refusal}")
        return None
    model = load_adapter(model, checkpoint.adapter) if checkpoint.adapter else model
    heartbeat.beat()
    prompt, length = probe_prompt(job, codec)
    prompts = torch.tensor([prompt] * PROBE_ROLLOUTS, device=model.device)
    torch.manual_seed(0)
    sampled = model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        **{"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_beams": 1},
        max_new_tokens=length,
        suppress_tokens=sorted(codec.end_tokens),
        # Some checkpoints ask for a cache with which transformers compiles the model.
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    completions = sampled.sequences[:, len(prompt) :].cpu()
    logprobs = torch.stack(sampled.logits, 1).float().cpu().log_softmax(-1).gather(-1, completions[..., None])
    return _Probe(prompt, completions.tolist(), logprobs[..., 0])


def _merge_once(job: InferJob) -> Path | None:
    """The folder of the merged weights, which a stage's shards share. None where vLLM must apply the adapter itself."""
    assert job.checkpoint.adapter
    # Quantization would round most of the adapter away.
    if is_quantized(job.checkpoint.model) or job.config.infer.vllm.keys() & VLLM_QUANTIZATION:
        return None
    folder = job.queue.with_name("merged-weights")
    lock = FileLock(folder.with_suffix(".lock"))
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(timeout=5)
        heartbeat.beat()
    try:
        if not (done := folder / "complete").exists():
            model = load_adapter(load_base(job, job.checkpoint, job.runtime.dtype), job.checkpoint.adapter)
            if not _can_be_merged(model, job.checkpoint.adapter):
                return None
            device = device_of(job.runtime)
            shutil.rmtree(folder, ignore_errors=True)
            write_weights(checkpoint_weights(model, lambda weight: weight.to(device), job.runtime.dtype), folder)
            done.touch()
    finally:
        lock.release()
    return folder


def _can_be_merged(model: Model, adapter: Path) -> bool:
    settings = json.loads((adapter / "adapter_config.json").read_bytes())
    return not (adapts_tied_ends(model.get_base_model()) or settings.get("modules_to_save"))
