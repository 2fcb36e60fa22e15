"""A sample as a model takes it."""

from dataclasses import dataclass

from filterloop.records.media import Shown


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    media: tuple[Shown, ...] = ()
    tokens_cut: int = 0
