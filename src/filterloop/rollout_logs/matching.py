"""Finds the sample of a logged rollout: by its id, or else by its prompt's text.

A logged prompt holds a sample's question in a *frame*: role names, a default system message, instructions or worked
examples. The frames are learned from the logs, as what many prompts share. That needs no tokenizer, and tells a
question from a longer one that contains it.
"""

import os
import re
import unicodedata
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from filterloop.kernels.arrays import Ints
from filterloop.records.samples import Sample, message_text
from filterloop.rollout_logs.reading import Asked, as_key

UNMATCHED, AMBIGUOUS = -1, -2
BARE_QUESTION = "bare question"
"""The column of a sample with its question as the row has it, where the prompt has more."""
_PROMPTS_TO_LEARN_FROM = 1000
_PROMPTS_IN_A_TEMPLATE = 10
"""A frame that this many different prompts share is a template's."""
_MOST_TEMPLATES = 32
_HEAD = 12
_SPECIAL_TOKEN = re.compile(r"<(?:\|\w+\||image|video|/?s|bos|eos|(?:start|end)_of_turn)>")
# Some tokenizers drop these spaces when they decode.
_LOOSE_SPACE = re.compile(r" (?:(?=[.?!,']|n't)|(?<=' ))")


class _Frame(NamedTuple):
    before: str
    after: str

    def inside(self, prompt: str) -> str | None:
        fits = prompt.startswith(self.before) and prompt.endswith(self.after)
        return prompt[len(self.before) : len(prompt) - len(self.after)] if fits else None


def match_rollouts(asked: Sequence[Asked], samples: Sequence[Sample], by_id: Mapping[str, int]) -> Ints:
    """Return the index of each one's sample, or UNMATCHED or AMBIGUOUS."""
    prompts = list(dict.fromkeys(one.prompt for one in asked if one.prompt))
    candidates = dict(zip(prompts, _Questions(samples).match(prompts), strict=True)) if prompts else {}
    by_answer: dict[str | None, dict[str | None, list[int]]] = {}

    def sample_of(one: Asked) -> int:
        found = candidates.get(one.prompt or "", ())
        if one.id is not None and one.id in by_id:
            # A log's `id` may count its own rows. The prompt then belongs to another sample.
            return by_id[one.id] if not found or by_id[one.id] in found else AMBIGUOUS
        if len(found) > 1 and one.answer is not None:
            if one.prompt not in by_answer:
                by_answer[one.prompt] = defaultdict(list)
                for index in found:
                    by_answer[one.prompt][as_key(samples[index].answer)].append(index)
            found = by_answer[one.prompt].get(one.answer, found)
        return UNMATCHED if not found else AMBIGUOUS if len(found) > 1 else found[0]

    return np.fromiter(map(sample_of, asked), np.int64, len(asked))


def _normalised(text: str) -> str:
    """Leave out what encoding and decoding a text may change."""
    return _LOOSE_SPACE.sub("", " ".join(_SPECIAL_TOKEN.sub("", unicodedata.normalize("NFC", text)).split()))


def _texts_of(sample: Sample) -> list[str]:
    """Return a sample's texts, those first that are likeliest to be in a logged prompt as they are."""
    turns = sorted(sample.messages, key=lambda turn: turn["role"] == "user")
    texts = [_normalised(message_text(turn)) for turn in reversed(turns)]
    # Options or a context may have been added to the row's question, which another trainer does in its own way.
    bare = _normalised(sample.columns.get(BARE_QUESTION, ""))
    return list(dict.fromkeys(filter(None, [bare if bare in texts[0] else "", *texts])))


