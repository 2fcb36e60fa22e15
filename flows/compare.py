"""A config against control arms, at equal compute."""

from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from filterloop.comparison.arms import Allowance, control_arms
from filterloop.comparison.results import compare_arms
from filterloop.config.loading import load_config
from filterloop.flows.deployed import deployed_flow, named
from filterloop.flows.order import run_loop
from filterloop.records.compute import Measure
from filterloop.records.summary import RunSummary
from filterloop.runtime.comparisons import keep_comparison, next_round_rule, require_whole, seeds_from
from filterloop.runtime.lifetime import open_run
from filterloop.runtime.prefect_executor import never_reuse_earlier_attempts
from filterloop.runtime.request import Request
from filterloop.tasks.model import starting_model


@deployed_flow("compare")
def compare(
    config: str = "demo",
    overrides: list[str] | None = None,
    arms: list[str] | None = None,
    seeds: int = 3,
    by: Measure = "tokens",
    target: float | None = None,
) -> dict[str, Any]:
    """Run a config and its controls at equal compute, and return how they differ on the test split.

    Args:
        config: A recipe's name, or the path of a YAML file on the worker's machine.
        overrides: Settings to change in every arm, each as key=value.
        arms: The controls' policies. By default none and random.
        seeds: How many seeds each arm runs with, counting from the config's.
        by: What is kept equal: tokens, or device-seconds.
        target: The validation score that each arm's compute is read off at. By default the first control's last.
    """
    never_reuse_earlier_attempts(_arm)
    settings, controls = load_config(config, overrides or ()), control_arms(config, overrides or (), arms or ())
    own: dict[int, RunSummary] = {}
    others: dict[str, dict[int, RunSummary]] = {name: {} for name in controls}
    for seed in seeds_from(settings, seeds):
        common = [*(overrides or ()), f"seed={seed}"]
        own[seed] = _arm(config, common, f"{settings.filter.policy}, seed {seed}", None)
        for name, changes in controls.items():
            allowance = Allowance(own[seed], by, copies_pool_sizes=name == "random")
            all_changes = [*common, *changes, *allowance.first_overrides()]
            others[name][seed] = _arm(config, all_changes, f"{name}, seed {seed}", allowance)
    comparison = compare_arms([(settings.filter.policy, own), *others.items()], by, target)
    keep_comparison(comparison)
    return comparison.model_dump(mode="json")


@flow(
    name="arm",
    flow_run_name=lambda: named(flow_run.parameters["title"]),
    validate_parameters=False,
    persist_result=False,
)
def _arm(config: str, overrides: list[str], title: str, allowance: Allowance | None) -> RunSummary:
    with open_run(Request(config, overrides, kind="arm")) as run:
        run.display.say(f"Arm {title}: run {run.record.summary.run}.")
        run_loop(run, starting_model(run), next_round_rule(run, allowance))
    return require_whole(run.record.summary, is_control=allowance is not None)
