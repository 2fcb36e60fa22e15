"""Best-of-N selection and majority voting, which never look at the true answer."""

import math
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from filterloop.config.evaluation import Aggregation, Strategy
from filterloop.config.task import RewardPart
from filterloop.records.samples import Sample
from filterloop.rewards.answers import numbers, spans
from filterloop.rewards.answers.statements import first_sentence, may_guess, stated_answers
from filterloop.rewards.answers.tags import Turn, answer_text
from filterloop.rewards.answers.texts import plain_text
from filterloop.rewards.builtin import choice_of, is_shaping, span_of

_AGGREGATIONS: dict[Aggregation, Callable[[Sequence[float]], float]] = {
    "min": min,
    "last": lambda scores: scores[-1],
    "product": math.prod,
    "mean": fmean,
}


@dataclass(frozen=True)
class Candidate:
    text: str
    is_finished: bool
    verdicts: Sequence[float] = ()
    """A reward model's score for each step, or for the whole reply. It is empty if the model gave none."""
    opening: str = ""
    """The start of the assistant's turn that the prompt holds."""

    @property
    def turn(self) -> Turn:
        return Turn(self.text, self.opening, not self.is_finished)


@dataclass(frozen=True)
class Picker:
    strategy: Strategy
    aggregation: Aggregation = "min"
    reward: Sequence[RewardPart] = ()
    """The task reward decides how a reply's answer is read for a majority vote."""

    def pick(self, sample: Sample, candidates: Sequence[Candidate], seed: int) -> int:
        """Return the best index, the first on a tie. Truncated replies rank last, having fewer steps to get wrong."""
        places = [place for place, one in enumerate(candidates) if one.verdicts] or list(range(len(candidates)))
        places = [place for place in places if candidates[place].is_finished] or places
        if self.strategy == "random":
            return random.Random(seed).choice(places)
        if self.strategy == "majority":
            merits = self._support(sample, [candidates[place].turn for place in places])
        else:
            aggregate = _AGGREGATIONS[self.aggregation]
            merits = [aggregate(own) if (own := candidates[place].verdicts) else -math.inf for place in places]
        return places[merits.index(max(merits))]

    def _support(self, sample: Sample, turns: list[Turn]) -> list[float]:
        """Count the votes for each reply. A reply with no answer gets none, and spans vote by their overlap."""
        name = next((part.name for part in self.reward if part.grades(sample.source) and not is_shaping(part)), "")
        if name in ("iou", "iou_v2"):
            read = [span_of(turn, "default") for turn in turns]
            sound = [span for span in read if span and span[0] < span[1]]
            return [math.fsum(spans.overlap(span, other) for other in sound) if span else 0 for span in read]
        sample = replace(sample, answer=None)
        answers = [
            choice_of(turn, sample) if name == "multiple_choice" else turn.read(partial(_answer, name, turn.is_cut_off))
            for turn in turns
        ]
        return [0 if answer is None else answers.count(answer) for answer in answers]


def _answer(reward: str, is_cut_off: bool, text: str) -> Hashable | None:
    if reward == "gsm8k":
        return numbers.read_number(text, is_cut_off)
    stated = next(stated_answers(text, is_cut_off), None)
    if not (stated or may_guess(text, is_cut_off)):
        return None
    said = answer_text(text) if stated is None else stated.text if stated.kind == "box" else first_sentence(stated.text)
    if reward not in ("math", "geo3k"):
        return plain_text(said) or None
    number = numbers.bare_number(said.strip())
    return ("".join(said.split()).strip("$.") or None) if number is None else number
