"""Scoring alone, for use beside any trainer."""

from typing import Any

from filterloop.flows.deployed import deployed_flow
from filterloop.flows.order import run_scoring
from filterloop.runtime.lifetime import open_run
from filterloop.runtime.request import Request
from filterloop.tasks.model import starting_model


@deployed_flow("score")
def score_samples(config: str = "demo", overrides: list[str] | None = None, rerun: bool = False) -> dict[str, Any]:
    """Score a config's model on its training samples, and return the run's summary.

    Args:
        config: A recipe's name, or the path of a YAML file on the worker's machine.
        overrides: Settings to change, each as key=value, such as score.rollouts=4.
        rerun: Generate the rollouts again although they are cached.
    """
    with open_run(Request.to_score(config, overrides or (), rerun=rerun)) as run:
        run_scoring(run, starting_model(run))
    return run.record.summary.model_dump(mode="json")
