"""The rollouts that a run has trained on, with their prompts and advantages."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from filterloop.config.loading import for_round, load_config
from filterloop.config.schema import Config
from filterloop.curriculum.histories import stage_folder
from filterloop.errors import BadInput, explain
from filterloop.plugins import is_reference
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.events import Steps, reported_steps
from filterloop.records.intake import Splits
from filterloop.records.rollouts import EPISODE_COUNTS, Rollout, rollouts_in
from filterloop.records.samples import Sample, message_text, read_samples
from filterloop.records.stored import read_batches, read_table
from filterloop.records.summary import RunSummary
from filterloop.rewards.advantages import AdvantageFunction, advantage_function, trained_rewards
from filterloop.store.cache import Key
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder
from filterloop.store.user_code import fingerprint

Say = Callable[[str], None]
_NUMBERS = ("reward", "score", "shaped_reward", "advantage")
_COLUMNS = (
    *("round", "step", "step_in_round", "sample_id", "source", "index", "prompt", "answer", "completion"),
    *_NUMBERS,
    *("finish_reason", "completion_tokens", "error"),
)


def training_rollouts(run: RunFolder, round: int | None = None, step: int | None = None) -> pd.DataFrame:
    """Return a row for each training rollout on disk, with a column `parts/NAME` for each part of the reward.

    Steps count from 1 through the whole run, as MLflow's curves do. With `round`, `step` counts within that round.
    What cannot be read is left out, with a warning.
    """
    training = Training(run, lambda note: warnings.warn(note, stacklevel=2))
    rows = [row for group in training.groups(training.chosen_steps(round, step)) for row in group.rows()]
    for row in rows:
        row |= {f"parts/{name}": value for name, value in row.pop("parts").items()}
    table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=_COLUMNS)
    return table.astype({name: float for name in table.columns if name in _NUMBERS or name.startswith("parts/")})


@dataclass(frozen=True, eq=False)
class TrainedGroup:
    """One sample's rollouts in one step."""

    round: int
    step: int
    step_in_round: int
    sample: Sample | None
    rollouts: list[Rollout]
    shaped_rewards: Sequence[float | None]
    advantages: Sequence[float | None]

    @property
    def prompt(self) -> str | None:
        """The row's prompt, without the config's template. Several messages each begin with their role."""
        if not self.sample:
            return None
        texts = [(message["role"], message_text(message, "<media>")) for message in self.sample.messages]
        return texts[0][1] if len(texts) == 1 else "\n".join(f"{role}: {text}" for role, text in texts)

    def rows(self) -> list[dict[str, Any]]:
        first, answer = self.rollouts[0], self.sample.answer if self.sample else None
        place = (self.round, self.step, self.step_in_round, first.sample_id, first.source)
        prompt, rows = self.prompt, []
        for one, shaped, advantage in zip(self.rollouts, self.shaped_rewards, self.advantages, strict=True):
            values = (*place, one.index, prompt, answer, one.text, one.reward, one.score, shaped, advantage)
            row = dict(zip(_COLUMNS, (*values, one.finish_reason, one.completion_tokens, one.error), strict=True))
            optional = ["messages", "observation", *EPISODE_COUNTS] if one.messages is not None else []
            optional += ["extras"] if one.extras else []
            rows.append(row | {"parts": one.parts} | {name: getattr(one, name) for name in optional})
        return rows


class _StoredStep(NamedTuple):
    file: Path
    rollouts: int


