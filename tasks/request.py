"""What a run is asked to do: its settings, what it takes over from an earlier run, and what it computes again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filterloop.config.loading import load_config
from filterloop.config.schema import Config
from filterloop.errors import BadInput, did_you_mean
from filterloop.records.summary import Fork
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder, find_run

_STAGES = ("model", "intake", "baseline", "train", "infer", "score", "filter", "select", "test")


@dataclass(frozen=True)
class Reruns:
    stages: frozenset[tuple[str, int | None]] = frozenset()

    @classmethod
    def parse(cls, names: Sequence[str]) -> "Reruns":
        stages = set()
        for stage, colon, number in (name.partition(":") for name in names):
            if stage not in _STAGES:
                raise BadInput(f"--rerun: there is no stage {stage!r}. {did_you_mean(stage, _STAGES)}")
            if colon and not number.isdecimal():
                raise BadInput(f"--rerun: write {stage} for every round, or {stage}:N for round N.")
            stages.add((stage, int(number) if colon else None))
        return cls(frozenset(stages))

    def include(self, stage: str, round_number: int | None) -> bool:
        return bool({(stage, None), (stage, round_number)} & self.stages)


@dataclass(frozen=True)
class Order:
    """A request, checked and with its settings loaded."""

    config: Config
    config_name: str
    overrides: list[str]
    reruns: Reruns
    resumes: str | None
    fork: Fork | None


@dataclass(frozen=True)
class Request:
    """The parameters of the flow."""

    config: str = "demo"
    overrides: Sequence[str] = ()
    resume: str | None = None
    from_round: int | None = None
    rerun: Sequence[str] = ()

    def resolve(self, home: Home) -> Order:
        reruns = Reruns.parse(self.rerun)
        if self.resume is None:
            if self.from_round is not None:
                raise BadInput("from_round needs `resume`, the name of the run whose rounds are kept.")
            order = Order(
                load_config(self.config, self.overrides),
                _lasting_name(self.config),
                [*self.overrides],
                reruns,
                None,
                None,
            )
        else:
            order = self._resume(find_run(home, self.resume), reruns)
        rounds = range(order.fork.round if order.fork else 0, order.config.rounds)
        for stage, number in reruns.stages:
            if number is not None and (number not in rounds or stage in ("model", "intake", "baseline", "test")):
                raise BadInput(f"--rerun: this run computes no {stage} stage in a round {number}.")
        return order

    def _resume(self, earlier: RunFolder, reruns: Reruns) -> Order:
        summary = earlier.summary()
        if summary.state == "running":
            raise BadInput(f"Run {earlier.name} is still running. `filterloop stop` stops it.")
        if not earlier.config.exists():
            raise BadInput(f"Run {earlier.name} failed before its settings were read. Start it with `filterloop run`.")
        config, fork = load_config(str(earlier.config), self.overrides), summary.fork
        if self.from_round is not None:
            fork = Fork(run=earlier.name, round=self.from_round) if self.from_round else None
            if not 0 <= self.from_round <= len(summary.rounds):
                raise BadInput(f"--from-round: run {earlier.name} has finished {len(summary.rounds)} rounds.")
        if fork:
            _require_same_kind_of_weights(load_config(str(earlier.config)), config)
            if config.rounds < fork.round:
                raise BadInput(f"rounds is {config.rounds}, but {fork.round} rounds are to be kept.")
        return Order(config, summary.config, [*summary.overrides, *self.overrides], reruns, earlier.name, fork)


def _lasting_name(config: str) -> str:
    return str(Path(config).absolute()) if Path(config).is_file() else config


def _require_same_kind_of_weights(before: Config, after: Config) -> None:
    for key in ("model", "revision"):
        if getattr(before, key) != getattr(after, key):
            raise BadInput(f"{key} cannot change while earlier rounds are kept. Use --from-round 0.")
    if before.train.lora != after.train.lora:
        raise BadInput("train.lora cannot change while earlier rounds are kept. Use --from-round 0.")
