"""`filterloop check`: all that can be known before compute is spent. It keeps only downloads and the media cache."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from filterloop.api.check.evaluation import describe_evaluation, evaluation_stages, with_evaluation_defaults
from filterloop.api.check.preflight import require_runnable
from filterloop.api.check.rehearsal import Rehearsal, ScratchJobs, folder_for_scratch
from filterloop.config.align_defaults import trains_reward_model
from filterloop.config.loading import every_round, for_round, load_config_to_run
from filterloop.config.schema import Config
from filterloop.curriculum import outside
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.policies import policy_of
from filterloop.data.prompts.model_limits import context_tokens
from filterloop.errors import BadInput
from filterloop.launch.placement import DescribedMachine, Placement, Placer
from filterloop.media.models import family_of
from filterloop.memory.cures import gib
from filterloop.memory.plan import MemoryPlan
from filterloop.records.intake import IntakeReport
from filterloop.report.check import describe_plan, project
from filterloop.report.intake import describe_intake, describe_replies
from filterloop.report.plan import Plan
from filterloop.runtime.preflight import Findings, Upcoming, alignment_stages, examine, loop_stages
from filterloop.runtime.reward_models import critic_for, describe_reward_models

_ANOTHER_MACHINE = "`--gpus 8x80` plans for a machine with eight 80 GB GPUs."


@dataclass(frozen=True)
class Checked:
    lines: list[str]
    fields: dict[str, Any]
    """The same findings, as `--json` gives them."""
    closing: list[str]
    """The last lines of the text. They hold the user's data, and never a warning."""


def check(name: str, overrides: list[str], *, trial: bool, gpus: str | None = None) -> Checked:
    """Raise BadInput for a config that cannot run."""
    machine = None if gpus is None else DescribedMachine.parse(gpus)
    if machine and trial:
        raise BadInput(
            "--trial takes real steps on the real devices, and --gpus only describes some. Give one of them."
        )
    config, where = load_config_to_run(name, overrides), f" on {machine}" if machine else ""
    if trial and config.only_evaluates:
        raise BadInput("--trial takes training steps, and this config only evaluates.")
    with (
        redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory(dir=None if machine else folder_for_scratch(config)) as scratch,
        closing(Placer(Path(scratch), machine)) as placer,
    ):
        jobs = ScratchJobs(placer, Path(scratch))
        if not config.only_evaluates:
            return _check_training(config, placer, jobs, f"{name} is ready to run{where}.", trial=trial)
        lines = list(describe_evaluation(config))
        config = with_evaluation_defaults(config, jobs)
        of_memory, plans = _check_memory(evaluation_stages(config, placer, jobs), placer)
        fields = {"config": config.model_dump(mode="json"), "memory": plans}
        return Checked([*lines, *of_memory], fields, ["", f"{name} is ready for `filterloop evaluate`{where}."])


def _check_training(config: Config, placer: Placer, jobs: ScratchJobs, verdict: str, *, trial: bool) -> Checked:
    require_runnable(config)
    if trial and any(settings.train.outside.command for settings in every_round(config)):
        raise BadInput("--trial measures filterloop's own trainer, and train.outside.command names another.")
    if trial and trains_reward_model(config):
        raise BadInput("--trial needs the reward model, which is yet to be trained. Name one in reward.model.")
    reward_models = list(describe_reward_models(config))
    placer.require_all_rounds(config)
    start = jobs.starting_model(config, weights=trial)
    if family_of(start.model):
        placer.require_media_libraries(config)
    found = Rehearsal(config, placer, jobs, start)
    config = found.loop.config
    data, report, pairs, sft_rows = found.data, found.data.report, found.pairs, found.examples or found.pairs
    if report.train < config.filter.min_samples:
        raise BadInput(f"There are {report.train} training samples, fewer than filter.min_samples.")

    first = for_round(config, 0)
    training, inference = placer.training(first), placer.inference(first)
    lines = [
        *_describe_alignment(config, found),
        *describe_intake(report),
        *reward_models,
        *describe_evaluation(config),
    ]
    lines += [*_describe_round(first, report, training, inference), *placer.idle_devices(config)]
    stages = [*alignment_stages(config, placer, start, sft_rows, pairs)] if config.align else []
    stages += [*loop_stages(config, placer, start, report), *evaluation_stages(config, placer, jobs)]
    if first.train.ppo.critic or not trains_reward_model(first):
        start = start.model_copy(update={"critic": critic_for(first, start, lines.append)})
    elif first.train.algorithm == "ppo":
        lines.append("The critic starts as the reward model.")
    if data.ptx:
        counts, *more = describe_replies(data.ptx.report, "examples")
        lines += [f"PTX {counts.lower()}", *more]
    if data.similarity:
        lines.append(_describe_similarity(Similarity.read(data.similarity)))
    of_memory, plans = _check_memory(stages, placer)
    peak = max((one["peak_bytes"] for one in plans), default=None)
    plan = Plan.of(config, report, context_tokens(start.model), peak)
    ptx = data.ptx if first.train.mixes_in_ptx else None
    projection = project(config, plan, jobs.trial(first, start, data.splits, ptx)) if trial else None

    runtimes = {"train": training.runtime.model_dump(), "infer": inference.runtime.model_dump()}
    fields = {"config": config.model_dump(mode="json"), "data": report.model_dump(), **runtimes}
    fields |= {"plan": plan.model_dump()}
    fields |= {"pairs": pairs.report.model_dump()} if pairs else {}
    longest = "with what reset says, one may have" if report.room_for_reset else "the longest has"
    heading = f"The first prompt, as the model sees it ({longest} {report.longest_prompt_tokens} tokens):"
    example = ["", heading, report.example_prompt, "", *report.example_media]
    return Checked(
        [*lines, "", *plan.describe(trains_outside=bool(first.train.outside.command)), *of_memory],
        fields | {"memory": plans, "trial": projection and projection.model_dump()},
        [*(projection.describe() if projection else ()), *example, verdict],
    )


