"""Starting vLLM on a checkpoint, and seeing that it computes what transformers does."""

import gc
import json
import shutil
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from filterloop import heartbeat
from filterloop.data.prompts import PromptCodec
from filterloop.engines.agreement import Agreement, probe_prompt
from filterloop.engines.models import (
    Model,
    adapts_tied_ends,
    device_of,
    is_quantized,
    load_adapter,
    load_base,
    release_cached_memory,
)
from filterloop.engines.protocol import Request
from filterloop.engines.vllm_engine import VllmEngine
from filterloop.engines.vllm_weights import checkpoint_weights, write_weights
from filterloop.errors import BadInput
from filterloop.records.jobs import InferJob
from filterloop.records.rollouts import Sampling


def start_vllm(job: InferJob, codec: PromptCodec) -> VllmEngine:
    checkpoint = job.checkpoint
    agreement = Agreement.of(job, is_quantized=is_quantized(checkpoint.model))
    # transformers goes first, while the devices are free.
    prompt = probe_prompt(job, codec)
    expected = _next_token_logprobs(job, prompt)
    merged = _merge_once(job) if checkpoint.adapter else None
    gc.collect()
    release_cached_memory(job.runtime)
    engine = VllmEngine(job, codec, merged or checkpoint.model, adapter=None if merged else checkpoint.adapter)
    if unused := engine.unused_adapter_modules():
        raise agreement.failure(f"it would ignore {len(unused)} of the adapter's modules, such as {min(unused)}")
    if expected is not None:
        gap = _gap(engine, prompt, expected)
        print(f"On a probe, vLLM's log-probabilities differ from transformers' by {gap:.2g}.")
        agreement.require(gap, "on a probe")
    engine.gives_logprobs = False
    return engine


@torch.no_grad()
def _next_token_logprobs(job: InferJob, prompt: list[int]) -> Tensor | None:
    """transformers', after each of the prompt's tokens."""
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
    logits: Tensor = model(input_ids=torch.tensor([prompt], device=model.device), use_cache=False).logits[0]
    return logits.float().log_softmax(-1).cpu()


def _gap(engine: VllmEngine, prompt: list[int], expected: Tensor) -> float:
    """Over vLLM's likeliest token after each prefix. Its `prompt_logprobs` would fail with an adapter."""
    greedy = Sampling(temperature=0, top_p=1, top_k=0, max_tokens=1)
    requests = (Request(last, prompt[: last + 1], [0], greedy) for last in range(len(prompt)))
    return fmean(
        abs(float(expected[last, token]) - logprob)
        for last, completions in engine.generate(requests)
        for completion in completions
        for token, logprob in zip(completion.token_ids, completion.logprobs or (), strict=True)
    )


def _merge_once(job: InferJob) -> Path | None:
    """The folder of the merged weights, which a stage's shards share. None where vLLM must apply the adapter itself."""
    assert job.checkpoint.adapter
    # Quantization would round most of the adapter away.
    if is_quantized(job.checkpoint.model) or job.config.infer.quantizes:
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
