"""Generation by a running OpenAI-compatible server."""

import threading
from collections.abc import Iterable, Iterator
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from filterloop.data.prompts import PromptCodec
from filterloop.data.templates import templated_messages
from filterloop.engines.protocol import Completion, Reported, Request
from filterloop.engines.server_client import Refused, ServerClient
from filterloop.engines.server_media import image_urls, require_no_video
from filterloop.errors import BadInput, MayPass, StageFailed
from filterloop.records.jobs import RolloutJob
from filterloop.records.rollouts import Sampling
from filterloop.records.samples import Message

Body = dict[str, Any]

# OpenAI's API has none of these. Without them, vLLM and its like would sample by the model's generation config.
_EXTENSIONS: Body = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "return_token_ids": True}
_PROBE = "Is 3 to 14 a span?"
_SEEDS = 2**31
_BAD_REQUEST = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)


class OpenAiEngine:
    def __init__(self, job: RolloutJob, codec: PromptCodec) -> None:
        require_no_video(job)
        settings, prompt = job.config.infer.server, job.config.prompt
        assert settings.url
        self._client = ServerClient(settings.url if urlsplit(settings.url).path else f"{settings.url}/v1", settings)
        self._codec = codec
        self._model = settings.model
        self._prompt_settings = prompt
        is_own_prompt = not codec.uses_template or prompt.chat_template or prompt.truncation not in (None, "error")
        self._chats = settings.api == "chat" or (settings.api == "auto" and not is_own_prompt)
        if job.media.most and not self._chats:
            raise BadInput(
                "Images reach a server only as chat messages, to which it applies its own template. Unset "
                "prompt.chat_template and prompt.truncation, or set infer.server.api to chat."
            )
        self._probe_prompt = {"messages": [{"role": "user", "content": _PROBE}]} if self._chats else {"prompt": _PROBE}
        self._length_field, self._extensions, answer = self._probe()
        self._gives_our_tokens = self._has_our_tokens(answer)
        self._accepted_samplings: set[tuple[Sampling, int]] = set()
        self._trying_settings = threading.Lock()

    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Completion]]]:
        return self._client.concurrently(partial(self._answer, request, self._body(request)) for request in requests)

    def _probe(self) -> tuple[str, Body, Body]:
        """The server's name for the length limit, the extensions that it takes, and its answer."""
        refusals: dict[str, Refused] = {}
        for field in ("max_tokens", "max_completion_tokens") if self._chats else ("max_tokens",):
            for extensions in (_EXTENSIONS, {}):
                try:
                    answer = self._post({"model": self._model, field: 1, **self._probe_prompt, **extensions})
                except Refused as refusal:
                    if refusal.status not in _BAD_REQUEST:
                        raise
                    refusals[field] = refusal
                    continue
                if not extensions:
                    print(f"The server refuses one of {', '.join(_EXTENSIONS)}, so its own defaults for these hold.")
                return field, extensions, answer
        causes = "\n".join(dict.fromkeys(map(str, refusals.values())))
        raise BadInput(
            f"{causes}\nThe server refuses even a plain request. Check infer.server.model and infer.server.api."
        )

    def _has_our_tokens(self, answer: Body) -> bool:
        """Whether the server names tokens as our tokenizer does."""
        first = answer["choices"][0]
        theirs = answer.get("prompt_token_ids") or first.get("prompt_token_ids") or []
        readable = [token for token in theirs if token in range(len(self._codec.tokenizer))]
        return bool(first.get("token_ids")) and _PROBE in self._codec.tokenizer.decode(readable)

    def _body(self, request: Request) -> Body:
        sampling = request.sampling
        body = self._extensions | {
            "model": self._model,
            self._length_field: sampling.max_tokens,
            **sampling.model_dump(exclude={"max_tokens"} if sampling.top_k else {"max_tokens", "top_k"}),
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }
        # In text, a server leaves out the stop string, which a grader may need. Such text is cut here instead.
        if self._gives_our_tokens:
            body |= {"stop": self._codec.stop_strings, "stop_token_ids": sorted(self._codec.end_tokens)}
        if not self._chats:
            return body | {"prompt": request.prompt}
        if arguments := self._prompt_settings.chat_template_args:
            body["chat_template_kwargs"] = arguments
        return body | {"messages": self._messages(request)}

    def _messages(self, request: Request) -> list[Message]:
        assert request.sample
        urls = iter(image_urls(self._codec, request.media))

        def with_image(part: Message) -> Message:
            return part if part["type"] == "text" else {"type": "image_url", "image_url": {"url": next(urls)}}

        return [
            message | {"content": list(map(with_image, content))}
            if isinstance(content := message.get("content"), list)
            else message
            for message in templated_messages(request.sample, self._prompt_settings)
        ]

    def _answer(self, request: Request, body: Body) -> tuple[int, list[Completion]]:
        wanted = len(request.seeds) if request.sampling.temperature else 1
        completions: list[Completion] = []
        # A server may give fewer than `n`. Without token ids, only a lone completion's length is known.
        while missing := wanted - len(completions):
            count = missing if self._gives_our_tokens else 1
            asked = body | {"n": count, "seed": request.seeds[len(completions)] % _SEEDS}
            try:
                answer = self._post(asked)
            except Refused as refusal:
                if refusal.status not in _BAD_REQUEST:
                    raise
                self._require_accepted_settings(request.sampling, asked)
                completions += [Completion([], reported=Reported("", "stop", 0, error=str(refusal)))] * missing
                break
            choices = sorted(answer["choices"], key=lambda choice: choice.get("index", 0))[:count]
            usage = answer.get("usage") if len(answer["choices"]) == 1 else None
            completions += [self._completion(choice, (usage or {}).get("completion_tokens")) for choice in choices]
        return request.id, completions * (len(request.seeds) // wanted)

    def _require_accepted_settings(self, sampling: Sampling, refused: Body) -> None:
        """A refusal is one sample's only if the server takes the same request with the probe's prompt."""
        with self._trying_settings:
            if (sampling, refused["n"]) in self._accepted_samplings:
                return
            try:
                self._post(refused | self._probe_prompt)
            except Refused as refusal:
                raise BadInput(
                    f"{refusal}\nThe server refuses a short prompt with these settings too. Change the one that it "
                    "names, under score, select, prompt or the arm."
                ) from None
            self._accepted_samplings.add((sampling, refused["n"]))

    def _completion(self, choice: Body, token_count: int | None) -> Completion:
        reason = choice.get("finish_reason")
        if reason in ("abort", "error"):
            raise MayPass(f"{self._client.url} gave up on a completion: {reason}.")
        if self._gives_our_tokens and choice.get("token_ids") and reason != "content_filter":
            return Completion(choice["token_ids"])
        whole = ((choice.get("message") or {}).get("content") if self._chats else choice.get("text")) or ""
        text = self._codec.cut_at_stop(whole)
        has_stop_string = any(stop in text for stop in self._codec.stop_strings)
        tokens = self._codec.tokenizer.encode(text, add_special_tokens=False)
        reported = Reported(
            text=text,
            finish_reason="length" if reason == "length" and not has_stop_string else "stop",
            tokens=token_count or len(tokens) or 1,
            error="the server's content filter withheld it" if reason == "content_filter" else None,
        )
        return Completion(tokens, reported=reported)

    def _post(self, body: Body) -> Body:
        path = "/chat/completions" if self._chats else "/completions"
        answer = self._client.post(path, body)
        choices = answer.get("choices") if isinstance(answer, dict) else None
        field = "message" if self._chats else "text"
        if not (choices and all(isinstance(choice, dict) and field in choice for choice in choices)):
            raise StageFailed(f"{self._client.url}{path} answered without a completion. Check infer.server.url.")
        return dict(answer)
