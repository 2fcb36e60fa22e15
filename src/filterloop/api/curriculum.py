"""The loop's sampler, for a trainer of your own. It needs only NumPy."""

import base64
import io
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from filterloop.curriculum.adaptive.features import classes_of, features_of, plain_columns
from filterloop.errors import BadInput
from filterloop.files import write_text
from filterloop.kernels.arrays import Floats
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.posteriors import Posteriors
from filterloop.kernels.curriculum.steering import Steering

_STATE_VERSION = 1
_ROUNDING = 1e-6
_LEAST_CHANCE = 0.3
"""Below this chance of a mixed group, a sample is called solved or out of reach. It is drawn by its weight anyway."""


@dataclass(frozen=True)
class Why:
    """What is known of a sample, and how often it is drawn. As text, it is a sentence."""

    index: int
    status: str
    """It is `untried`, `trainable`, `too_easy` or `too_hard`."""
    groups: int
    """How many of its groups have been observed."""
    score: float
    """Its expected reward."""
    chance_to_differ: float
    weight: float
    """How many times as often it is drawn as under uniform sampling."""

    def __str__(self) -> str:
        verdicts = {"trainable": "is worth training on", "too_easy": "is solved", "too_hard": "is out of reach"}
        known = f"{verdicts.get(self.status)}, after {self.groups} group{'' if self.groups == 1 else 's'}"
        if self.status == "untried":
            known = "has no graded rollout yet, so it is judged by similar samples"
        return (
            f"Sample {self.index} {known}. Its expected reward is {self.score:z.2f}, and a group's rewards differ with "
            f"a chance of {self.chance_to_differ:.0%}. It is drawn {self.weight:.2g} times as often as by uniform "
            "sampling."
        )


