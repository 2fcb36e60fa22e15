"""What a run is asked to do: its settings, what it takes over from an earlier run, and what it computes again."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from filterloop.config.loading import (
    every_round,
    load_config,
    load_config_and_secrets,
    load_config_to_run,
    split_secrets,
)
from filterloop.config.schema import Config
from filterloop.config.secrets import references_in
from filterloop.errors import BadInput, did_you_mean
from filterloop.records.summary import Fork, RunKind, RunSummary
from filterloop.store.home import Home
from filterloop.store.names import inherited_name, require_usable_name, with_run_ids
from filterloop.store.runs import RunFolder, all_runs, find_run

FlowPart = Literal["loop", "round", "evaluation"]
STAGE_NAMES: dict[FlowPart, set[str]] = {"loop": set(), "round": set(), "evaluation": set()}
"""The names that `--rerun` takes. `@stage` adds each, so a flow must be imported before its request is resolved."""
# With these the baseline scores every training sample by the `score` block, whatever the config's own policy reads.
_SCORING_ALONE = ("filter.policy=band", "score.plan=fixed", "baseline={enabled: true, score_pool: true}")


@dataclass(frozen=True)
class Reruns:
    asked_at: dict[str, float]
    """For each STAGE or STAGE:ROUND, the time before which its results do not count."""
    new: frozenset[str] = frozenset()
    """The reruns that were not taken over from an unfinished run, and so start from scratch."""

    def since(self, stage: str, round_number: int | None) -> float:
        return max(self.asked_at.get(name, 0) for name in (stage, f"{stage}:{round_number}"))

    def from_scratch(self, stage: str, round_number: int | None) -> bool:
        return bool(self.new & {stage, f"{stage}:{round_number}"})


@dataclass(frozen=True)
class Order:
    """A request, checked and with its settings loaded."""

    config: Config
    config_name: str
    overrides: list[str]
    reruns: Reruns
    resumes: str | None
    fork: Fork | None
    name: str | None = None


@dataclass(frozen=True)
class Request:
    """The parameters of the flow."""

    config: str = "demo"
    overrides: Sequence[str] = ()
    resume: str | None = None
    from_round: int | None = None
    rerun: Sequence[str] = ()
    kind: RunKind = "loop"
    name: str | None = None

    @classmethod
    def to_score(cls, config: str, overrides: Sequence[str], *, rerun: bool = False) -> Self:
        return cls(config, [*overrides, *_SCORING_ALONE], rerun=["baseline"] if rerun else [], kind="score")

    def resolve(self, home: Home, earlier_attempt: RunSummary | None = None) -> Order:
        if self.resume is not None:
            # Since the earlier attempt, the name may have passed to this run itself, or to a later one.
            resumed = earlier_attempt.resumes if earlier_attempt else None
            order = self._resume(home, find_run(home, resumed or self.resume))
        elif self.from_round is not None:
            raise BadInput("from_round needs `resume`, the run whose rounds are kept.")
        else:
            name = str(Path(self.config).absolute()) if Path(self.config).is_file() else self.config
            config = load_config_to_run(self.config, self.overrides)
            order = Order(config, name, split_secrets(self.overrides)[0], Reruns({}), None, None)
        if self.kind == "evaluate":
            retried = RunFolder.named(home, earlier_attempt.run) if earlier_attempt else None
            order = replace(order, config=with_run_ids(home, order.config, retried))
        order = replace(order, name=self._name(home, order, earlier_attempt))
        rounds = range(order.fork.round if order.fork else 0, order.config.rounds)
        stages = STAGE_NAMES["evaluation"] if self.kind == "evaluate" else STAGE_NAMES["loop"] | STAGE_NAMES["round"]
        new = frozenset(_checked_stage(name, rounds, sorted(stages)) for name in self.rerun)
        if earlier_attempt and earlier_attempt.reruns:
            return replace(order, reruns=Reruns(earlier_attempt.reruns))
        return replace(order, reruns=Reruns(order.reruns.asked_at | dict.fromkeys(new, time.time()), new))

    def _name(self, home: Home, order: Order, earlier_attempt: RunSummary | None) -> str | None:
        """A name follows a resume. A fork is another experiment, and has only a name that it is given."""
        if earlier_attempt and earlier_attempt.name:
            return earlier_attempt.name
        if self.name is not None:
            require_usable_name(home, self.name, order.config, order.resumes)
            return self.name
        return inherited_name(home, order.resumes) if order.resumes and self.from_round is None else None

    def _resume(self, home: Home, earlier: RunFolder) -> Order:
        summary = earlier.summary()
        if summary.state == "running":
            raise BadInput(f"Run {earlier.name} is still running. `filterloop stop` stops it.")
        if summary.only_scores:
            raise BadInput(
                f"Run {earlier.name} only scores, and goes on when `filterloop score` is repeated. To resume a loop, "
                "give its name or id."
            )
        if summary.evaluates != (self.kind == "evaluate"):
            kind = "an evaluation" if summary.evaluates else "no evaluation"
            raise BadInput(f"Run {earlier.name} is {kind}. `filterloop resume {earlier.name}` goes on with it.")
        if summary.evaluates and self.from_round is not None:
            raise BadInput(f"--from-round: run {earlier.name} is an evaluation, which has no rounds.")
        if not earlier.config.exists():
            raise BadInput(f"Run {earlier.name} failed before its settings were read. Start it with `filterloop run`.")
        before, stored_secrets = load_config_and_secrets(str(earlier.config))  # an earlier release stored them
        config = load_config(str(earlier.config), self.overrides)
        overrides, given_secrets = split_secrets(self.overrides)
        os.environ.update(stored_secrets | _secrets_in_its_file(summary, config) | dict(os.environ) | given_secrets)
        if config.model != before.model and config.revision == before.revision:
            config = config.model_copy(update={"revision": None})
        fork = summary.fork
        if self.from_round is not None:
            _require_rounds(home, summary, self.from_round)
            fork = Fork(run=earlier.name, round=self.from_round) if self.from_round else None
        if fork:
            _require_same_kind_of_weights(before, config)
            if config.rounds < fork.round:
                raise BadInput(f"rounds is {config.rounds}, but {fork.round} rounds are to be kept.")
        reruns = Reruns({} if summary.has_reached_its_end else summary.reruns)
        overrides = [*split_secrets(summary.overrides)[0], *overrides]
        return Order(config, summary.config, overrides, reruns, earlier.name, fork)


def _secrets_in_its_file(summary: RunSummary, config: Config) -> dict[str, str]:
    """Return the secrets in the config's file, which may have been edited. Each goes only to its own function."""
    if used := _secret_users(config):
        with suppress(BadInput):
            in_file, secrets = load_config_and_secrets(summary.config, summary.overrides)
            return {name: secrets[name] for name, _ in used & _secret_users(in_file) if name in secrets}
    return {}


