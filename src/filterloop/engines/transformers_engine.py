"""Generation with a transformers model.

The decoding loop is ours because `generate` draws a whole batch from one random stream, prefills a prompt once per
completion, and takes whatever it is not told from the checkpoint's generation config.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from filterloop import heartbeat
from filterloop.data.prompts import PromptCodec
from filterloop.engines.media_inputs import MediaInputs
from filterloop.engines.models import Model, autocast, load_merged
from filterloop.engines.protocol import Completion, Request
from filterloop.errors import StageFailed
from filterloop.kernels.torch_sampling import draw_tokens
from filterloop.records.jobs import RolloutJob
from filterloop.records.prompts import Prompt

# A batch's pixels go through the vision tower at once. This is about twelve videos at the default budget.
_PIXELS_IN_A_BATCH = 64 << 20


class TransformersEngine:
    def __init__(self, job: RolloutJob, codec: PromptCodec, model: Model | None = None) -> None:
        """The trainer passes the model that it is training; otherwise the job's checkpoint is loaded."""
        if model is None:
            model = load_merged(job, job.checkpoint, job.runtime.dtype).to(job.runtime.device)
        self._model = model
        self._job = job
        self._codec = codec
        plain = model.get_base_model() if hasattr(model, "peft_config") else model
        self._accepted = inspect.signature(type(plain).forward).parameters
        # transformers has called this argument by three names.
        names = ("cache", "cache_params", "past_key_values")
        self._cache_name = next((name for name in names if name in self._accepted), names[-1])

    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Completion]]]:
        for batch in _batches(requests, self._job.config.infer.batch_size):
            rows = [(index, seed) for index, request in enumerate(batch) for seed in request.seeds]
            size = self._job.config.infer.batch_size
            completions = iter(
                [
                    done
                    for start in range(0, len(rows), size)
                    for done in self._decode(batch, rows[start : start + size])
                ]
            )
            for request in batch:
                yield request.id, [Completion(tokens) for tokens in islice(completions, len(request.seeds))]

    @torch.no_grad()
    def _decode(self, batch: list[Request], rows: list[tuple[int, int]]) -> list[list[int]]:
        """One completion for each (index into the batch, seed)."""
        sampling, device = batch[0].sampling, self._model.device
        prompts = [torch.tensor(request.prompt, device=device) for request in batch]
        tokens = pad_sequence(prompts, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        streams = np.stack([np.random.default_rng(seed).random(sampling.max_tokens) for _, seed in rows])
        uniforms = torch.from_numpy(streams).to(device)
        completions: list[list[int]] = [[] for _ in rows]
        live = list(range(len(rows)))

        media = None
        if (vision := self._codec.vision) and any(request.media for request in batch):
            media = MediaInputs(vision, [Prompt(request.prompt, request.media) for request in batch], device)

        def positions(numbers: Sequence[int], count: int) -> torch.Tensor:
            places = (mask.cumsum(-1) - 1).clamp(min=0)[:, -count:]
            return media.positions(numbers, places) if media else places

        everyone = range(len(batch))
        pixels = media.pixels(everyone) if media else {}
        logits, cache = self._forward(tokens, mask, positions(everyone, tokens.shape[1]), None, **pixels)
        del pixels
        # `sources` says which row of the cache each live completion continues: at first, its prompt's.
        sources = [index for index, _ in rows]
        logits = logits[sources]
        for step in range(sampling.max_tokens):
            drawn, logp = draw_tokens(
                logits,
                uniforms[live, step],
                temperature=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
            )
            if logp.isnan().any():
                raise StageFailed(
                    "The model's output is not a number. If training diverged, lower train.learning_rate."
                )
            for row, token in zip(live, drawn.tolist(), strict=True):
                completions[row].append(token)
            going = [place for place, row in enumerate(live) if not self._codec.has_ended(completions[row])]
            if not going or step + 1 == sampling.max_tokens:
                break
            live, sources = [live[place] for place in going], [sources[place] for place in going]
            if sources != list(range(len(mask))):
                cache.reorder_cache(torch.tensor(sources, device=device))
            mask = torch.nn.functional.pad(mask[sources], (0, 1), value=1)
            logits, cache = self._forward(drawn[going, None], mask, positions([rows[row][0] for row in live], 1), cache)
            sources = list(range(len(live)))
        return completions

    def _forward(
        self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cache: Any, **pixels: torch.Tensor
    ) -> tuple[torch.Tensor, Any]:
        heartbeat.beat()
        optional = {"position_ids": positions, "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        with autocast(self._job.runtime):
            output = self._model(
                input_ids=tokens, attention_mask=mask, use_cache=True, **inputs, **pixels, **{self._cache_name: cache}
            )
        return output.logits[:, -1], getattr(output, self._cache_name)


def _batches(requests: Iterable[Request], size: int) -> Iterator[list[Request]]:
    """Runs of requests that sample alike and want at most `size` completions together, or one larger request."""
    batch: list[Request] = []
    wanted = pixels = 0
    for request in requests:
        own_pixels = sum(shown.view.pixels for shown in request.media)
        is_full = wanted + len(request.seeds) > size or pixels + own_pixels > _PIXELS_IN_A_BATCH
        if batch and (is_full or request.sampling != batch[0].sampling):
            yield batch
            batch, wanted, pixels = [], 0, 0
        batch.append(request)
        wanted, pixels = wanted + len(request.seeds), pixels + own_pixels
    if batch:
        yield batch
