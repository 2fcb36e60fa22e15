"""Generation with vLLM, inside the worker's own process."""

import dataclasses
import inspect
import json
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from filterloop import heartbeat
from filterloop.data.prompts import PromptCodec
from filterloop.engines.protocol import Completion, Request
from filterloop.engines.vllm_arguments import engine_arguments, sampling_arguments
from filterloop.errors import BadInput, StageFailed
from filterloop.media.models import VISION_SIDE
from filterloop.records.jobs import LearningJob, RolloutJob

# In-process, new weights can be copied straight in, and vLLM opens no port.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
# The processes of a parallel shard must not be forked from one that has threads.
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

from vllm import LLM, EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Each request holds its pixels until it is done. This is about 90 videos at the default budget, in 3 GB.
_PIXELS_IN_FLIGHT = 512 << 20


class VllmEngine:
    def __init__(self, job: RolloutJob, codec: PromptCodec) -> None:
        self._codec = codec
        self._wants_logprobs = isinstance(job, LearningJob)
        # The trainer sends weights with its adapter merged in, so only inference loads one.
        adapter = None if isinstance(job, LearningJob) else job.checkpoint.adapter
        self._lora = LoRARequest("candidate", 1, str(adapter)) if adapter else None
        arguments = engine_arguments(job, _known_arguments())
        if adapter:
            _require_language_adapter(adapter)
            rank = json.loads((adapter / "adapter_config.json").read_bytes())["r"]
            arguments |= {"enable_lora": True, "max_lora_rank": next((n for n in _LORA_RANKS if n >= rank), rank)}
        began = time.monotonic()
        self._llm = LLM(**arguments)
        print(f"vLLM loaded the model and warmed up in {time.monotonic() - began:.2f} s.")
        self._room = 2 * self._llm.llm_engine.vllm_config.scheduler_config.max_num_seqs
        self._names = map(str, count())

    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Completion]]]:
        engine = self._llm.llm_engine
        waiting = iter(requests)
        running: dict[str, Request] = {}
        while True:
            while self._has_room(running.values()) and (request := next(waiting, None)):
                name = next(self._names)
                engine.add_request(name, self._prompt(request), self._parameters(request), lora_request=self._lora)
                running[name] = request
            if not running:
                return
            heartbeat.beat()
            for output in engine.step():
                if output.finished:
                    in_order = sorted(output.outputs, key=lambda completion: completion.index)
                    request, completions = running.pop(output.request_id), list(map(_completion, in_order))
                    yield request.id, completions if request.sampling.temperature else completions * len(request.seeds)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._llm.apply_model(lambda model: model.load_weights(weights))
        # Cached keys, values and picture embeddings were computed with the old weights.
        if self._codec.vision:
            self._llm.llm_engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM did not clear its prefix cache after new weights were loaded")

    def _has_room(self, running: Collection[Request]) -> bool:
        pixels = sum(shown.view.pixels for request in running for shown in request.media)
        return sum(len(request.seeds) for request in running) < self._room and pixels < _PIXELS_IN_FLIGHT

    def _prompt(self, request: Request) -> Any:
        if not (request.media and (vision := self._codec.vision)):
            return {"prompt_token_ids": request.prompt}
        [processed] = self._llm.llm_engine.renderer.render_cmpl([vision.vllm_prompt(request.prompt, request.media)])
        if (theirs := processed["prompt_token_ids"]) != request.prompt:
            raise StageFailed(
                f"vLLM makes other tokens of {request.media[0].medium.location} than the trainer does ({len(theirs)} "
                f"against {len(request.prompt)}). Check infer.vllm, or set infer.engine to transformers."
            )
        vision.correct_vllm_input(processed, request.media)
        return processed

    def _parameters(self, request: Request) -> Any:
        arguments = sampling_arguments(request, self._codec, logprobs=self._wants_logprobs)
        return SamplingParams(**arguments, output_kind=RequestOutputKind.FINAL_ONLY)


def _require_language_adapter(adapter: Path) -> None:
    for file in adapter.glob("*.safetensors"):
        with safe_open(file, "pt") as weights:
            if any(re.fullmatch(VISION_SIDE, name) for name in weights.keys()):  # noqa: SIM118
                raise BadInput(
                    f"{adapter} adapts the vision tower, which vLLM would ignore. Set infer.engine to transformers."
                )


def _completion(output: Any) -> Completion:
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM gave up on a completion: {output.finish_reason}")
    tokens = list(output.token_ids)
    if output.logprobs is None:
        return Completion(tokens)
    return Completion(tokens, [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)])


def _known_arguments() -> set[str]:
    own = inspect.signature(LLM).parameters.keys() - {"kwargs"}
    return own | {field.name for field in dataclasses.fields(EngineArgs)}
