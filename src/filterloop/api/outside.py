"""For an outside trainer that is written in Python: the config's reward, and a way to report progress."""

import asyncio
import inspect
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from math import isfinite
from pathlib import Path
from typing import Any, Self

from filterloop import plugins
from filterloop.config.task import ENVIRONMENT_REWARD
from filterloop.data.prompts.rendering import templated_messages
from filterloop.errors import BadInput
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import JobFolder, OutsideJob
from filterloop.records.outside import JOB_VARIABLE, OutsideFolder, append_rollouts
from filterloop.records.rollouts import Rollout
from filterloop.records.samples import Message, Sample, message_text, read_ids, read_samples
from filterloop.rewards.attempts import Attempt, TrainerState, Transcript
from filterloop.rewards.grader import Grader
from filterloop.rewards.grades import ROLLOUTS_BEFORE_JUDGING_THE_GRADER, Grade, require_enough_grades
from filterloop.rewards.models import ModelsInAChild
from filterloop.tools.snapshots import snapshot


class Round:
    """The round that this process trains. Use it in a `with` block."""

    def __init__(self) -> None:
        if not (job_file := os.environ.get(JOB_VARIABLE)):
            raise BadInput("There is no round: filterloop has not started this process as train.outside.command.")
        self._job = job = OutsideJob.read(Path(job_file))
        self._events = EventLog(JobFolder(Path(job_file).parent).events)
        self._samples = {sample.id: sample for sample in read_samples(job.samples, read_ids(job.pool))}
        self._file = OutsideFolder(job.folder).new_rollout_file()
        self._errors: Counter[str | None] = Counter()
        self._scores: list[float] = []
        self._reported = TrainerState()
        self._held = ExitStack()
        # It needs transformers, which the orchestrator's packages must not import.
        self._read_turns = plugins.load("filterloop.training.outside.turns:TurnReader")(job)

    def __enter__(self) -> Self:
        config = self._job.config
        self._grader = self._held.enter_context(Grader(config.reward, config.grading, ModelsInAChild(self._job)))
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def reward(
        self,
        completions: Sequence[str | list[Message]],
        id: Sequence[str],
        completion_ids: Sequence[Sequence[int]] | None = None,
        trainer_state: Any = None,
        environments: Sequence[object] | None = None,
        prompts: Sequence[str | list[Message]] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **others: Any,
    ) -> list[float | None]:
        """The config's reward, as a TRL reward function. A completion that cannot be graded gets None.

        `id` is that column of the data file. The rollouts become evidence for the filter, as our own trainer's do.
        The part `environment` is left out of the result, since TRL adds an environment's own reward by itself.
        Without `trainer_state`, the rollouts belong to the step after the last one that this process has reported.
        """
        trainer_state = trainer_state or self._reported
        tokens = completion_ids or [[] for _ in completions]
        runs = groupby(zip(map(self._sample, id), completions, tokens, strict=True), lambda row: row[0])
        groups = [
            (sample, self._read_turns(sample, [(completion, list(ids)) for _, completion, ids in run]))
            for sample, run in runs
        ]
        if environments:
            states = zip(environments, prompts or [""] * len(environments), strict=True)
            groups = [(sample, [self._within(sample, one, *next(states)) for one in group]) for sample, group in groups]
        known = {name: value for name in vars(TrainerState()) if (value := getattr(trainer_state, name, None))}
        state = TrainerState(**known)
        groups = [(sample, [replace(one, trainer_state=state) for one in group]) for sample, group in groups]
        rollouts = [
            self._rollout(sample, index, state.global_step, attempt, grade)
            for (sample, group), grades in zip(groups, self._grader.grade_all(groups), strict=True)
            for index, (attempt, grade) in enumerate(zip(group, grades, strict=True))
        ]
        self._errors.update(rollout.error for rollout in rollouts)
        if self._errors.total() >= ROLLOUTS_BEFORE_JUDGING_THE_GRADER:
            require_enough_grades(self._errors.elements(), self._job.config.grading)
            self._errors.clear()
        append_rollouts(self._file, rollouts)
        if log_metric and log_extra:
            _pass_on_logs(rollouts, log_metric, log_extra)
        self._scores += [rollout.score for rollout in rollouts if rollout.score is not None]
        return list(map(self._without_the_environments, rollouts))

    def report(self, step: int, steps: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Move the progress bar, and add the numbers among `metrics` to MLflow. Call it from one process.

        `step` is the number of steps that are finished.
        """
        self._reported = TrainerState(global_step=step, max_steps=steps)
        numbers = {name: value for name, value in (metrics or {}).items() if isinstance(value, int | float)}
        numbers |= {"score": sum(self._scores) / len(self._scores)} if self._scores else {}
        self._scores = []
        finite = {name: float(value) for name, value in numbers.items() if isfinite(value)}
        self._events.append(Event(kind="progress", done=step, total=steps, metrics=finite))

    def _within(self, sample: Sample, attempt: Attempt, environment: Any, prompt: str | list[Message]) -> Attempt:
        """Give the rewards a copy of the attempt's environment, its reward, and what its reset added to the prompt."""
        config, reward = self._job.config, None
        state = snapshot(environment, config.environment)
        if any(part.name == ENVIRONMENT_REWARD for part in config.reward):
            reward = environment.get_reward()
            reward = asyncio.run(reward) if inspect.iscoroutine(reward) else reward
        given = message_text(templated_messages(sample, config.prompt)[-1])
        observation = (prompt if isinstance(prompt, str) else message_text(prompt[-1])).removeprefix(given)
        return replace(attempt, transcript=Transcript(attempt.messages, observation, reward, state))

    def _without_the_environments(self, rollout: Rollout) -> float | None:
        if rollout.reward is None:
            return None
        pairs = zip(self._job.config.reward, rollout.parts.values(), strict=True)
        own = (
            part.weight * (value or 0)
            for part, value in pairs
            if part.name == ENVIRONMENT_REWARD and not part.score_only
        )
        return rollout.reward - sum(own)

    def _sample(self, sample_id: str) -> Sample:
        if str(sample_id) not in self._samples:
            raise BadInput(f"This round's pool has no sample with the id {sample_id!r}.")
        return self._samples[str(sample_id)]

    def _rollout(self, sample: Sample, index: int, step: int, attempt: Attempt, grade: Grade) -> Rollout:
        return Rollout(
            sample_id=sample.id,
            split="train",
            set=sample.set,
            source=sample.source,
            index=index,
            checkpoint=self._job.checkpoint_digest,
            step=step,
            text=attempt.text,
            finish_reason="length" if attempt.is_cut_off else "stop",
            prompt_tokens=0,
            completion_tokens=len(attempt.token_ids),
            opening=attempt.opening or None,
            **vars(grade),
            **(attempt.transcript.columns() if attempt.transcript else {}),
        )


def _pass_on_logs(
    rollouts: Sequence[Rollout], log_metric: Callable[[str, float], None], log_extra: Callable[[str, list[Any]], None]
) -> None:
    for rollout in rollouts:
        for name, value in rollout.metrics.items():
            log_metric(f"logged/{name}", value)
    extras = [json.loads(rollout.extras or "{}") for rollout in rollouts]
    for name in dict.fromkeys(name for own in extras for name in own):
        log_extra(name, [own.get(name) for own in extras])
