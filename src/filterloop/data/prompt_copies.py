"""Telling which samples ask the same, but for white space, letter case or a system message."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from filterloop.files.hashing import canonical_json
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import Message, Sample, message_text

_WORD_OR_SIGN = re.compile(r"\w+|\S")
_SYSTEM_ROLES = ("system", "developer")
# A question that comes with more is an instruction, such as "Summarise this", and its system messages are the tasks.
_MOST_SYSTEM_MESSAGES = 8


def loose_hashes(sample: Sample) -> tuple[int, int]:
    """Of the question with its media, and of the system messages."""
    system = [message for message in sample.messages if message["role"] in _SYSTEM_ROLES]
    question = [message for message in sample.messages if message["role"] not in _SYSTEM_ROLES]
    # Media that intake has read count by their content, since two files may name one video differently.
    media = [[m.facts.digest, m.facts.first_frame, m.facts.frames] if m.facts else m.identity for m in sample.media]
    return derive_seed(canonical_json([_folded(question), media])), derive_seed(canonical_json(_folded(system)))


def copy_groups(hashes: NDArray[np.int64]) -> NDArray[np.int64]:
    """For rows of `loose_hashes`, numbers that are equal among copies of one prompt."""
    distinct, place = np.unique(hashes, axis=0, return_inverse=True)
    _, first, question, systems = np.unique(distinct[:, 0], return_index=True, return_inverse=True, return_counts=True)
    groups = np.where(systems[question] > _MOST_SYSTEM_MESSAGES, np.arange(len(distinct)), first[question])
    return groups[place.ravel()]


class KnownPrompts:
    """`in` tells whether a sample is a copy of one of these."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._systems: dict[int, set[int]] = {}
        for question, system in map(loose_hashes, samples):
            self._systems.setdefault(question, set()).add(system)

    def __contains__(self, sample: Sample) -> bool:
        question, system = loose_hashes(sample)
        systems = self._systems.get(question, set())
        return system in systems or 0 < len(systems) <= _MOST_SYSTEM_MESSAGES


def _folded(messages: list[Message]) -> list[str]:
    texts = (unicodedata.normalize("NFC", message_text(message)).casefold() for message in messages)
    # Only a space between two words counts, since `1 23` is not `12 3`.
    return [" ".join(_WORD_OR_SIGN.findall(text)) for text in texts]
