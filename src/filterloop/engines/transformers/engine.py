"""Generation with a transformers model, in batches of requests.

The decoding loop is ours because `generate` draws a whole batch from one random stream, prefills a prompt once per
completion, and takes whatever it is not told from the checkpoint's generation config.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from filterloop import heartbeat
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Completion, Request
from filterloop.engines.transformers.decoders import Decoder, PlainDecoder, Replayer, SharedDecoder
from filterloop.engines.transformers.sharing_probe import why_decoding_differs, why_prompts_cannot_be_shared
from filterloop.errors import StageFailed
from filterloop.kernels.rl.sampling import draw_tokens
from filterloop.models.loading import Model, autocast, device_of, load_base, standing_in, with_adapter
from filterloop.models.shared_prompt import allow_own_attention
from filterloop.models.towers import MediaInputs
from filterloop.records.jobs import RolloutJob
from filterloop.records.rollouts import Sampling
from filterloop.records.samples import Prompt

# A batch's pixels go through the vision tower at once. This is about twelve videos at the default budget.
_PIXELS_IN_A_BATCH = 64 << 20
_BATCHES_SORTED_TOGETHER = 4
_REPLAYS_BETWEEN_READS = 8
# With no more rows than this, a step on a GPU takes as long as reading the weights does.
_ROWS_THAT_COST_NOTHING = 8


class _Row(NamedTuple):
    request: int
    """An index into the batch."""
    seed: int
    max_tokens: int


@dataclass
class _Growing:
    tokens: list[int] = field(default_factory=list)
    surprisal: float = 0.0


def batches(requests: Iterable[Request], size: int) -> Iterator[list[Request]]:
    """Batch requests that are sampled alike, up to `size` completions. A larger request goes alone."""
    batch: list[Request] = []
    wanted = pixels = 0
    for request in requests:
        own_pixels = sum(shown.view.pixels for shown in request.media)
        is_full = wanted + len(request.seeds) > size or pixels + own_pixels > _PIXELS_IN_A_BATCH
        if batch and (is_full or not _are_sampled_alike(request, batch[0])):
            yield batch
            batch, wanted, pixels = [], 0, 0
        batch.append(request)
        wanted, pixels = wanted + len(request.seeds), pixels + own_pixels
    if batch:
        yield batch


def _are_sampled_alike(one: Request, other: Request) -> bool:
    """Each episode has its own number of tokens left, so that may differ between later turns."""
    ignored = {"max_tokens"} if one.history or other.history else set()
    return one.sampling.model_dump(exclude=ignored) == other.sampling.model_dump(exclude=ignored)


def by_length(requests: Iterable[Request], size: int) -> Iterator[Request]:
    """Sort requests by the length of their prompts, a few batches at a time."""
    for run in batches(requests, size * _BATCHES_SORTED_TOGETHER):
        yield from sorted(run, key=lambda request: len(request.prompt))


class TransformersEngine:
    def __init__(self, job: RolloutJob, codec: PromptCodec, model: Model | None = None) -> None:
        """Without a `model`, as a user's subclass is built, it loads the job's checkpoint."""
        if model is None:
            model = with_adapter(load_base(job, job.checkpoint, job.runtime.dtype), job.checkpoint.adapter)
            model = model.to(device_of(job.runtime))
        self._model = model
        self._job = job
        self._codec = codec
        self.why_not_shared: str | None = "train.share_prompt is off"
        if job.config.train.share_prompt:
            allow_own_attention(model)
            with autocast(job.runtime):
                self.why_not_shared = why_prompts_cannot_be_shared(model, job.longest_sequence, model.device)
        self._say_if_not_shared()
        self._is_checked = False
        self._replayer = Replayer(model.device) if model.device.type == "cuda" and find_spec("triton") else None

    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Completion]]]:
        size = self._job.config.infer.batch_size
        # Only the plain decoder pads.
        for batch in batches(by_length(requests, size) if self.why_not_shared else requests, size):
            rows = [_Row(index, seed, one.sampling.max_tokens) for index, one in enumerate(batch) for seed in one.seeds]
            completions: list[Completion] = []
            with torch.no_grad(), _weights_in(self._job.runtime.dtype, self._model), autocast(self._job.runtime):
                decoder = self._decoder(batch)
                for start in range(0, len(rows), size):
                    completions += self._decode(decoder, rows[start : start + size], batch[0].sampling)
                del decoder
            in_order = iter(completions)
            for request in batch:
                yield request.id, list(islice(in_order, len(request.seeds)))

    def _decoder(self, batch: list[Request]) -> Decoder:
        if self.why_not_shared:
            return PlainDecoder(self._model, *self._prompts_and_media(batch))
        shared = SharedDecoder(self._model, *self._prompts_and_media(batch), self._replayer)
        if not self._is_checked:
            # Real lengths and media can show what the probe at the start cannot.
            longest = max(range(len(batch)), key=lambda index: len(batch[index].prompt))
            plain = PlainDecoder(self._model, *self._prompts_and_media([batch[longest]]))
            max_tokens = batch[longest].sampling.max_tokens
            self.why_not_shared = why_decoding_differs(shared, longest, plain, max_tokens, self._job.runtime.dtype)
            self._is_checked = True
            self._say_if_not_shared()
        return self._decoder(batch) if self.why_not_shared else shared

    def _prompts_and_media(self, batch: list[Request]) -> tuple[list[list[int]], MediaInputs | None]:
        media = None
        if (vision := self._codec.vision) and any(request.media for request in batch):
            media = MediaInputs(
                vision, [Prompt(request.prompt, request.media) for request in batch], self._model.device
            )
        return [request.prompt for request in batch], media

    def _say_if_not_shared(self) -> None:
        if self.why_not_shared:
            print(f"Each completion is decoded from its own copy of the prompt, because {self.why_not_shared}.")

    def _decode(self, decoder: Decoder, rows: list[_Row], sampling: Sampling) -> list[Completion]:
        """Return one completion for each row."""
        limits = [row.max_tokens for row in rows]
        longest = max(limits)
        logits = decoder.start([row.request for row in rows], longest)
        streams = np.stack([np.random.default_rng(row.seed).random(longest) for row in rows])
        uniforms = torch.from_numpy(streams).to(logits.device)
        completions = [_Growing() for _ in rows]
        growing: list[_Growing | None] = list(completions)
        unread: list[tuple[Tensor, Tensor]] = []
        for step in range(longest):
            heartbeat.beat()
            tokens, logp = draw_tokens(
                logits, uniforms[:, step], temperature=sampling.temperature, top_k=sampling.top_k, top_p=sampling.top_p
            )
            unread.append((tokens, logp))
            is_last = step + 1 == longest
            if is_last or not decoder.is_replayed or len(unread) == _REPLAYS_BETWEEN_READS:
                drawn, logprobs = (torch.stack(columns, 1).tolist() for columns in zip(*unread, strict=True))
                growing = list(map(self._extend, growing, drawn, logprobs, limits))
                unread = []
                going = [row for row, completion in enumerate(growing) if completion]
                if is_last or not going:
                    break
                if _is_worth_dropping_rows(decoder, len(going), len(growing)):
                    decoder.keep(going)
                    growing, tokens, uniforms = [growing[row] for row in going], tokens[going], uniforms[going]
                    limits = [limits[row] for row in going]
            logits = decoder.step(tokens)
        return [Completion(one.tokens, surprisal=one.surprisal) for one in completions]

    def _extend(
        self, completion: _Growing | None, tokens: list[int], logprobs: list[float], limit: int
    ) -> _Growing | None:
        """Append the tokens and return the completion, or None once it has ended."""
        if completion is None:
            return None
        for token, logp in zip(tokens, logprobs, strict=True):
            if math.isnan(logp):
                raise StageFailed(
                    "The model's output is not a number. If training diverged, lower train.learning_rate."
                )
            completion.tokens.append(token)
            completion.surprisal -= logp
            if len(completion.tokens) == limit or self._codec.has_ended(completion.tokens):
                return None
        return completion


def _is_worth_dropping_rows(decoder: Decoder, going: int, rows: int) -> bool:
    """A replayed step has to be recorded anew for each number of rows."""
    return rows > _ROWS_THAT_COST_NOTHING and going <= rows // 2 if decoder.is_replayed else going < rows


def _weights_in(dtype: str, model: Model) -> AbstractContextManager[None]:
    """A trainer's weights are float32, and would be read and cast again for every token.

    The casts take the memory that gradients do during an update.
    """
    is_trained = any(weight.requires_grad for weight in model.parameters())
    in_float32 = [weight for weight in model.parameters() if is_trained and weight.dtype == torch.float32]
    return standing_in(model, {weight: weight.detach().to(getattr(torch, dtype)) for weight in in_float32})