class Curriculum:
    """Draws the samples whose rollouts are likely to get different rewards, and learns that from the rewards."""

    def __init__(
        self,
        rows: Iterable[Mapping[str, Any]] | int,
        group_size: int = 8,
        *,
        columns: Sequence[str] | None = None,
        explore: float = 0.05,
        seed: int = 0,
    ) -> None:
        """Take the data set's rows, or only their number. A sample is known by its row's index.

        Samples share evidence by the length of their `prompt`, and by `columns`: by default all with plain values.
        `explore` is the share of the draws that is spread evenly.
        """
        given: list[Mapping[str, Any]] = [{}] * rows if isinstance(rows, int) else list(rows)
        if not given or not all(isinstance(row, Mapping) for row in given):
            raise BadInput("A Curriculum takes one or more rows, each a mapping of columns, or their number.")
        if group_size < 1 or not 0 <= explore < 1:
            raise BadInput(
                f"group_size must be 1 or more, and explore from 0 to below 1, not {group_size} and {explore}."
            )
        lengths = [len(str(row.get("prompt", ""))) for row in given]
        self._features = features_of(*classes_of([""] * len(given), lengths, plain_columns(given, columns, "columns")))
        self._data = {"samples": len(given), "lengths": zlib.crc32(np.array(lengths, "<i8").tobytes())}
        self._group_size, self._explore, self._seed = group_size, explore, seed
        self._history, self._steps, self._draws = [Evidence.empty()], 0, 0
        self._extremes: list[float] = []
        self._fit_anew()

    def __len__(self) -> int:
        return self._data["samples"]

    def choose(self, count: int) -> list[int]:
        """Return the indices of `count` different samples."""
        if not 0 < count <= len(self):
            raise BadInput(f"Cannot choose {count} different samples of {len(self)}.")
        rng = np.random.default_rng([self._seed, self._draws])
        self._draws += 1
        return list(rng.permutation(self._steering.choose(count, rng)).tolist())

    def observe(self, indices: Sequence[int], rewards: Sequence[Any]) -> None:
        """Take one step's rewards: for each index its group's rewards, or one rollout's if indices repeat.

        Rewards may have any range. None or NaN stands for a rollout that could not be graded.
        """
        if len(indices) != len(rewards) or not len(indices):
            raise BadInput(
                f"Give one or more indices, and rewards for each. There are {len(indices)} and {len(rewards)}."
            )
        groups = [np.array(own, float).ravel() for own in rewards]
        rows, scores = np.repeat(self._checked(indices), [len(own) for own in groups]), np.concatenate(groups)
        if np.isinf(scores).any():
            raise BadInput(f"Sample {rows[np.isinf(scores)][0]} has an infinite reward.")
        self._history.append(step := Evidence.of(rows, np.full(len(rows), self._steps), scores, trained=True))
        self._steps += 1
        seen = [*self._extremes, *scores[~np.isnan(scores)].tolist()]
        self._extremes = [min(seen), max(seen)] if seen else []
        if _range_of(self._extremes) == (self._low, self._high):
            self._steering.observe(step.rescaled(self._low, self._high))
        else:
            self._fit_anew()

    def why(self, index: int) -> Why:
        [row] = self._checked([index])
        statuses, scores, chances = self._judged()
        return Why(
            index=int(row),
            status=str(statuses[row]),
            groups=sum(int((step.rows == row).sum()) for step in self._history),
            score=float(self._low + scores[row] * (self._high - self._low)),
            chance_to_differ=float(chances[row]),
            weight=float(self._steering.weights()[row] * len(self)),
        )

    def metrics(self) -> dict[str, float]:
        """Return the share of samples with each status, and of mixed groups that uniform and steered draws expect."""
        statuses, _, chances = self._judged()
        shares = {name: (statuses == name).mean() for name in ("untried", "trainable", "too_easy", "too_hard")}
        shares |= {"mixed_if_uniform": chances.mean(), "mixed_if_steered": self._steering.weights() @ chances}
        return {name: float(share) for name, share in shares.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return all that has been observed, as plain values that JSON can hold."""
        np.savez_compressed(packed := io.BytesIO(), **vars(Evidence.joined(*self._history)))
        counts = {"steps": self._steps, "draws": self._draws, "extremes": self._extremes}
        evidence = base64.b64encode(packed.getvalue()).decode()
        return {"version": _STATE_VERSION, "data": self._data, **counts, "evidence": evidence}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise BadInput("This is not the state of a Curriculum, or is that of a later release.")
        if state["data"] != self._data:
            raise BadInput(
                f"This state is of other rows, or of another order: it has {state['data']['samples']} samples, and the "
                f"data has {len(self)}. Samples are known by their index, so give the rows as they were."
            )
        self._history = [Evidence(**np.load(io.BytesIO(base64.b64decode(state["evidence"]))))]
        self._steps, self._draws, self._extremes = (state[name] for name in ("steps", "draws", "extremes"))
        self._fit_anew()

    def save(self, path: str | Path) -> None:
        write_text(Path(path), json.dumps(self.state_dict()))

    def load(self, path: str | Path) -> None:
        self.load_state_dict(json.loads(Path(path).read_bytes()))

    def _checked(self, indices: Sequence[int]) -> np.ndarray:
        rows = np.asarray(indices)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= len(self):
            raise BadInput(f"Indices are whole numbers from 0 to {len(self) - 1}, as `choose` gives them.")
        return rows.astype(np.int64)

    def _fit_anew(self) -> None:
        self._low, self._high = _range_of(self._extremes)
        evidence = Evidence.joined(*self._history).rescaled(self._low, self._high)
        self._posteriors = Posteriors([*self._features.values()], len(self), evidence, self._steps)
        self._steering = Steering(self._posteriors, np.arange(len(self)), self._group_size, self._explore, None)

    def _judged(self) -> tuple[np.ndarray, Floats, Floats]:
        (a, b), chances = self._posteriors.of_scores(), self._posteriors.chance_to_differ(self._group_size)
        cases = [~self._posteriors.was_tried, chances >= _LEAST_CHANCE, a >= b]
        return np.select(cases, ["untried", "trainable", "too_easy"], "too_hard"), a / (a + b), chances


def _range_of(extremes: Sequence[float]) -> tuple[float, float]:
    """Return the rewards that stand for a failure and a success. They are 0 and 1 until the rewards show others."""
    least, most = extremes or (0.0, 1.0)
    has_its_own = most - least > _ROUNDING and (least < -_ROUNDING or most > 1 + _ROUNDING)
    return (least, most) if has_its_own else (min(least, 0.0), max(most, 1.0))
