"""What an engine is given, and what it gives back."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, Self

from filterloop.records.media import PromptMedium
from filterloop.records.rollouts import Sampling
from filterloop.records.samples import Message, Sample


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    seeds: list[int]
    """One completion is wanted for each seed."""
    sampling: Sampling
    media: tuple[PromptMedium, ...] = ()
    """The media's tokens are in the prompt, and `codec.vision` gives their pixels."""
    sample: Sample | None = None
    """An engine that is given messages instead of tokens reads them from the sample."""
    history: Sequence[Message] = ()
    """In an episode's later turns, the messages that have followed the sample's. The prompt holds their tokens."""


@dataclass(frozen=True)
class Reported:
    """A completion as a server reported it, where its tokens are not known."""

    text: str
    finish_reason: Literal["stop", "length"]
    tokens: int
    error: str | None = None
    """The reason why the completion must not be graded."""
    reasoning: str | None = None
    """What the server has taken out of the text as reasoning. Empty if it may have done so without saying."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """The tokens up to and including the one that ended the completion."""
    logprobs: list[float] | None = None
    """An engine gives these if they may differ from the trainer's, which then corrects for that."""
    reported: Reported | None = None
    """If given, this is the completion, and `token_ids` are only our tokenizer's reading of its text."""
    surprisal: float = field(default=0.0, compare=False)
    """Minus the sum of the tokens' log-probabilities as they were sampled. Training estimates the entropy from it."""

    @classmethod
    def with_logprobs(cls, token_ids: list[int], logprobs: list[float]) -> Self:
        return cls(token_ids, logprobs, surprisal=-sum(logprobs))


class Engine(Protocol):
    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Completion]]]:
        """Yield each request's id with its completions, in any order.

        Take requests only as there is room for them: taking one may claim a chunk that another shard could have had.
        `requests` may have more after it has run out, as episodes take their next turns. An engine may ask again
        while it has others running; if it does not, it is given them in the next call.
        """
        ...
