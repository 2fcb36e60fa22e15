"""Deciding the defaults that need the model or the data. A run saves each, so that a resume or a fork keeps it."""

from collections.abc import Sequence
from typing import Any

from filterloop.config.defaults import COMPLETION_TOKENS, STEPS, completion_tokens, decided, round_steps
from filterloop.config.loading import load_config, save_config
from filterloop.config.schema import Config
from filterloop.config.task import AUTO
from filterloop.curriculum.feasibility import require_feasible
from filterloop.data.prompts.model_limits import context_tokens, reasons_first
from filterloop.errors import BadInput
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import IntakeReport
from filterloop.runtime.executor import derived
from filterloop.runtime.run import Run
from filterloop.runtime.stage import side_effect


def model_defaults(config: Config, models: Sequence[Checkpoint]) -> dict[str, Any]:
    """Return the settings that follow from the models. Those that are compared get the same, which fit them all."""
    if COMPLETION_TOKENS not in config.undecided:
        return {}
    contexts = filter(None, (context_tokens(one.model) for one in models))
    reasons = any(reasons_first(one.model, config.prompt) for one in models)
    return {COMPLETION_TOKENS: completion_tokens(config, min(contexts, default=None), reasons=reasons)}


def data_defaults(config: Config, report: IntakeReport) -> dict[str, Any]:
    """Return the settings that follow from the number of samples."""
    return {STEPS: round_steps(config, report.train), "train.epochs": None} if STEPS in config.undecided else {}


def without_automatic_validation(config: Config) -> Config:
    named = {name: spec for name, spec in config.data.validation.items() if spec != AUTO}
    return decided(config, {"data.validation": named})


@derived
def decide_by_model(run: Run, *models: Checkpoint) -> None:
    if values := model_defaults(run.config, models):
        _decide(run, values)
        if run.config.train.loss.overlong_tokens and not run.config.evaluate:
            require_feasible(run.config)


@derived
def decide_by_data(run: Run, report: IntakeReport) -> None:
    if run.config.data.validation.keys() - report.validation.keys():
        try:
            require_feasible(without_automatic_validation(run.config))
        except BadInput as error:
            raise BadInput(f"{error} By default none is held out of these {report.train} samples.") from None
    if values := data_defaults(run.config, report):
        _decide(run, values)


def _decide(run: Run, values: dict[str, Any]) -> None:
    run.config = decided(run.config, values)
    _record(run, values)


@side_effect
def _record(run: Run, values: dict[str, Any]) -> None:
    # The saved config also holds what the run's own lacks, such as the model's commit.
    file = run.record.files.config
    save_config(decided(load_config(str(file)), values), file)
    run.record.files.note_defaults(values)
    with run.unless_mlflow_fails():
        run.tracking.log_parameters(run.mlflow_run, values)
    for key, value in values.items():
        if value is not None:
            run.display.say(f"By default, {key} is {value} for this run.")
