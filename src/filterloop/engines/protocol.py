"""What an engine is given, and what it gives back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from filterloop.records.media import Shown
from filterloop.records.rollouts import Sampling


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    seeds: list[int]
    """One completion is wanted for each."""
    sampling: Sampling
    media: tuple[Shown, ...] = ()
    """Their tokens are in the prompt, and `codec.vision` gives their pixels."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """Up to and including the token that ended it."""
    logprobs: list[float] | None = None
    """Given where they may differ from the trainer's, which then corrects for it."""


class Engine(Protocol):
    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Completion]]]:
        """Yield each request's id with its completions, in any order.

        Take requests only as there is room for them: taking one may claim a chunk that another shard could have had.
        """
        ...
