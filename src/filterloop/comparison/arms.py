"""The arms of a comparison: their settings, what each is charged, and how far each may run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filterloop import plugins
from filterloop.config.arm_text import split_arm
from filterloop.config.fields import flatten
from filterloop.config.loading import every_round, for_round, load_config
from filterloop.config.schema import Config
from filterloop.config.training import TrainConfig
from filterloop.curriculum.feasibility import require_feasible
from filterloop.errors import BadInput
from filterloop.launch.servers.parameters import storable_arm
from filterloop.records.compute import Compute, Measure
from filterloop.records.summary import RunSummary
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder

USUAL_CONTROLS = ("none", "random")
_LEFTOVER_NOT_WORTH_A_ROUND = 0.03
_LONGEST_OWN_NAME = 80


@dataclass(frozen=True)
class ArmPlan:
    name: str
    overrides: list[str]
    copies_pool_sizes: bool = False


def plan_arms(
    config_name: str, overrides: Sequence[str], texts: Sequence[str], *, equal_compute: bool = True
) -> list[ArmPlan]:
    """Return the arms, starting with the config's own. Raise BadInput now if one of them could not run."""
    config = load_config(config_name, overrides)
    _require_comparable(config, equal_compute=equal_compute)
    if any(storable_arm(text) != text for text in texts):
        raise BadInput(
            "--arm: an arm's text is stored, so it cannot hold a secret. Give that with --set, for all arms."
        )
    own_name, arms, seen = None, [], [_identity(config)]
    for text in texts or USUAL_CONTROLS:
        policy, changes = split_arm(text)
        arm = ArmPlan(text.strip(), [*_policy_overrides(config, policy), *changes], policy == "random")
        try:
            require_feasible(settings := load_config(config_name, [*overrides, *arm.overrides]))
            _require_comparable(settings, equal_compute=equal_compute)
            _require_paired(config, settings, arm, equal_compute=equal_compute)
        except BadInput as error:
            raise BadInput(f"The arm {arm.name}: {error}") from None
        if _identity(settings) == seen[0] and changes:
            own_name = own_name or arm.name
        elif _identity(settings) not in seen and not (text == "random" == config.filter.policy):
            arms.append(arm)
            seen.append(_identity(settings))
    own = ArmPlan(own_name or _own_name(config, texts or USUAL_CONTROLS), [])
    if not arms:
        raise BadInput(f"Every arm is the config as it stands ({own.name}). Name another with --arm.")
    return [own, *arms]


def _identity(config: Config) -> tuple[dict[str, Any], frozenset[str]]:
    """An undecided setting only has a stand-in, and its run may use another value than an arm that names that one."""
    return config.model_dump(), config.undecided


def _policy_overrides(config: Config, name: str | None) -> list[str]:
    """A named policy replaces the config's in every round, and scores as it needs to."""
    if name is None:
        return []
    settings = {"filter.policy": plugins.anchor(name, Path.cwd()), "score.plan": "auto"}
    settings |= {"score.over": "all"} if name == "random" else {}
    own = [f"{key}={value}" for key, value in settings.items()]
    for number, changes in config.per_round.items():
        own += [f"per_round.{number}.{key}={value}" for key, value in settings.items() if key in changes]
    return own


def _own_name(config: Config, texts: Sequence[str]) -> str:
    """Name the config's arm by its own values of what the other arms change."""
    policies, changes = zip(*map(split_arm, texts), strict=True)
    values = dict(flatten(config.model_dump(mode="json"))) | dict.fromkeys(config.undecided, "default")
    keys = dict.fromkeys(change.partition("=")[0] for own in changes for change in own)
    if not keys:
        return config.filter.policy
    shown = [f"{key}={json.dumps(values[key], ensure_ascii=False)}" for key in keys if key in values]
    name = " ".join([Path(config.filter.policy).name, *shown] if any(policies) else shown).replace('"', "")
    return name if len(shown) == len(keys) and len(name) <= _LONGEST_OWN_NAME else "the config"


def _require_comparable(config: Config, *, equal_compute: bool) -> None:
    if config.data.test is None or not config.test.enabled:
        raise BadInput("Arms are compared on the test split. Give data.test, and leave test.enabled on.")
    if any(settings.train.outside.command for settings in every_round(config)):
        raise BadInput("Arms are charged for compute, and an outside trainer does not say what it has spent. Use ours.")
    if equal_compute and config.train.carry.schedule and config.train.schedule.kind != "constant":
        raise BadInput(
            "Arms take different numbers of steps, so a rate that falls to 0 at train.schedule.total_steps would waste "
            "some arms' compute. Compare with --no-equal-compute, or with --set train.schedule.kind=constant."
        )


