"""The rewards that ship with filterloop."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase

from filterloop.config.task import RewardPart
from filterloop.errors import BadInput, did_you_mean
from filterloop.plugins import is_reference
from filterloop.records.samples import Sample, message_text
from filterloop.rewards import choices, formulas, mathematics, notation, numbers, options, spans, tags, texts


@dataclass(frozen=True)
class BuiltinReward:
    grade: Callable[[str, Sample, str], float]
    """Takes a completion, its sample and a mode. Raises ValueError for a sample that it cannot grade."""
    version: int
    """Part of cache keys: raise it whenever any grade changes."""
    modes: tuple[str, ...] = ("default",)
    right_or_wrong: bool = False
    shaping: bool = False
    task_value: Callable[[float], float] = float
    """The part of a value that says whether the task was solved."""


def _iou(text: str, sample: Sample, mode: str) -> float:
    truth, predicted = spans.true_span(sample.answer), spans.SPAN_READERS[mode](text)
    return spans.overlap(predicted, truth) if predicted else 0.0


def _iou_v2(text: str, sample: Sample, mode: str) -> float:
    truth, predicted = spans.true_span(sample.answer), spans.SPAN_READERS[mode](text)
    try:
        duration = float(sample.columns["duration"])
    except (KeyError, TypeError, ValueError):
        duration = math.nan
    if not 0 < duration < math.inf:
        raise ValueError("the row has no positive duration")
    return spans.overlap(predicted, truth) * spans.alignment(predicted, truth, duration) if predicted else 0.0


def _format(text: str, sample: Sample, mode: str) -> float:
    return float(tags.is_think_then_answer(text))


def _gsm8k(text: str, sample: Sample, mode: str) -> float:
    if mode == "default":
        readings = _at_either_scale(text, sample)
        return float(any(numbers.read_number(said) == numbers.true_number(answer) for said, answer in readings))
    numbers.true_number(sample.answer)
    written = str(sample.answer).rpartition("####")[2].strip().replace(",", "")
    return float(numbers.read_number_like_verl(text, strict=mode == "verl") == written)


def _geo3k(text: str, sample: Sample, mode: str) -> float:
    truth = formulas.true_formula(sample.answer)
    if mode == "verl":
        box, shaped, matches = tags.last_box(text), text, formulas.matches_like_mathruler
    else:
        box, shaped, matches = tags.last_box(tags.answer_text(text)), text.strip(), formulas.matches
    return 0.9 * (box is not None and matches(box.strip(), truth)) + 0.1 * tags.is_think_then_box(shaped)


def _math(text: str, sample: Sample, mode: str) -> float:
    readings = _at_either_scale(text, sample)
    return float(any(mathematics.is_solved(said, mathematics.true_mathematics(answer)) for said, answer in readings))


def _at_either_scale(text: str, sample: Sample) -> Iterator[tuple[str, object]]:
    """The completion and the answer. A question that speaks of millions may want them counted, or written out."""
    yield text, sample.answer
    if notation.SCALE_WORD.search(f"{text} {sample.answer}"):
        question = " ".join(map(message_text, sample.messages))
        scaled = partial(notation.in_the_questions_scale, question=question)
        yield scaled(text), scaled(sample.answer) if isinstance(sample.answer, str) else sample.answer


def _exact_match(text: str, sample: Sample, mode: str) -> float:
    truths = texts.true_texts(sample.answer)
    if mode == "strict":
        return float(text.strip() in [str(truth).strip() for truth in truths])
    return float(texts.is_one_of(text, truths))


def _multiple_choice(text: str, sample: Sample, mode: str) -> float:
    offered = options.options_of(sample)
    truth = options.true_letter(
        options.relabelled_answer(sample) if mode == "default" else sample.answer, offered, mode
    )
    letters = "".join(offered) or ascii_uppercase
    return float(choices.read_choice(text, offered or options.option_in_answer(sample.answer), letters) == truth)


BUILTIN_REWARDS = {
    "iou": BuiltinReward(_iou, version=3, modes=tuple(spans.SPAN_READERS)),
    "iou_v2": BuiltinReward(_iou_v2, version=3, modes=tuple(spans.SPAN_READERS)),
    "format": BuiltinReward(_format, version=1, right_or_wrong=True, shaping=True),
    "gsm8k": BuiltinReward(_gsm8k, version=4, modes=("default", "verl", "verl-flexible"), right_or_wrong=True),
    "geo3k": BuiltinReward(
        _geo3k, version=3, modes=("default", "verl"), right_or_wrong=True, task_value=lambda value: float(value > 0.5)
    ),
    "math": BuiltinReward(_math, version=3, right_or_wrong=True),
    "exact_match": BuiltinReward(_exact_match, version=3, modes=("default", "strict"), right_or_wrong=True),
    "multiple_choice": BuiltinReward(
        _multiple_choice, version=3, modes=("default", "text", "index"), right_or_wrong=True
    ),
}


def builtin_reward(part: RewardPart) -> BuiltinReward | None:
    """None for a user's own function, and for a model."""
    if part.model or is_reference(part.name):
        return None
    if part.name not in BUILTIN_REWARDS:
        hint = did_you_mean(part.name, BUILTIN_REWARDS)
        raise BadInput(f"reward: there is no reward {part.name!r}. {hint} Name your own as file.py:function.")
    reward = BUILTIN_REWARDS[part.name]
    if part.options.keys() - {"mode"} or mode_of(part) not in reward.modes:
        raise BadInput(f"reward: {part.name} takes only the option `mode`, one of: {', '.join(reward.modes)}.")
    return reward


def mode_of(part: RewardPart) -> str:
    return str(part.options.get("mode", "default"))


def is_shaping(part: RewardPart) -> bool:
    if part.shaping is not None:
        return part.shaping
    reward = builtin_reward(part)
    return reward is not None and reward.shaping


def why_ungradable(parts: list[RewardPart], sample: Sample) -> str | None:
    """What keeps the rewards from grading any completion of this sample."""
    parts = [part for part in parts if part.grades(sample.source)]
    if all(map(is_shaping, parts)) or all(part.score_only for part in parts):
        return f"no reward lists its source ({sample.source!r}) under `sources`"
    for part in parts:
        if reward := builtin_reward(part):
            try:
                reward.grade("", sample, mode_of(part))
            except ValueError as error:
                return f"{error}, which {part.name} needs"
    return None
