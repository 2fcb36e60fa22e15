"""Starting vLLM on a checkpoint, and seeing that it computes what transformers does."""

import gc
import json
import shutil
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from filterloop import heartbeat
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Request
from filterloop.engines.vllm.agreement import Agreement, probe_prompt
from filterloop.engines.vllm.engine import VllmEngine
from filterloop.engines.vllm.weights import checkpoint_weights, write_weights
from filterloop.models.loading import (
    Model,
    adapts_tied_ends,
    device_of,
    is_quantized,
    language_model_class,
    load_adapter,
    load_weights,
    release_cached_memory,
    require_weights,
)
from filterloop.records.jobs import InferJob
from filterloop.records.rollouts import Sampling


def start_vllm(job: InferJob, codec: PromptCodec) -> VllmEngine:
    checkpoint = job.checkpoint
    agreement = Agreement.of(job)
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
    """Return transformers' log-probabilities after each of the prompt's tokens, if it can run the checkpoint."""
    device, checkpoint = device_of(job.runtime), job.checkpoint
    # For quantized weights transformers needs a library for each method, or fetches a kernel from the Hub and runs it.
    if is_quantized(checkpoint.model) or not _transformers_class(job):
        print("vLLM is not compared with transformers, which cannot run this checkpoint by itself.")
        return None
    model = _load(job, device_map=None if device.type == "cpu" else "auto")
    heartbeat.beat()
    logits: Tensor = model(input_ids=torch.tensor([prompt], device=model.device), use_cache=False).logits[0]
    return logits.float().log_softmax(-1).cpu()


def _transformers_class(job: InferJob) -> Any:
    """Return None for an architecture that only vLLM has. Some, such as Mistral 3, count only as vision models."""
    settings, _ = PreTrainedConfig.get_config_dict(job.checkpoint.model)
    kind = settings.get("model_type")
    has_own_code = job.config.trust_remote_code and "AutoModelForCausalLM" in settings.get("auto_map", ())
    if kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or has_own_code:
        return language_model_class(job.checkpoint.model)
    return AutoModelForImageTextToText if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else None


def _load(job: InferJob, **options: Any) -> Model:
    folder, adapter, trusts = job.checkpoint.model, job.checkpoint.adapter, job.config.trust_remote_code
    model, missing = load_weights(_transformers_class(job), folder, job.runtime.dtype, trusts, **options)
    require_weights(folder, missing)
    return load_adapter(model, adapter) if adapter else model


def _gap(engine: VllmEngine, prompt: list[int], expected: Tensor) -> float:
    """Return the mean gap on vLLM's likeliest token after each prefix. `prompt_logprobs` would fail with an adapter."""
    greedy = Sampling(temperature=0, top_p=1, top_k=0, max_tokens=1)
    requests = (Request(last, prompt[: last + 1], [0], greedy) for last in range(len(prompt)))
    return fmean(
        abs(float(expected[last, token]) - logprob)
        for last, completions in engine.generate(requests)
        for completion in completions
        for token, logprob in zip(completion.token_ids, completion.logprobs or (), strict=True)
    )


def _merge_once(job: InferJob) -> Path | None:
    """Return the folder of merged weights that a stage's shards share, or None if vLLM must apply the adapter."""
    assert job.checkpoint.adapter
    # Quantization would round most of the adapter away.
    if is_quantized(job.checkpoint.model) or job.config.infer.quantizes or not _transformers_class(job):
        return None
    folder = job.queue.with_name("merged-weights")
    lock = FileLock(folder.with_suffix(".lock"))
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(timeout=5)
        heartbeat.beat()
    try:
        if not (done := folder / "complete").exists():
            model = _load(job)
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
