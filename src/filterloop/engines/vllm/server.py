"""Training with a running vLLM server: seeing that it is fit, and taking rollouts that bear the weights' label."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from http import HTTPStatus
from typing import Any

from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Completion, Request
from filterloop.engines.server_media import image_urls, require_no_video
from filterloop.engines.vllm.arguments import sampling_arguments
from filterloop.errors import BadInput, RetryableError
from filterloop.records.jobs import LearningJob
from filterloop.server_client import Refused, ServerClient, Unavailable


class VllmServerEngine:
    def __init__(self, job: LearningJob, codec: PromptCodec) -> None:
        require_no_video(job)
        settings = job.config.train.server
        assert settings.url
        self.client = ServerClient(settings.url.removesuffix("/v1"), settings)
        self.weights_label: str | None = None
        self.adapter: str | None = None
        """The name of an adapter that the server is to apply."""
        self._job = job
        self._codec = codec

    def require_fit_server(self) -> dict[str, Any]:
        """Return what the server says of itself."""
        try:
            info: dict[str, Any] = self.client.get("/server_info?config_format=json")
        except Refused as refusal:
            raise self._explained(refusal, "VLLM_SERVER_DEV_MODE=1") from None
        except Unavailable as failure:
            if failure.status != HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            advice = "To answer, vLLM lists its packages. Install pip in its environment, or put uv on its PATH."
            raise RetryableError(f"{failure}\n{advice}") from None
        served = info["vllm_config"]["model_config"]
        dtype, length = self._job.runtime.dtype, self._job.longest_sequence
        needs = {
            "with --logprobs-mode processed_logprobs": served["logprobs_mode"] == "processed_logprobs",
            f"with --dtype {dtype}": served["dtype"].removeprefix("torch.") == dtype,
            f"with --max-model-len {length} or more": served["max_model_len"] >= length,
            "without quantization": not served["quantization"],
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise BadInput(f"train.server: start the server at {self.client.url} {', and '.join(unmet)}.")
        return info

    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Completion]]]:
        return self.client.concurrently(map(self._asking, requests))

    def _asking(self, request: Request) -> Callable[[], tuple[int, list[Completion]]]:
        return partial(self._answer, request, self._prompt(request))

    def _prompt(self, request: Request) -> dict[str, Any]:
        if not (request.media and (vision := self._codec.vision)):
            return {"token_ids": request.prompt}
        parts = [{"type": "image_url", "url": url} for url in image_urls(self._codec, request.media)]
        return {"token_ids": vision.collapsed(request.prompt, request.media), "content_parts": parts}

    def _answer(self, request: Request, prompt: dict[str, Any]) -> tuple[int, list[Completion]]:
        sampling = sampling_arguments(request, self._codec, logprobs=True)
        body = prompt | {"sampling_params": sampling, "return_token_ids": True, "model": self.adapter}
        try:
            answer = self.client.post("/inference/v1/generate", body)
        except Refused as refusal:
            if self.adapter and self.adapter in str(refusal):
                raise self._lost_the_weights() from None
            raise self._explained(refusal, "--enable-scale-out") from None
        if request.media and (vision := self._codec.vision) and answer["prompt_token_ids"] != request.prompt:
            raise BadInput(
                f"The server makes other tokens of {request.media[0].medium.label} than the trainer does "
                f"({len(answer['prompt_token_ids'])} against {len(request.prompt)}). Start it with "
                f"--mm-processor-kwargs '{json.dumps(vision.processor_arguments(request.media))}'."
            )
        completions = list(map(self._completion, sorted(answer["choices"], key=lambda choice: choice["index"])))
        return request.id, completions if request.sampling.temperature else completions * len(request.seeds)

    def _completion(self, choice: dict[str, Any]) -> Completion:
        if choice["finish_reason"] not in ("stop", "length"):
            raise RetryableError(f"{self.client.url} gave up on a completion: {choice['finish_reason']}.")
        if {span["version"] for span in choice.get("weight_versions") or ()} != {self.weights_label}:
            raise self._lost_the_weights()
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        return Completion.with_logprobs(choice["token_ids"], logprobs)

    def _lost_the_weights(self) -> RetryableError:
        return RetryableError(
            f"{self.client.url} no longer has the trainer's weights. It was restarted, or another client sent it "
            "weights."
        )

    def _explained(self, refusal: Refused, option: str) -> BadInput:
        if refusal.status != HTTPStatus.NOT_FOUND:
            return refusal
        return BadInput(f"train.server: {self.client.url} must be vLLM 0.32 or later, started with {option}. {refusal}")
