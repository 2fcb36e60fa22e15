"""A config against arms that differ from it in their filter policy or in any other setting."""

from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from filterloop.comparison.arms import Allowance, plan_arms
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
from filterloop.store.relocation import open_home
from filterloop.tasks.model import starting_model


@deployed_flow("compare")
def compare(
    config: str = "demo",
    overrides: list[str] | None = None,
    arms: list[str] | None = None,
    seeds: int = 3,
    by: Measure = "tokens",
    target: float | None = None,
    equal_compute: bool = True,
) -> dict[str, Any]:
    """Run a config and other arms with several seeds, and return how they differ on the test split.

    Args:
        config: A recipe's name, or the path of a YAML file on the worker's machine.
        overrides: Settings to change in every arm, each as key=value.
        arms: The other arms, each a policy, key=value settings or both. By default none and random.
        seeds: How many seeds each arm runs with, counting from the config's.
        by: What is kept equal: tokens, or device-seconds.
        target: The validation score that each arm's compute is read off at. By default the first control's last.
        equal_compute: Run each arm until it has spent the config's compute. If false, each runs its own rounds.
    """
    never_reuse_earlier_attempts(_arm)
    settings = load_config(config, overrides or ())
    own, *others = plans = plan_arms(config, overrides or (), arms or (), equal_compute=equal_compute)
    runs: list[dict[int, RunSummary]] = [{} for _ in plans]
    for seed in seeds_from(settings, seeds):
        runs[0][seed] = _arm(config, [*(overrides or ()), f"seed={seed}"], f"{own.name}, seed {seed}", None)
        for arm, its_runs in zip(others, runs[1:], strict=True):
            allowance = Allowance.after(open_home(), runs[0][seed], by, arm.copies_pool_sizes)
            changes = [*(overrides or ()), *arm.overrides, *allowance.first_overrides(), f"seed={seed}"]
            its_runs[seed] = _arm(config, changes, f"{arm.name}, seed {seed}", allowance if equal_compute else None)
    comparison = compare_arms(open_home(), list(zip(plans, runs, strict=True)), by, target, equal_compute=equal_compute)
    keep_comparison(comparison)
    return comparison.model_dump(mode="json")


@flow(
    name="arm",
    flow_run_name=lambda: named(flow_run.parameters["title"]),
    validate_parameters=False,
    persist_result=False,
)
def _arm(config: str, overrides: list[str], title: str, allowance: Allowance | None) -> RunSummary:
    with open_run(Request(config, overrides, kind="arm"), arm=title) as run:
        run.display.say(f"Arm {title}: run {run.record.summary.run}.")
        run_loop(run, starting_model(run), next_round_rule(run, allowance))
    return require_whole(run.record.summary, is_control=allowance is not None)