def _require_paired(own: Config, other: Config, arm: ArmPlan, *, equal_compute: bool) -> None:
    if other.seed != own.seed:
        raise BadInput("arms are paired by their seeds, so all have the same. --seeds says how many.")
    if other.data.test != own.data.test:
        raise BadInput("arms are compared sample by sample, so all need the same data.test.")
    if other.data.train != own.data.train and not isinstance(own.data.test, list):
        raise BadInput("other training data would hold out other test samples. Give data.test a file of its own.")
    if equal_compute and other.rounds != own.rounds:
        raise BadInput("at equal compute, an arm has as many rounds as that allows. Add --no-equal-compute.")
    if arm.copies_pool_sizes and not equal_compute:
        raise BadInput(
            "it copies the config's pool sizes, which needs equal compute. "
            "Give it a size, as in --arm 'filter.policy=random filter.max_samples=100'."
        )


def charges(summary: RunSummary) -> list[Compute]:
    """Return the compute spent up to each round's checkpoint. The scoring after it is charged to later ones."""
    spent, totals = summary.baseline_scoring or Compute(), []
    for row in summary.rounds:
        assert row.training
        assert row.scoring
        totals.append(spent + row.training)
        spent = totals[-1] + row.scoring
    return totals


@dataclass(frozen=True)
class Allowance:
    """A control may spend what the config's own run did, in as many rounds as that takes."""

    own_run: RunSummary
    own_train: TrainConfig
    """The training settings of that run's first round."""
    measure: Measure
    copies_pool_sizes: bool

    @classmethod
    def after(cls, home: Home, own_run: RunSummary, measure: Measure, copies_pool_sizes: bool) -> Self:
        """Read the run's saved settings, since only they hold the defaults that it has decided."""
        saved = load_config(str(RunFolder.named(home, own_run.run).config))
        return cls(own_run, for_round(saved, 0).train, measure, copies_pool_sizes)

    def first_overrides(self) -> list[str]:
        return [f"filter.max_samples={self.own_run.rounds[0].pool}"] if self.copies_pool_sizes else []

    def next_round(self, summary: RunSummary, config: Config, pool_size: int) -> list[str] | None:
        """Return the overrides that fit the next round into the remaining compute, or None if too little is left."""
        budget, number = charges(self.own_run)[-1].cost(self.measure), len(summary.rounds)
        spent = charges(summary)[-1] if number else Compute()
        scoring = summary.rounds[-1].scoring if number else summary.baseline_scoring
        left = budget - (spent + (scoring or Compute())).cost(self.measure)
        groups, train = left / self._cost_of_a_group(summary, config), for_round(config, number).train
        whole_round = train.steps_in_round(pool_size)
        steps = min(range(whole_round + 1), key=lambda steps: abs(train.groups_in(steps, pool_size) - groups))
        if not steps or left < _LEFTOVER_NOT_WORTH_A_ROUND * budget:
            return None
        overrides = [f"rounds={number + 1}"]
        if steps < whole_round:
            overrides += [f"per_round.{number}.train.steps={steps}", f"per_round.{number}.train.epochs=null"]
        if self.copies_pool_sizes:
            following = self.own_run.rounds[min(number + 1, len(self.own_run.rounds) - 1)]
            overrides.append(f"per_round.{number}.filter.max_samples={following.pool}")
        return overrides

    def _cost_of_a_group(self, summary: RunSummary, config: Config) -> float:
        """Estimate it from the arm's last round, or at first from the config's own run."""
        example = summary.rounds[-1] if summary.rounds else self.own_run.rounds[0]
        train, spent = for_round(config, example.round).train, example.training
        assert spent
        if summary.rounds:
            return spent.cost(self.measure) / train.groups_in_round(example.pool)
        # The arm's groups may have more or fewer rollouts to generate and to train on.
        generated = spent.generated_tokens * train.group_size / self.own_train.group_size
        trained = spent.trained_tokens * _rollouts_trained(train) / _rollouts_trained(self.own_train)
        scale = Compute(generated_tokens=round(generated), trained_tokens=round(trained)).cost() / spent.cost()
        return scale * spent.cost(self.measure) / self.own_train.groups_in_round(example.pool)


def _rollouts_trained(train: TrainConfig) -> int:
    return train.passes * min(train.trained_rollouts or train.group_size, train.group_size)
