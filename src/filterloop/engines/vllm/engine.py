"""Generation with vLLM, inside the worker's own process."""

import dataclasses
import inspect
import json
import os
import time
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from filterloop import heartbeat
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Completion, Request
from filterloop.engines.vllm.arguments import engine_arguments, sampling_arguments
from filterloop.engines.vllm.weights import Weights
from filterloop.errors import StageFailed
from filterloop.models.loading import release_cached_memory
from filterloop.records.jobs import RolloutJob

# In-process, new weights can be copied straight in, and vLLM opens no port.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
# The processes of a parallel shard must not be forked from one that has threads.
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

from vllm import LLM, EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from filterloop.engines.vllm.plugin import loading_weights_from

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Each request holds its pixels until it is done. This is about 90 videos at the default budget, in 3 GB.
_PIXELS_IN_FLIGHT = 512 << 20


class VllmEngine:
    def __init__(
        self, job: RolloutJob, codec: PromptCodec, weights: Path | None = None, adapter: Path | None = None
    ) -> None:
        """A trainer names no folder of `weights`, since it sends its own. vLLM applies an `adapter` unmerged."""
        self._codec = codec
        self._runtime = job.runtime
        self.gives_logprobs = True
        self._lora = LoRARequest("candidate", 1, str(adapter)) if adapter else None
        arguments = engine_arguments(job, _known_arguments())
        if weights and str(weights) != arguments["model"]:
            arguments = loading_weights_from(str(weights), arguments)
        if adapter:
            rank = json.loads((adapter / "adapter_config.json").read_bytes())["r"]
            arguments |= {"enable_lora": True, "max_lora_rank": next((n for n in _LORA_RANKS if n >= rank), rank)}
        began = time.monotonic()
        self._llm = LLM(**arguments)
        print(f"vLLM loaded the model and warmed up in {time.monotonic() - began:.2f} s.")
        if arguments["distributed_executor_backend"] in ("uni", "external_launcher"):
            self._llm.apply_model(_keep_compiling_to_itself)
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

    def unused_adapter_modules(self) -> set[str]:
        if not self._lora:
            return set()
        self._llm.llm_engine.add_lora(self._lora)
        # Under pipeline parallelism each worker has only some of the layers.
        return set.intersection(*map(set, self._llm.collective_rpc("unused_adapter_modules", args=(1,))))

    def sleep(self) -> None:
        """Free the memory of the weights and the KV cache, whose contents are lost."""
        self._llm.sleep(level=2)

    def wake(self, weights: Weights) -> None:
        release_cached_memory(self._runtime)
        self._llm.wake_up(tags=["weights"])
        # A plain `load_weights` would skip what follows a load, such as rearranging experts for their kernel.
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        # The cache comes last, since the copy needs some of its room.
        release_cached_memory(self._runtime)
        self._llm.wake_up(tags=["kv_cache"])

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
        arguments = sampling_arguments(request, self._codec, logprobs=self.gives_logprobs)
        return SamplingParams(**arguments, output_kind=RequestOutputKind.FINAL_ONLY)


def _keep_compiling_to_itself(model: torch.nn.Module) -> None:
    """To compile a model of transformers', vLLM replaces `__call__` on its class.

    Our own models of that class would then fail, or skip their hooks. They get torch's `__call__` back.
    """
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and "do_not_compile" in vars(module):
            _replace_call_for_others(type(module), set(model.modules()))


def _replace_call_for_others(kind: Any, vllms_modules: set[torch.nn.Module]) -> None:
    compiled = kind.__call__

    def call(module: torch.nn.Module, *arguments: object, **options: object) -> object:
        return (compiled if module in vllms_modules else torch.nn.Module.__call__)(module, *arguments, **options)

    kind.__call__ = call


def _completion(output: Any) -> Completion:
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM gave up on a completion: {output.finish_reason}")
    tokens = list(output.token_ids)
    if output.logprobs is None:
        return Completion(tokens)
    logprobs = [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)]
    return Completion.with_logprobs(tokens, logprobs)


def _known_arguments() -> set[str]:
    own = inspect.signature(LLM).parameters.keys() - {"kwargs"}
    return own | {field.name for field in dataclasses.fields(EngineArgs)}