def _secret_users(config: Config) -> set[tuple[str, str]]:
    """Return each secret's variable, with the function that gets it."""
    suites = config.evaluate.suites.values() if config.evaluate else ()
    parts = [*config.reward, *(part for suite in suites for part in suite.reward or ())]
    functions = [(part.name, part.options) for part in parts]
    for settings in every_round(config):
        functions += [(settings.filter.policy, settings.filter.options), ("vllm", settings.infer.vllm)]
    return {(variable, function) for function, options in functions for variable in references_in(options)}


def _checked_stage(name: str, rounds: range, stages: Sequence[str]) -> str:
    stage, colon, number = name.partition(":")
    if stage not in stages:
        raise BadInput(f"--rerun: there is no stage {stage!r}. {did_you_mean(stage, stages)}")
    if not colon:
        return stage
    if not number.isdecimal():
        raise BadInput(f"--rerun: write {stage} for every round, or {stage}:N for round N.")
    if int(number) not in rounds or stage not in STAGE_NAMES["round"]:
        raise BadInput(f"--rerun: this run computes no {stage} stage in a round {number}.")
    return f"{stage}:{int(number)}"


def _require_rounds(home: Home, summary: RunSummary, count: int) -> None:
    if 0 <= count <= len(summary.rounds):
        return
    problem = f"--from-round: run {summary.run} has finished {len(summary.rounds)} rounds."
    runs = {run.name: run for run in all_runs(home)}
    while earlier := runs.get(summary.resumes or ""):
        summary = earlier.summary()
        if 0 <= count <= len(summary.rounds):
            raise BadInput(f"{problem} It goes on from one that has enough: filterloop resume {summary.run} ...")
    raise BadInput(problem)


def _require_same_kind_of_weights(before: Config, after: Config) -> None:
    for key in ("model", "revision"):
        if getattr(before, key) != getattr(after, key):
            raise BadInput(f"{key} cannot change while earlier rounds are kept. Use --from-round 0.")
    if before.train.lora != after.train.lora:
        raise BadInput("train.lora cannot change while earlier rounds are kept. Use --from-round 0.")