class _Questions:
    """Looks samples up by their question, which is the one of their texts that the fewest others have."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._texts = list(map(_texts_of, samples))
        uses = Counter(text for texts in self._texts for text in texts)
        self._samples: dict[str, list[int]] = {}
        for index, texts in enumerate(self._texts):
            rarest = [min(texts, key=uses.__getitem__)] if texts else []
            # A bare question counts even if others share it, since the logs may never show the whole one.
            for question in dict.fromkeys(rarest + (texts[:1] if samples[index].columns.get(BARE_QUESTION) else [])):
                self._samples.setdefault(question, []).append(index)
        # An Aho-Corasick automaton would search faster, but takes 10 kB for each question.
        self._sorted = sorted(self._samples)
        self._heads = {question[:_HEAD] for question in self._sorted}
        self._head_lengths = {len(head) for head in self._heads}

    def match(self, prompts: Sequence[str]) -> list[Sequence[int]]:
        """Return the samples that each prompt may be."""
        some = map(_normalised, prompts[:: 1 + len(prompts) // _PROMPTS_TO_LEARN_FROM])
        first = Counter(frame for prompt in some for _, frame in self._search(prompt))
        templates = [frame for frame, count in first.most_common(_MOST_TEMPLATES) if count >= _PROMPTS_IN_A_TEMPLATE]
        found: list[Sequence[int]] = [()] * len(prompts)
        frames, searched = Counter[_Frame](), {}
        for place, prompt in enumerate(map(_normalised, prompts)):
            for frame in templates:
                if (question := frame.inside(prompt)) and question in self._samples:
                    found[place] = self._best_explained(question, prompt)
                    frames[frame] += 1
                    break
            else:
                searched[place] = list(self._search(prompt))
                frames.update(frame for _, frame in searched[place])
        common = [frame for frame, _ in frames.most_common(_MOST_TEMPLATES)]
        for place, hits in searched.items():
            found[place] = self._choose(hits, frames, common) if hits else ()
        return found

    def _search(self, prompt: str) -> Iterator[tuple[str, _Frame]]:
        """Yield every question in the prompt. It may start within a word, since role names are glued to it."""
        starts = {
            at for size in self._head_lengths for at in range(len(prompt)) if prompt[at : at + size] in self._heads
        }
        for start in sorted(starts):
            rest = prompt[start:]
            while place := bisect_right(self._sorted, rest):
                if rest.startswith(nearest := self._sorted[place - 1]):
                    yield nearest, _Frame(prompt[:start], prompt[start + len(nearest) :])
                    rest = nearest[:-1]
                else:
                    rest = os.path.commonprefix([rest, nearest])  # noqa: RUF071

    def _choose(self, hits: list[tuple[str, _Frame]], frames: Counter[_Frame], common: list[_Frame]) -> Sequence[int]:
        """Choose among the questions in a prompt that no template has explained."""
        prompt = hits[0][0].join(hits[0][1])
        fitting = [frame for frame in common if frame.inside(prompt)]
        samples = {question: self._best_explained(question, prompt) for question, _ in hits}
        shown = {one: [text for text in self._texts[found[0]] if text in prompt] for one, found in samples.items()}
        support: dict[str, int] = {}
        for question, own in hits:
            # In a commoner frame the prompt asks more than this question, unless the sample's other texts are the rest.
            is_a_part = frames[own] < _PROMPTS_IN_A_TEMPLATE and any(
                frames[frame] > frames[own]
                and all(text in question or text in frame.before or text in frame.after for text in shown[question])
                for frame in fitting
            )
            if not is_a_part:
                support[question] = max(frames[own], support.get(question, 0))
        whole = [
            one for one in support if not any(one in text for other in support if other != one for text in shown[other])
        ]
        most = max(map(support.__getitem__, whole or support), default=0)
        return sorted({index for one in whole or support if support[one] == most for index in samples[one]})

    def _best_explained(self, question: str, prompt: str) -> Sequence[int]:
        """Of the samples with this question, return those whose other texts, such as a system message, fit best."""
        if len(indices := self._samples[question]) == 1:
            return indices
        fits = [sum(len(text) if text in prompt else -1 for text in self._texts[index]) for index in indices]
        best = max(fits)
        return [index for index, fit in zip(indices, fits, strict=True) if fit == best]
