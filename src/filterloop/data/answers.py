"""Finds the samples whose answer no completion could match, whatever the reward."""

from collections.abc import Iterable

from filterloop.data.formats.fields import find_key, get_field
from filterloop.data.reading import SampleCheck
from filterloop.records.samples import Sample
from filterloop.rewards.answers.options import OPTION_KEYS, letters_named, option_texts
from filterloop.rewards.builtin import why_unmatchable


def answer_vet(first_samples: Iterable[Sample]) -> SampleCheck:
    """A judge can grade a prose answer, so prose is refused only in a mathematics data set."""
    are_values = [_is_a_value(sample.answer) for sample in first_samples]
    is_mathematics = sum(are_values) >= len(are_values) / 2

    def check(sample: Sample) -> None:
        columns, answer = sample.columns, sample.answer
        is_a_solution = find_key(columns, ("problem", "question")) and answer == get_field(columns, ("solution",))
        if option_texts(get_field(columns, OPTION_KEYS)):
            if isinstance(answer, str | int | float) and not letters_named(sample):
                raise ValueError("its answer is none of its options, so no completion could match it")
        elif isinstance(answer, str) and (is_mathematics or is_a_solution) and (reason := why_unmatchable(answer)):
            raise ValueError(f"{reason}, so no completion could match it")

    return check


def _is_a_value(answer: object) -> bool:
    text = str(answer).strip()
    is_short = len(text.split()) <= 3 or text.startswith(("$", "\\"))
    return isinstance(answer, str | int | float) and is_short and any(map(str.isdigit, text))
