"""Decoders, which prefill a batch of prompts and then grow its completions a token at a time."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from filterloop import heartbeat
from filterloop.kernels.attention.group_cache import GroupCache
from filterloop.kernels.attention.shared_prompt import Run
from filterloop.kernels.attention.spans import Spans, attend
from filterloop.models.loading import Model, inside_peft
from filterloop.models.shared_prompt import own_inputs, positions_of
from filterloop.models.towers import MediaInputs

_TOKENS_IN_A_PREFILL = 16384
# Room for a completion's keys doubles from here, since most end long before their limit.
_FIRST_ROOM = 512


class Decoder(Protocol):
    """Logits are [rows, vocabulary], and are valid only until the next call."""

    def start(self, owners: list[int], max_tokens: int) -> Tensor:
        """Return the first logits of rows that continue the prompts in `owners`, which must be sorted."""
        ...

    def step(self, tokens: Tensor) -> Tensor: ...

    def keep(self, rows: list[int]) -> None: ...

    @property
    def is_replayed(self) -> bool:
        """Whether steps run ahead of Python, so that reading tokens or dropping rows stalls them."""
        ...


def accepted_arguments(model: Model) -> set[str]:
    return set(inspect.signature(type(inside_peft(model)).forward).parameters)


class PlainDecoder:
    """Decodes any architecture with the model's own cache, in which each row has a copy of its prompt."""

    is_replayed = False

    def __init__(self, model: Model, prompts: Sequence[list[int]], media: MediaInputs | None) -> None:
        self._model = model
        self._prompts = [torch.tensor(prompt, device=model.device) for prompt in prompts]
        self._media = media
        self._accepted = accepted_arguments(model)
        # transformers has called this argument by three names.
        names = ("cache", "cache_params", "past_key_values")
        self._cache_name = next((name for name in names if name in self._accepted), names[-1])
        self._cache: Any = None

    def start(self, owners: list[int], max_tokens: int) -> Tensor:
        tokens = pad_sequence(self._prompts, batch_first=True, padding_side="left")
        self._mask = pad_sequence(list(map(torch.ones_like, self._prompts)), batch_first=True, padding_side="left")
        self._owners, self._cache = list(range(len(tokens))), None
        logits = self._forward(tokens, **(self._media.pixels(self._owners) if self._media else {}))
        self.keep(owners)
        return logits[owners]

    def step(self, tokens: Tensor) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    def keep(self, rows: list[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self._mask.device))
        self._mask, self._owners = self._mask[rows], [self._owners[row] for row in rows]

    def _forward(self, tokens: Tensor, **pixels: Any) -> Tensor:
        places = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        positions = self._media.positions(self._owners, places) if self._media else places
        optional = {"position_ids": positions, "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        inputs |= pixels | {self._cache_name: self._cache}
        # Mamba multiplies its new states by the mask, which must then be as long as they are.
        mask = self._mask[:, -tokens.shape[1] :] if self._cache_name == "cache_params" else self._mask
        output = self._model(input_ids=tokens, attention_mask=mask, use_cache=True, **inputs)
        self._cache = getattr(output, self._cache_name)
        logits: Tensor = output.logits[:, -1]
        return logits


class Replayer:
    """Replays a decoding step as a CUDA graph. Launched from Python, its small kernels leave the GPU mostly idle."""

    def __init__(self, device: torch.device) -> None:
        self.is_possible = True
        self._stream = torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output: Tensor | None = None
        self._is_warm = False

    def forget(self) -> None:
        """Capture the graph anew. Call this when a tensor that the step reads has been replaced."""
        self._output, self._is_warm = None, False

    def run(self, step: Callable[[], Tensor]) -> Tensor:
        """`step` must read the same tensors each time, and do no harm if it is run twice."""
        if not self.is_possible:
            return step()
        if not self._is_warm:
            return self._warm_up(step)
        if self._output is None:
            self._output = self._capture(step)
        assert self._graph
        self._graph.replay()
        return self._output

    def _warm_up(self, step: Callable[[], Tensor]) -> Tensor:
        """Compile what the step needs, and find out whether it synchronizes with the GPU, which no graph can do."""
        self._is_warm = True
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            print("Decoding is not replayed as a CUDA graph, because the model's code waits for values from the GPU.")
            self.is_possible = False
        return output

    def _capture(self, step: Callable[[], Tensor]) -> Tensor:
        # torch.cuda.graph would also empty the allocator's cache, which the trainer would have to fill again.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # A pool of its own for each graph would be kept until memory ran out.
            graph.capture_begin(self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        self._graph = graph
        return output


class SharedDecoder:
    """Prefills each prompt without padding, and keeps and reads its keys once for its whole group."""

    def __init__(
        self, model: Model, prompts: Sequence[list[int]], media: MediaInputs | None, replayer: Replayer | None
    ) -> None:
        self._model = model
        self._media = media
        self._replayer = replayer
        self._lengths = [len(prompt) for prompt in prompts]
        self._prompt_states: list[Tensor] = []
        self._first_logits = torch.cat([self._prefill(prompts, numbers) for numbers in _passes(self._lengths)])

    @property
    def is_replayed(self) -> bool:
        return bool(self._replayer and self._replayer.is_possible)

    def start(self, owners: list[int], max_tokens: int) -> Tensor:
        device, kind = self._first_logits.device, GroupCache
        if self._replayer:
            from filterloop.kernels.attention.triton_group_cache import TritonGroupCache

            kind = TritonGroupCache
        self._max_tokens = max_tokens
        self._cache = kind(self._prompt_states, self._lengths, owners, min(max_tokens, _FIRST_ROOM))
        places = torch.tensor(self._lengths)[owners, None]
        self._positions = (self._media.positions(owners, places) if self._media else places).to(device)
        self._shapes_have_changed()
        return self._first_logits[owners]

    def step(self, tokens: Tensor) -> Tensor:
        if self._cache.length == self._cache.room:
            self._cache.grow(min(self._max_tokens, 2 * self._cache.room))
            self._shapes_have_changed()
        self._tokens[:, 0] = tokens
        logits = self._replayer.run(self._forward) if self._replayer else self._forward()
        self._cache.advance()
        self._positions += 1
        return logits

    def keep(self, rows: list[int]) -> None:
        self._cache.keep(rows)
        self._positions = self._positions[..., rows, :]
        self._shapes_have_changed()

    def _shapes_have_changed(self) -> None:
        self._tokens = self._positions.new_empty(len(self._cache.owners), 1)
        if self._replayer:
            self._replayer.forget()

    def _forward(self) -> Tensor:
        layers = count()

        def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            return self._cache.attend(next(layers), query, key, value, scale)

        logits: Tensor = self._model(**own_inputs(self._tokens, self._positions, attention)).logits[:, 0]
        return logits

    def _prefill(self, prompts: Sequence[list[int]], numbers: range) -> Tensor:
        heartbeat.beat()
        device, lengths = self._model.device, self._lengths[numbers.start : numbers.stop]
        spans, layers, first = Spans(lengths, lengths, True, device), count(), sum(self._lengths[: numbers.start])

        def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if (layer := next(layers)) == len(self._prompt_states):
                self._prompt_states.append(key.new_empty(2, sum(self._lengths), *key.shape[1:]))
            states = self._prompt_states[layer][:, first : first + len(key)]
            states[0], states[1] = key, value
            return attend(query, key, value, spans, scale)[0]

        tokens = torch.tensor([[token for number in numbers for token in prompts[number]]], device=device)
        positions = positions_of([Run(number, range(self._lengths[number])) for number in numbers], self._media)
        inputs = own_inputs(tokens, positions.to(device), attention)
        inputs |= self._media.pixels(numbers) if self._media else {}
        ends = torch.tensor(list(accumulate(lengths)), device=device) - 1
        keeps_some = "logits_to_keep" in accepted_arguments(self._model)
        logits: Tensor = self._model(**inputs, **({"logits_to_keep": ends} if keeps_some else {})).logits[0]
        return logits if keeps_some else logits[ends]


def _passes(lengths: list[int]) -> Iterator[range]:
    first = tokens = 0
    for number, length in enumerate(lengths):
        if tokens and tokens + length > _TOKENS_IN_A_PREFILL:
            yield range(first, number)
            first, tokens = number, 0
        tokens += length
    yield range(first, len(lengths))
