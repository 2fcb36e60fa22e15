"""The arms of a comparison: their settings, what each is charged, and how far each may run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filterloop import plugins
from filterloop.config.loading import every_round, for_round, load_config
from filterloop.config.schema import Config
from filterloop.curriculum.feasibility import require_feasible
from filterloop.errors import BadInput
from filterloop.records.compute import Compute, Measure
from filterloop.records.summary import RunSummary

USUAL_CONTROLS = ("none", "random")
_LEFTOVER_NOT_WORTH_A_ROUND = 0.03


def control_arms(config_name: str, overrides: Sequence[str], names: Sequence[str]) -> dict[str, list[str]]:
    """Return each control arm's overrides. Raise BadInput now if one of the arms could not run."""
    config = load_config(config_name, overrides)
    if config.data.test is None or not config.test.enabled:
        raise BadInput("Arms are compared on the test split. Give data.test, and leave test.enabled on.")
    if any(settings.train.outside.command for settings in every_round(config)):
        raise BadInput("Arms get equal compute, and an outside trainer does not say what it has spent. Use ours.")
    if config.train.carry.schedule and config.train.schedule.kind != "constant":
        raise BadInput(
            "Arms take different numbers of steps, so a rate that falls to 0 at train.schedule.total_steps would waste "
            "some arms' compute. Compare with --set train.schedule.kind=constant."
        )
    arms = {}
    for name in names or USUAL_CONTROLS:
        policy = plugins.anchor(name, Path.cwd())
        settings = {"filter.policy": policy, "score.plan": "auto"} | ({"score.over": "all"} if name == "random" else {})
        own = [f"{key}={value}" for key, value in settings.items()]
        for number, changes in config.per_round.items():
            own += [f"per_round.{number}.{key}={value}" for key, value in settings.items() if key in changes]
        try:
            require_feasible(control := load_config(config_name, [*overrides, *own]))
        except BadInput as error:
            raise BadInput(f"The arm {name}: {error}") from None
        if policy != config.filter.policy or (control != config and name != "random"):
            arms[name] = own
    if not arms:
        raise BadInput(f"The config's own policy is {config.filter.policy}. Name another with --arm.")
    return arms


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
    measure: Measure
    copies_pool_sizes: bool

    def first_overrides(self) -> list[str]:
        return [f"filter.max_samples={self.own_run.rounds[0].pool}"] if self.copies_pool_sizes else []

    def next_round(self, summary: RunSummary, config: Config, pool_size: int) -> list[str] | None:
        """Return the overrides that fit the next round into the remaining compute, or None if too little is left."""
        budget, number = charges(self.own_run)[-1].cost(self.measure), len(summary.rounds)
        spent = charges(summary)[-1] if number else Compute()
        scoring = summary.rounds[-1].scoring if number else summary.baseline_scoring
        left = budget - (spent + (scoring or Compute())).cost(self.measure)
        example = summary.rounds[-1] if number else self.own_run.rounds[0]
        assert example.training
        groups_before = for_round(config, example.round).train.groups_in_round(example.pool)
        groups, train = left * groups_before / example.training.cost(self.measure), for_round(config, number).train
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
