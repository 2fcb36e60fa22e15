"""Cutting trajectories into forward passes, for training and for reward models."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from filterloop.kernels.attention.shared_prompt import TokenGroup
from filterloop.records.media import PromptMedium
from filterloop.records.samples import Prompt
from filterloop.rollouts.groups import Trajectory


@dataclass(frozen=True)
class Example:
    """A trajectory with its prompt, and with what the loss needs to know of it."""

    prompt: list[int]
    trajectory: Trajectory
    advantage: float
    weight: float
    """The factor on the sum of its tokens' losses."""
    media: tuple[PromptMedium, ...] = ()
    reward: float = 0.0
    """PPO works out an advantage for each token from this reward."""
    labels: tuple[bool, ...] = ()
    """For a process reward model: whether the step that ends at each token of the mask is good."""

    @property
    def whole_prompt(self) -> Prompt:
        """Two prompts with the same tokens may well show different pictures."""
        return Prompt(self.prompt, self.media)


@dataclass
class MicroBatch:
    """The examples of one forward pass. Each tensor is flat, with an entry for each token in the loss."""

    examples: list[Example] = field(default_factory=list)
    update_tokens: int = 0
    """The tokens in the loss of the whole update, on all ranks."""
    old_logp: Tensor | None = None
    reference_logp: Tensor | None = None
    old_values: Tensor | None = None
    advantages: Tensor | None = None

    @property
    def lengths(self) -> list[int]:
        """Each example's tokens in the loss."""
        return [example.trajectory.sampled_tokens for example in self.examples]

    @property
    def computed_tokens(self) -> int:
        """The tokens after the prompts, in the loss or not."""
        return sum(map(_length, self.examples))

    def token_groups(self) -> list[TokenGroup]:
        return [
            (prompt.tokens, [example.trajectory.token_ids for example in examples])
            for prompt, examples in groupby(self.examples, key=lambda example: example.whole_prompt)
        ]

    def prompts(self) -> list[Prompt]:
        """Return the prompt of each token group."""
        return [prompt for prompt, _ in groupby(example.whole_prompt for example in self.examples)]

    def masked(self, outputs: Tensor) -> Tensor:
        """Given an output for each computed token, return the outputs of the tokens in the loss."""
        trajectories = [example.trajectory for example in self.examples]
        if all(one.mask is None for one in trajectories):
            return outputs
        mask = [is_sampled for one in trajectories for is_sampled in one.mask or [True] * len(one.token_ids)]
        return outputs[..., torch.tensor(mask, device=outputs.device)]

    def per_token(self, value: Callable[[Example], float], like: Tensor) -> Tensor:
        lengths = torch.tensor(self.lengths, device=like.device)
        return like.new_tensor([value(example) for example in self.examples]).repeat_interleave(lengths)

    def weighted_sum(self, token_losses: Tensor) -> Tensor:
        return (token_losses * self.per_token(lambda example: example.weight, token_losses)).sum()

    def engine_logp(self, like: Tensor) -> Tensor | None:
        known = [logp for example in self.examples for logp in example.trajectory.logprobs or ()]
        return self.masked(like.new_tensor(known)) if known else None


def micro_batches(examples: Iterable[Example], max_tokens: int, *, shared: bool) -> list[MicroBatch]:
    """Return passes of up to `max_tokens`, counting a shared prompt once, and padding where prompts are not shared."""
    return [MicroBatch(held) for held in (_packed if shared else _padded)(examples, max_tokens)]


def _packed(examples: Iterable[Example], max_tokens: int) -> list[list[Example]]:
    """A group is cut only if it does not fit by itself, since each of its parts computes the prompt."""
    passes: list[list[Example]] = []
    tokens = 0
    for prompt, group in groupby(examples, key=lambda example: example.whole_prompt):
        prefix = len(prompt.tokens) - 1
        # A prompt that fills the budget would otherwise be computed for each completion.
        for part in _cut(group, max(max_tokens - prefix, max_tokens // 4)):
            needed = prefix + sum(map(_length, part))
            if not passes or tokens + needed > max_tokens:
                passes.append([])
                tokens = 0
            passes[-1] += part
            tokens += needed
    return passes


def _cut(group: Iterable[Example], room: int) -> Iterator[list[Example]]:
    part: list[Example] = []
    for example in group:
        if part and sum(map(_length, [*part, example])) > room:
            yield part
            part = []
        part.append(example)
    yield part


def _padded(examples: Iterable[Example], max_tokens: int) -> list[list[Example]]:
    passes: list[list[Example]] = []
    longest = 0
    for example in examples:
        length = len(example.prompt) - 1 + _length(example)
        longest = max(longest, length)
        if not passes or longest * (len(passes[-1]) + 1) > max_tokens:
            passes.append([])
            longest = length
        passes[-1].append(example)
    return passes


def _length(example: Example) -> int:
    return len(example.trajectory.token_ids)
