"""Checking vLLM's log-probabilities against transformers'. vLLM runs on with wrong weights, and only these tell."""

import math
from dataclasses import dataclass
from typing import Self

from filterloop.config.inference import changes_the_model
from filterloop.data.prompts.codec import PromptCodec
from filterloop.errors import StageFailed
from filterloop.models.loading import model_type_of
from filterloop.records.jobs import LearningJob, RolloutJob

_PROBE_TEXT = "Count from one to twenty in words, and then tell a short story about each of these numbers."
_MOST_GAP = {"float32": 0.02, "bfloat16": 0.25}
_MOST_GAP_OF_A_CHANGED_MODEL = 1.0


class Disagreement(StageFailed):
    """vLLM computes another model than transformers does."""


def probe_prompt(job: RolloutJob, codec: PromptCodec) -> list[int]:
    """The prompt leaves half of the engine's longest sequence free."""
    return list(codec.tokenizer.encode(_PROBE_TEXT)[: job.longest_sequence // 2])


@dataclass(frozen=True)
class Agreement:
    family: str
    setting: str
    """The setting that chose the engine."""
    most_gap: float
    """The largest mean absolute difference allowed between likely tokens' log-probabilities, at temperature 1."""

    @classmethod
    def of(cls, job: RolloutJob) -> Self:
        trains = isinstance(job, LearningJob)
        arguments = job.config.infer.vllm_in_training if trains else job.config.infer.vllm
        is_changed = job.runtime.engine == "vllm" and changes_the_model(arguments)
        most_gap = _MOST_GAP_OF_A_CHANGED_MODEL if is_changed else _MOST_GAP[job.runtime.dtype]
        return cls(model_type_of(job.tokenizer), "train.engine" if trains else "infer.engine", most_gap)

    def require(self, gap: float, where: str, temperature: float = 1) -> None:
        """A low temperature magnifies the logits' rounding."""
        if not gap <= (most := self.most_gap / min(1, temperature)):
            raise self.failure(
                f"{where}, its log-probabilities differ from transformers' by {gap:.2g} on average, where rounding "
                f"explains {most:.2g}"
            )

    def failure(self, cause: str) -> Disagreement:
        return Disagreement(
            f"vLLM does not run this {self.family} model rightly: {cause}. Set {self.setting} to transformers."
        )


def gap_beyond_truncation(gap: float, excess: float, top_k: int, top_p: float) -> float:
    """Return the part of `engine_gap` that top-k and top-p cannot explain. `excess` is where the engine is higher.

    Both only raise the probability of a token that they keep: top-p by 1 / top_p at the most, and top-k by any factor.
    """
    return gap - min(excess, math.inf if top_k else -math.log(top_p))