class TrainedRound:
    """A round's training, which may be under way or have failed. Its steps are counted through the whole run."""

    def __init__(self, run: RunFolder, number: int, folder: Path, steps_before: int, say: Say) -> None:
        self.number = number
        self.steps_before = steps_before
        self._run = run
        self._folder = folder
        self._say = say

    @cached_property
    def metrics(self) -> Steps:
        return {self.steps_before + step: metrics for step, metrics in reported_steps(self._folder).items()}

    @cached_property
    def last_step(self) -> int:
        """The round's last step so far. Once it has ended, that is the step at which MLflow's next round begins."""
        with suppress(OSError, ValueError):
            # An outside trainer may take more steps than it reports, or report more than it grades.
            return max([self.steps_before + TrainFolder(self._folder).report.steps, *self.metrics])
        if self.metrics:
            return max(self.metrics)
        # The stage is gone, and later rounds must keep their steps' numbers.
        pools = [row.pool for row in self._run.summary().rounds if row.round == self.number]
        return self.steps_before + (self._config.train.steps_in_round(pools[0]) if pools and self._config else 0)

    @cached_property
    def stored(self) -> dict[int, _StoredStep]:
        """The steps whose rollouts are on disk. Those since the last checkpoint are in the newest resume point."""
        saved = sorted(TrainFolder(self._folder).rollouts(0).parent.glob("*.parquet"))
        unsaved = sorted(self._folder.parent.glob("resume/step-*/rollouts.parquet"))[-1:]
        stored: dict[int, _StoredStep] = {}
        for file in [*unsaved, *saved]:
            with self._unless_unreadable("Some rollouts"):
                counts = Counter(read_table(file, ["step"])["step"].to_pylist())
                stored |= {self.steps_before + done + 1: _StoredStep(file, count) for done, count in counts.items()}
        return dict(sorted(stored.items()))

    def groups(self, steps: Collection[int]) -> Iterator[TrainedGroup]:
        for file, own in groupby((step for step in self.stored if step in steps), lambda step: self.stored[step].file):
            with self._unless_unreadable("Some rollouts"):
                yield from self._groups_in(file, [step - self.steps_before - 1 for step in own])

    def _groups_in(self, file: Path, steps_done: list[int]) -> Iterator[TrainedGroup]:
        def wanted(rows: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
            return rows.filter(pc.is_in(rows["step"], pa.array(steps_done, rows["step"].type)))

        samples = self._samples(pc.unique(wanted(read_table(file, ["step", "sample_id"]))["sample_id"]).to_pylist())
        rollouts = (one for batch in read_batches(file) for one in rollouts_in(wanted(batch)))
        for (step, sample_id), members in groupby(rollouts, lambda one: (one.step + 1, one.sample_id)):
            group = list(members)
            place = self.number, self.steps_before + step, step
            yield TrainedGroup(*place, samples.get(sample_id), group, *self._shaped_rewards_and_advantages(group))

    def _shaped_rewards_and_advantages(self, group: list[Rollout]) -> tuple[list[float | None], list[float | None]]:
        unknown: list[float | None] = [None] * len(group)
        if not (config := self._config) or config.train.outside.command:
            return unknown, unknown
        rewards = trained_rewards(group, config.train.loss, config.training_completion_tokens)
        return rewards, self._advantages(rewards).tolist() if self._advantages else unknown

    @cached_property
    def _advantages(self) -> AdvantageFunction | None:
        assert self._config
        if self._config.train.algorithm == "ppo":
            return None
        with self._unless_unreadable("The advantages"):
            if is_reference(name := self._config.train.loss.advantage):
                now = fingerprint(name, Digests(Home(self._run.folder.parent.parent)))
                if now != Key.read(self._folder).inputs.get("loss advantage"):
                    raise BadInput(f"{name} has changed since it was trained with.")
            return advantage_function(self._config.train.loss)
        return None

    @cached_property
    def _config(self) -> Config | None:
        with self._unless_unreadable("The settings and advantages"):
            return for_round(load_config(str(self._run.owner_of_round(self.number).config)), self.number)
        return None

    def _samples(self, ids: list[str]) -> dict[str, Sample]:
        """A fork may have other data, in which an id means another row."""
        with self._unless_unreadable("The prompts"):
            if intake := stage_folder(self._run.owner_of_round(self.number).summary(), None, "intake"):
                return dict(zip(ids, read_samples(Splits(intake).file("train"), ids), strict=True))
        return {}

    @contextmanager
    def _unless_unreadable(self, what: str) -> Iterator[None]:
        try:
            yield
        except (BadInput, OSError, pa.ArrowInvalid) as error:
            self._say(f"{what} of round {self.number} are left out. {explain(error)}")


class Training:
    """All rounds' training. `say` is told of whatever cannot be read."""

    def __init__(self, run: RunFolder, say: Say, summary: RunSummary | None = None) -> None:
        self._summary = summary or run.summary()
        self.rounds: list[TrainedRound] = []
        self.gone: list[int] = []
        """The rounds whose stage is no longer in the store."""
        for stage in self._summary.stages:
            if stage.name == "train" and stage.round is not None and stage.path:
                steps_before = self.rounds[-1].last_step if self.rounds else 0
                self.rounds.append(TrainedRound(run, stage.round, Path(stage.path), steps_before, say))
                self.gone += [] if Path(stage.path).is_dir() else [stage.round]

    @property
    def rollout_counts(self) -> dict[int, int]:
        """How many rollouts each step has on disk."""
        return {step: stored.rollouts for one in self.rounds for step, stored in one.stored.items()}

    def chosen_steps(self, round: int | None, step: int | None) -> list[int]:
        """Return the steps on disk that were asked for. With a round, `step` counts within it."""
        rounds = [one for one in self.rounds if round in (None, one.number)]
        if round is not None and not rounds:
            known = ", ".join(str(one.number) for one in self.rounds) or "none"
            raise BadInput(f"Run {self._summary.run} has not trained in round {round}. Its rounds are: {known}.")
        first = 0 if round is None else rounds[0].steps_before
        steps = [one for trained in rounds for one in trained.stored]
        if step is None:
            return steps
        if first + step in steps:
            return [first + step]
        where = f"Run {self._summary.run}" + ("" if round is None else f", round {round},")
        known = f" It has steps {steps[0] - first} to {steps[-1] - first}." if steps else ""
        raise BadInput(f"{where} has no rollouts of step {step}.{known} {self.why_steps_are_missing()}".strip())

    def groups(self, steps: Collection[int]) -> Iterator[TrainedGroup]:
        wanted = set(steps)
        return (group for one in self.rounds for group in one.groups(wanted))

    def why_steps_are_missing(self) -> str:
        if self.gone:
            return (
                f"The training of round {', '.join(map(str, self.gone))} is no longer in the store, as after "
                "`filterloop gc`, or after a later run has finished it."
            )
        if any(stage.name == "train" and stage.state in ("running", "failed") for stage in self._summary.stages):
            return (
                "Training writes its rollouts with each checkpoint and resume point "
                "(train.save_steps, recovery.checkpoint_minutes)."
            )
        if self.rounds and not self.rollout_counts:
            return "An outside trainer leaves rollouts only if it grades with filterloop's reward."
        return "" if self.rounds else "It has not trained."
