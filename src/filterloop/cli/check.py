"""`filterloop check`: all that can be known before compute is spent. It stores nothing and starts no server."""

import json
import sys
import tempfile
from contextlib import closing, redirect_stdout
from pathlib import Path

from filterloop.cli.preflight import load_checked
from filterloop.config.loading import for_round
from filterloop.config.schema import Config
from filterloop.curriculum.policies import load_policy
from filterloop.errors import BadInput
from filterloop.launch.local import LocalLauncher, Resources
from filterloop.launch.placement import Placement, Placer
from filterloop.launch.workers import Worker
from filterloop.records.jobs import IntakeJob, JobFolder, TinyModelJob
from filterloop.records.samples import IntakeReport, Splits
from filterloop.report.intake import describe_intake
from filterloop.report.text import printable
from filterloop.store.hub import TINY_MODEL, find_model


def check_config(name: str, overrides: list[str], *, as_json: bool) -> None:
    with (
        redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory() as scratch,
        closing(LocalLauncher(Path(scratch))) as launcher,
    ):
        config = load_checked(name, overrides)
        placer = Placer(launcher)
        placer.require_all_rounds(config)
        report = _intake(config, launcher, Path(scratch))
        if report.train < config.filter.min_samples:
            raise BadInput(f"There are {report.train} training samples, fewer than filter.min_samples.")
        first = for_round(config, 0)
        training, inference = placer.training(first), placer.inference(first)
        lines = [*describe_intake(report), *_describe_round(first, report, training, inference)]
    if as_json:
        runtimes = {"train": training.runtime.model_dump(), "infer": inference.runtime.model_dump()}
        print(json.dumps({"config": config.model_dump(mode="json"), "data": report.model_dump(), **runtimes}, indent=1))
        return
    heading = f"The first prompt, as the model sees it (the longest has {report.longest_prompt_tokens} tokens):"
    print(printable("\n".join([*lines, "", heading, report.example_prompt, "", f"{name} is ready to run."])))


def _intake(config: Config, launcher: LocalLauncher, scratch: Path) -> IntakeReport:
    resources = Resources(config.train.python)
    if config.model == TINY_MODEL:
        tokenizer = scratch / "model"
        Worker(
            "Building the model", TinyModelJob(output=tokenizer), JobFolder(scratch / "build"), resources, launcher
        ).wait()
    else:
        tokenizer = find_model(config, weights=False).model
    job = IntakeJob(config=config, tokenizer=tokenizer, output=scratch / "splits")
    Worker("Intake", job, JobFolder(scratch / "intake"), resources, launcher).wait()
    return Splits(job.output).report


def _describe_round(config: Config, report: IntakeReport, training: Placement, inference: Placement) -> list[str]:
    def where(placement: Placement, workers: str) -> str:
        runtime = placement.runtime
        return f"{runtime.engine} on {runtime.device} in {runtime.dtype}; {workers}: {placement.workers}"

    train = config.train
    rollouts = sum(report.validation.values()) * config.select.rollouts
    if load_policy(config.filter.policy).reads_scores:
        rollouts += report.train * config.score.rollouts
    lines = [
        f"Round 0 trains for {train.steps_in_round(report.train)} steps of {train.prompts_per_step} prompts x "
        f"{train.group_size} rollouts ({where(training, 'processes')}).",
        f"It then makes {rollouts} rollouts to score and validate ({where(inference, 'shards')}).",
    ]
    if not report.validation:
        lines.append("Without data.validation, the last round's checkpoint counts as the best.")
    if config.filter.policy in ("random", "gaussian") and not config.filter.max_samples:
        lines.append(
            f"Without filter.max_samples, {config.filter.policy} has nothing to draw, and keeps all that it may."
        )
    return lines