def _describe_alignment(config: Config, found: Rehearsal) -> Iterator[str]:
    if not (settings := config.align):
        return
    for kind, replies in (("pairs", found.pairs), ("examples", found.examples)):
        yield from describe_replies(replies.report, kind) if replies else ()
    for title, stage, rows in (
        ("SFT", settings.sft, settings.sft.enabled and (found.examples or found.pairs)),
        ("The reward model", settings.reward_model, trains_reward_model(config) and found.pairs),
    ):
        if rows:
            steps = stage.as_train(config.train).steps_in_round(rows.report.train)
            yield f"{title} takes {steps} steps of {stage.batch_size} rows."
        else:
            yield f"{title} is skipped."


def _describe_similarity(similarity: Similarity) -> str:
    if features := similarity.features():
        return f"The curriculum predicts a sample's difficulty from similar samples, by: {', '.join(features)}."
    return "The samples differ in no source, length or column. filter.similar.embedding compares their text."


def _describe_round(config: Config, report: IntakeReport, training: Placement, inference: Placement) -> list[str]:
    def where(placement: Placement, workers: str) -> str:
        runtime = placement.runtime
        return f"{runtime.engine} on {runtime.device} in {runtime.dtype}; {workers}: {placement.workers}"

    train = config.train
    rollouts = sum(report.validation.values()) * config.select.rollouts
    plan = policy_of(config).scoring
    rollouts += plan.most_rollouts(report.train, report.train)
    bound = "up to " if plan.later_rollouts(report.train) else ""
    subset = f", {train.trained_rollouts} of them trained" if train.trained_rollouts else ""
    lines = [
        f"Round 0 trains for {train.steps_in_round(report.train)} steps of {train.prompts_per_step} prompts x "
        f"{train.group_size} rollouts{subset} ({where(training, 'processes')}).",
        f"It then makes {bound}{rollouts} rollouts to score and validate ({where(inference, 'shards')}).",
    ]
    if train.outside.command:
        lines[0] = outside.describe_round(config)
    if not report.validation:
        why = "With too few samples to hold any out" if config.data.validation else "Without data.validation"
        lines.append(f"{why}, there is no baseline, and the last round's checkpoint counts as the best.")
    if config.filter.policy in ("random", "gaussian") and not config.filter.max_samples:
        lines.append(
            f"Without filter.max_samples, {config.filter.policy} has nothing to draw, and keeps all that it may."
        )
    return lines


def _check_memory(stages: Iterable[Upcoming], placer: Placer) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the memory plans as lines and as JSON. Before a refusal, print them to standard error."""
    findings = examine(stages, placer, all_plans=True)
    lines = _describe_memory(findings)
    try:
        findings.require_all_to_fit()
    except BadInput:
        print("\n".join([*lines, ""]), file=sys.stderr)
        raise
    return lines, [{"title": title, **plan.as_json()} for title, plan in findings.plans]


def _describe_memory(findings: Findings) -> list[str]:
    plans = [plan for _, plan in findings.plans]
    lines = [line for title, plan in findings.plans for line in ("", *describe_plan(title, plan))] + findings.notes
    if any(not plan.work.on_cpu and not plan.work.hardware.device_bytes for plan in plans):
        lines.append(
            f"The devices' size is not known here, so each worker chooses its own strategy. {_ANOTHER_MACHINE}"
        )
    if (needed := max(map(_of_this_host, plans), default=0)) > (present := psutil.virtual_memory().total):
        lines.append(f"Warning: that is {gib(needed)}, and this machine has {gib(present)}. {_ANOTHER_MACHINE}")
    return lines


def _of_this_host(plan: MemoryPlan) -> float:
    is_here = plan.work.on_cpu and plan.work.config.compute.launcher == "local"
    return plan.peak * plan.work.hardware.processes if is_here else 0
