"""From preference data to an aligned model."""

from typing import Any

from filterloop.flows.deployed import deployed_flow
from filterloop.flows.order import run_alignment
from filterloop.runtime.lifetime import open_run
from filterloop.runtime.request import Request
from filterloop.tasks.model import starting_model


@deployed_flow("align")
def align(
    config: str = "demo-align",
    overrides: list[str] | None = None,
    resume: str | None = None,
    from_round: int | None = None,
    rerun: list[str] | None = None,
    name: str | None = None,
) -> dict[str, Any]:
    """SFT, a reward model, and the filter loop against it. Returns the run's summary.

    Args:
        config: A recipe's name, or the path of a YAML file on the worker's machine.
        overrides: Settings to change, each as key=value, such as align.sft.enabled=false.
        resume: An earlier run to go on with, by its name or its id. Its settings replace the config.
        from_round: With resume: keep that run's rounds before this one, whatever has changed.
        rerun: Stages to compute although they are cached, each as reward_model or as train:2.
        name: A name by which commands and configs can refer to the run.
    """
    with open_run(Request(config, overrides or (), resume, from_round, rerun or (), "align", name or None)) as run:
        run_alignment(run, starting_model(run))
    return run.record.summary.model_dump(mode="json")
