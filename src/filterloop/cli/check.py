"""`filterloop check`: all that can be known before compute is spent. It keeps only downloads and the media cache."""

import json
import sys
import tempfile
from contextlib import closing, redirect_stdout
from functools import partial
from pathlib import Path

from filterloop.api.check.alignment import check_alignment
from filterloop.api.check.evaluation import check_evaluation, describe_evaluation, evaluation_stages
from filterloop.api.check.jobs import ScratchJobs, folder_for_scratch
from filterloop.api.check.memory import check_memory
from filterloop.api.check.ppo import check_ppo
from filterloop.api.check.preflight import require_runnable
from filterloop.config.align_defaults import trains_reward_model
from filterloop.config.evaluation_views import only_evaluates
from filterloop.config.loading import every_round, for_round, load_config_to_run
from filterloop.config.schema import Config
from filterloop.curriculum import outside
from filterloop.curriculum.adaptive.policy import needs_similarity
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.adaptive.waves import most_scoring_rollouts, scoring_plan
from filterloop.errors import BadInput
from filterloop.launch.placement import DescribedMachine, Placement, Placer
from filterloop.media.models import family_of
from filterloop.records.intake import IntakeReport
from filterloop.report.check import project
from filterloop.report.intake import describe_intake
from filterloop.report.text import printable
from filterloop.runtime.preflight import alignment_stages, loop_stages
from filterloop.runtime.reward_models import describe_reward_models


def check_config(name: str, overrides: list[str], *, trial: bool, as_json: bool, gpus: str | None = None) -> None:
    machine = None if gpus is None else DescribedMachine.parse(gpus)
    if machine and trial:
        raise BadInput(
            "--trial takes real steps on the real devices, and --gpus only describes some. Give one of them."
        )
    config = load_config_to_run(name, overrides)
    if only_evaluates(config):
        check_evaluation(name, config, machine, trial=trial, as_json=as_json)
        return
    with (
        redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory(dir=None if machine else folder_for_scratch(config)) as scratch,
        closing(Placer(Path(scratch), machine)) as placer,
    ):
        require_runnable(config)
        if trial and any(settings.train.outside.command for settings in every_round(config)):
            raise BadInput("--trial measures filterloop's own trainer, and train.outside.command names another.")
        if trial and trains_reward_model(config):
            raise BadInput("--trial needs the reward model, which is yet to be trained. Name one in reward.model.")
        reward_models = list(describe_reward_models(config))
        placer.require_all_rounds(config)
        jobs = ScratchJobs(placer, Path(scratch))
        start = jobs.starting_model(config, weights=trial)
        if family_of(start.model):
            placer.require_media_libraries(config)
        take_in = partial(jobs.intake, start)
        pairs, taught, before_the_loop = check_alignment(config, take_in)
        splits = take_in(config, None, pairs)
        report, pairs_report = splits.report, pairs.report if pairs else None
        if report.train < config.filter.min_samples:
            raise BadInput(f"There are {report.train} training samples, fewer than filter.min_samples.")
        first = for_round(config, 0)
        training, inference = placer.training(first), placer.inference(first)
        lines = [*before_the_loop, *describe_intake(report), *reward_models, *describe_evaluation(config)]
        lines += _describe_round(first, report, training, inference)
        lines += placer.idle_devices(config)
        stages = [*alignment_stages(config, placer, start, taught, pairs)] if config.align else []
        stages += [*loop_stages(config, placer, start, report), *evaluation_stages(config, placer, jobs)]
        start, ptx, of_ppo = check_ppo(first, start, partial(take_in, pairs=pairs))
        lines += of_ppo
        lines += [_describe_similarity(jobs.similarity(config, splits))] if needs_similarity(config) else []
        of_memory, plans = check_memory(stages, placer)
        lines += of_memory
        projection = project(config, report, jobs.trial(first, start, splits, ptx)) if trial else None
    if as_json:
        for warning in (line for line in lines if line.lstrip().startswith("Warning")):
            print(warning.strip(), file=sys.stderr)
        runtimes = {"train": training.runtime.model_dump(), "infer": inference.runtime.model_dump()}
        found = {"config": config.model_dump(mode="json"), "data": report.model_dump(), **runtimes}
        found |= {"pairs": pairs_report.model_dump()} if pairs_report else {}
        print(json.dumps(found | {"memory": plans, "trial": projection and projection.model_dump()}, indent=1))
        return
    lines += projection.describe() if projection else []
    heading = f"The first prompt, as the model sees it (the longest has {report.longest_prompt_tokens} tokens):"
    verdict = f"{name} is ready to run{f' on {machine}' if machine else ''}."
    lines += ["", heading, report.example_prompt, "", *report.example_media, verdict]
    print(printable("\n".join(lines)))


def _describe_similarity(similarity: Similarity) -> str:
    if traits := similarity.traits():
        return f"Samples share evidence by: {', '.join(traits)}."
    return "The samples differ in no source, length or column. filter.similar.embedding lets them share evidence."


def _describe_round(config: Config, report: IntakeReport, training: Placement, inference: Placement) -> list[str]:
    def where(placement: Placement, workers: str) -> str:
        runtime = placement.runtime
        return f"{runtime.engine} on {runtime.device} in {runtime.dtype}; {workers}: {placement.workers}"

    train = config.train
    rollouts = sum(report.validation.values()) * config.select.rollouts
    rollouts += most_scoring_rollouts(config, report.train, report.train)
    bound = "up to " * (scoring_plan(config) == "adaptive")
    lines = [
        f"Round 0 trains for {train.steps_in_round(report.train)} steps of {train.prompts_per_step} prompts x "
        f"{train.group_size} rollouts ({where(training, 'processes')}).",
        f"It then makes {bound}{rollouts} rollouts to score and validate ({where(inference, 'shards')}).",
    ]
    if train.outside.command:
        lines[0] = outside.describe_round(config)
    if not report.validation:
        lines.append("Without data.validation, the last round's checkpoint counts as the best.")
    if config.filter.policy in ("random", "gaussian") and not config.filter.max_samples:
        lines.append(
            f"Without filter.max_samples, {config.filter.policy} has nothing to draw, and keeps all that it may."
        )
    return lines
