"""From preference data to an aligned model."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from filterloop.config.align_defaults import sft_data, trains_reward_model
from filterloop.flows.deployed import deployed_flow
from filterloop.flows.loop import run_loop
from filterloop.flows.preflight import after_preflight
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import Splits
from filterloop.runtime.lifetime import open_run
from filterloop.runtime.preflight import Upcoming, alignment_stages, loop_stages
from filterloop.runtime.reporting import report_pairs, report_reward_model, report_sft
from filterloop.runtime.request import Request
from filterloop.runtime.reward_models import critic_for
from filterloop.runtime.run import Run
from filterloop.tasks.fit import reward_model, sft
from filterloop.tasks.model import starting_model
from filterloop.tasks.replies import examples, preferences


@deployed_flow("align")
def align(
    config: str = "demo-align",
    overrides: list[str] | None = None,
    resume: str | None = None,
    from_round: int | None = None,
    rerun: list[str] | None = None,
) -> dict[str, Any]:
    """SFT, a reward model, and the filter loop against it. Returns the run's summary.

    Args:
        config: A recipe's name, or the path of a YAML file on the worker's machine.
        overrides: Settings to change, each as key=value, such as align.sft.enabled=false.
        resume: An earlier run to go on with, by the 8 characters that end its name. Its settings replace the config.
        from_round: With resume: keep that run's rounds before this one, whatever has changed.
        rerun: Stages to compute although they are cached, each as reward_model or as train:2.
    """
    with open_run(Request(config, overrides or (), resume, from_round, rerun or (), aligns=True)) as run:
        loop, policy = _before_the_loop(run)
        run_loop(loop, lambda number, state: number < run.config.rounds, start=policy)
    return run.record.summary.model_dump(mode="json")


def _before_the_loop(run: Run) -> tuple[Run, Checkpoint]:
    settings, policy = run.config.align, starting_model(run)
    assert settings
    critic_for(run.config, policy, say=lambda message: None)  # one that is named and unfit should fail before SFT
    pairs = taught = None
    if settings.preferences:
        run = run.with_pairs(pairs := preferences(run, policy))
        report_pairs(run, pairs)
    if settings.sft.enabled:
        own = sft_data(run.config)
        taught = examples(run, policy, own, "align.sft.data") if own else pairs
    if taught:
        tuned = after_preflight(sft, partial(_upcoming, run, policy, taught, pairs))(run, policy, taught)
        report_sft(run, tuned)
        policy = Checkpoint(model=tuned.model)
    if trains_reward_model(run.config):
        assert pairs
        judge = after_preflight(reward_model, partial(_upcoming, run, policy, None, pairs))(run, policy, pairs)
        report_reward_model(run, judge)
        run = run.with_reward_model(judge.model)
    return run, policy


def _upcoming(run: Run, start: Checkpoint, taught: Splits | None, pairs: Splits | None) -> Iterator[Upcoming]:
    yield from alignment_stages(run.config, run.placer, start, taught, pairs)
    rows = pairs or taught
    assert rows
    # The loop's prompts are taken in later. What cannot fit with the shortest is refused now.
    yield from loop_stages(run.config, run.placer, start, rows.report.model_copy(update={"longest_prompt_tokens": 1}))
