"""The supervised stages: SFT, the reward model, and the process reward model that an evaluation trains."""

from pathlib import Path
from typing import Literal

from filterloop.config.align import FitConfig, RewardModelConfig, SftConfig
from filterloop.config.align_defaults import pairs_data, sft_data
from filterloop.config.evaluation import PrmTrainingConfig
from filterloop.config.evaluation_views import with_model
from filterloop.config.task import DataConfig, PromptConfig
from filterloop.errors import BadInput
from filterloop.media.models import family_of
from filterloop.records.checkpoints import Checkpoint, FitFolder
from filterloop.records.events import Event
from filterloop.records.intake import Splits
from filterloop.records.jobs import FitJob, Replies
from filterloop.report.intake import describe_replies
from filterloop.runtime.curves import Curve
from filterloop.runtime.keys import rendering_inputs
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, stage
from filterloop.runtime.workers import start_worker
from filterloop.store.cache import Workspace
from filterloop.tasks.intake import describe_reading, given_prompt_inputs
from filterloop.tasks.model import language_model


@stage("sft")
def sft(run: Run, start: Checkpoint, replies: Splits) -> Stage[FitFolder]:
    assert run.config.align
    return describe_fitting(
        run, "sft", run.config.align.sft, start, replies, sft_data(run.config) or pairs_data(run.config)
    )


@stage("reward_model")
def reward_model(run: Run, start: Checkpoint, pairs: Splits) -> Stage[FitFolder]:
    assert run.config.align
    return describe_fitting(run, "reward_model", run.config.align.reward_model, start, pairs, pairs_data(run.config))


def describe_fitting(
    run: Run,
    objective: Literal["sft", "reward_model", "prm"],
    settings: FitConfig,
    start: Checkpoint,
    replies: Splits,
    data: DataConfig,
) -> Stage[FitFolder]:
    config = run.config.model_copy(update={"train": settings.as_train(run.config.train), "data": data})
    placement, digests, report = run.placer.training(config), run.digests, replies.report
    samples, held_out = replies.file("train"), replies.file("test") if report.test else None
    curve = Curve(run, objective)

    def compute(workspace: Workspace) -> None:
        output = FitFolder(workspace.output)
        if not output.report_file.exists():  # else an earlier attempt ended between training and publishing
            run.stop_if_due()
            job = FitJob(
                objective=objective,
                separator=settings.separator if isinstance(settings, PrmTrainingConfig) else None,
                sft=settings if isinstance(settings, SftConfig) else SftConfig(),
                regularization=settings.regularization if isinstance(settings, RewardModelConfig) else 0,
                trainer=config.align.trainer if config.align else "auto",
                config=config,
                runtime=placement.runtime,
                checkpoint=start,
                checkpoint_digest=digests.weights(start),
                tokenizer=start.model,
                longest_prompt_tokens=report.longest_prompt_tokens,
                media=replies.media_access(run.home.media_cache),
                round=0,
                reference=start,
                samples=samples,
                pool=samples,
                held_out=held_out,
                output=output.folder,
                resume_points=workspace.folder / "resume",
            )
            title = "SFT" if objective == "sft" else "Training the reward model"
            worker = start_worker(run, workspace, title, "fit", job, placement.as_one_job())
            worker.wait(lambda event: _relay(run, curve, workspace, event), run.stop_if_due)
        metrics = {f"held_out/{name}": value for name, value in output.report.held_out.items()}
        run.tracking.log_metrics(workspace.mlflow_run, metrics)

    inputs = {
        "weights": digests.weights(start),
        "trust_remote_code": config.trust_remote_code,
        "samples": digests.file(samples),
        "held out": held_out and digests.file(held_out),
        objective: settings.keyed(),
        "prompt": given_prompt_inputs(config),
        "runtime": placement.runtime.model_dump(),
        "libraries": placement.libraries,
        "seed": config.seed,
        **rendering_inputs(run, start.model, placement),
    }
    return curve.completed_by(Stage(2, inputs, compute, FitFolder))


def _relay(run: Run, curve: Curve, workspace: Workspace, event: Event) -> None:
    if event.kind == "notice":
        run.display.say(event.message)
    elif event.kind == "progress":
        curve.follow(workspace, event)
        run.display.advance(event.done, event.total, "steps", f", loss {event.metrics['loss']:.3f}")


def train_prm(run: Run, known: dict[str | None, Checkpoint]) -> FitFolder:
    """Train a process reward model on replies with labelled steps. `known` has the models that the arms have found."""
    assert run.config.evaluate
    settings = run.config.evaluate.train_prm
    assert settings
    start = known.get(settings.model) or language_model(run, with_model(run.config, settings.model))
    if family_of(start.model):
        raise BadInput("a process reward model reads only text. Name a text model in its `model`.")
    own = {
        "data": DataConfig(train=settings.data, test=settings.held_out),
        "prompt": PromptConfig(**run.config.prompt.model_dump(include={"system", "template", "chat_template_args"})),
        "reward": [],
        "evaluate": None,
    }
    run = run.seeing(run.config.model_copy(update=own))
    return _prm(run, start, _steps(run, start, settings), settings)


@stage("steps", parts=["evaluation"])
def _steps(run: Run, start: Checkpoint, settings: PrmTrainingConfig) -> Stage[Splits]:
    def read(folder: Path) -> Splits:
        for line in describe_replies(Splits(folder).report, "labelled replies"):
            run.display.say(line)
        return Splits(folder)

    return describe_reading(
        run, run.config, start, read, Replies(kind="steps", setting="data", separator=settings.separator)
    )


@stage("prm", parts=["evaluation"])
def _prm(run: Run, start: Checkpoint, steps: Splits, settings: PrmTrainingConfig) -> Stage[FitFolder]:
    return describe_fitting(run, "prm", settings, start, steps, run.config.data)
