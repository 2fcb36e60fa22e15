"""Cutting an update's rollouts into forward passes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from filterloop.engines.protocol import Completion
from filterloop.kernels.torch_shared_prompt import TokenGroup
from filterloop.records.media import Shown
from filterloop.records.prompts import Prompt


@dataclass(frozen=True)
class Example:
    """A rollout as the loss sees it."""

    prompt: list[int]
    completion: Completion
    advantage: float
    weight: float
    media: tuple[Shown, ...] = ()

    @property
    def whole_prompt(self) -> Prompt:
        """Two prompts with the same tokens may well show different pictures."""
        return Prompt(self.prompt, self.media)


@dataclass
class MicroBatch:
    examples: list[Example] = field(default_factory=list)
    old_logp: Tensor | None = None
    reference_logp: Tensor | None = None

    def token_groups(self) -> list[TokenGroup]:
        return [
            (prompt.tokens, [example.completion.token_ids for example in examples])
            for prompt, examples in groupby(self.examples, key=lambda example: example.whole_prompt)
        ]

    def prompts(self) -> list[Prompt]:
        """That of each token group."""
        return [prompt for prompt, _ in groupby(example.whole_prompt for example in self.examples)]

    def per_token(self, value: Callable[[Example], float], like: Tensor) -> Tensor:
        lengths = torch.tensor([len(example.completion.token_ids) for example in self.examples], device=like.device)
        return like.new_tensor([value(example) for example in self.examples]).repeat_interleave(lengths)

    def engine_logp(self, like: Tensor) -> Tensor | None:
        known = [logp for example in self.examples for logp in example.completion.logprobs or ()]
        return like.new_tensor(known) if known else None


def micro_batches(examples: Iterable[Example], max_tokens: int, *, shared: bool) -> list[MicroBatch]:
    """Fill each pass up to `max_tokens`, counting a shared prompt once, and padding where prompts are not shared."""
    batches: list[MicroBatch] = []
    packed = longest = 0
    for example in examples:
        length = len(example.prompt) - 1 + len(example.completion.token_ids)
        held = batches[-1].examples if batches else []
        has_its_prompt = held and held[-1].whole_prompt == example.whole_prompt
        packed += len(example.completion.token_ids) if has_its_prompt else length
        longest = max(longest, length)
        if not held or (packed if shared else longest * (len(held) + 1)) > max_tokens:
            batches.append(MicroBatch())
            packed = longest = length
        batches[-1].examples.append(example)
    return batches
