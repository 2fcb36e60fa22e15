"""What a model's config alone rules out. `check` and a run both ask here, before anything is generated or trained."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ParamSpec, TypeVar

from filterloop.config.align import FitConfig
from filterloop.config.align_defaults import trains_reward_model
from filterloop.config.loading import for_round
from filterloop.config.schema import Config
from filterloop.config.task import TO_BE_TRAINED
from filterloop.config.training import NEW_CRITIC
from filterloop.errors import BadInput
from filterloop.launch.placement import Placement, Placer
from filterloop.launch.vllm_support import require_vllm_support
from filterloop.launch.workers import Worker
from filterloop.memory.cures import why_it_cannot_fit
from filterloop.memory.plan import MemoryPlan, plan_memory
from filterloop.memory.workloads import TITLES, Hardware, Kind, Workload, reward_models_on_the_device
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import IntakeReport, Splits
from filterloop.records.jobs import JobFolder, ShapesJob
from filterloop.records.shapes import ModelShape, Shapes
from filterloop.runtime.reward_models import critic_for, reward_model_folder
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, StageTask
from filterloop.store.cache import Workspace

T = TypeVar("T")
P = ParamSpec("P")
# A shape depends only on the text of the model's config. A string in place of a shape says why there is none.
_known_shapes: dict[tuple[bytes, bool], ModelShape | str] = {}


@dataclass(frozen=True)
class Upcoming:
    """A stage that will load a model."""

    kind: Kind
    config: Config
    placement: Placement
    model: Path
    longest_prompt_tokens: int
    has_media: bool = False
    critic: Path | None = None
    reward_models: Sequence[Path] = ()
    qualifier: str = ""
    """The words that tell this stage from others of its kind, such as "in round 2"."""
    fills_the_context: bool = False
    """Whether prompts may grow to the model's context, as those of games do."""
    adapter: Path | None = None

    @property
    def title(self) -> str:
        return f"{TITLES[self.kind]} {self.qualifier}".strip()

    @property
    def models(self) -> list[Path]:
        return [self.model, *filter(None, [self.critic]), *self.reward_models]


@dataclass
class Findings:
    plans: list[tuple[str, MemoryPlan]] = field(default_factory=list)
    """Each plan comes with its stage's title."""
    notes: list[str] = field(default_factory=list)

    def require_all_to_fit(self) -> None:
        if reasons := list(filter(None, (why_it_cannot_fit(plan, title) for title, plan in self.plans))):
            raise BadInput("\n".join(reasons))


def require_workable(stages: Iterable[Upcoming], placer: Placer) -> None:
    examine(stages, placer).require_all_to_fit()


def examine(stages: Iterable[Upcoming], placer: Placer, *, all_plans: bool = False) -> Findings:
    """Unless `all_plans` are wanted, a stage is planned only if its devices' size is known, and so can refuse it."""
    stages = list(stages)
    for stage in stages:
        if stage.kind in ("train", "infer"):
            start = Checkpoint(model=stage.model, adapter=stage.adapter)
            require_vllm_support(stage.config, stage.placement.runtime, start, trains=stage.kind == "train")
    planned = [one for one in stages if _loads_a_model(one) and (all_plans or one.placement.device_bytes)]
    findings = Findings()
    for stage, shapes in zip(planned, _read_shapes(planned, placer), strict=True):
        if isinstance(shapes, str):
            findings.notes.append(f"{stage.title} has no memory plan, because {shapes}.")
        else:
            findings.plans.append((stage.title, plan_memory(_workload(stage, shapes))))
    return findings


def loop_stages(
    config: Config, placer: Placer, start: Checkpoint, report: IntakeReport, first_round: int = 0
) -> Iterator[Upcoming]:
    """Yield training and inference, once for each set of settings that they will run with."""
    rounds = range(first_round, max(config.rounds, first_round + 1))  # a control arm may run more rounds
    own = [number for number in rounds if number in config.per_round]
    # The baseline and the test have the common settings, whatever the rounds have.
    for number in (None, *own):
        settings, qualifier = for_round(config, number), "" if number is None else f"in round {number}"
        if not settings.train.outside.command and (number is not None or len(own) < len(rounds)):
            stage = _generating("train", settings, placer.training(settings), start, report)
            yield replace(stage, critic=_critic(settings, start), qualifier=qualifier)
        inference = _generating("infer", settings, placer.inference(settings), start, report)
        if number is None or (settings.infer, settings.compute) != (config.infer, config.compute):
            yield replace(inference, qualifier=qualifier)


def scoring_stages(config: Config, placer: Placer, start: Checkpoint, report: IntakeReport) -> Iterator[Upcoming]:
    yield _generating("infer", config, placer.inference(config), start, report)


def alignment_stages(
    config: Config, placer: Placer, start: Checkpoint, sft_rows: Splits | None, pairs: Splits | None
) -> Iterator[Upcoming]:
    """Yield SFT and the reward model's training, if they have rows."""
    assert config.align
    if config.align.sft.enabled and sft_rows:
        yield _fitting("sft", config, config.align.sft, placer, start, sft_rows.report)
    if trains_reward_model(config) and pairs:
        yield _fitting("reward_model", config, config.align.reward_model, placer, start, pairs.report)


def stages_from_alignment(
    config: Config, placer: Placer, start: Checkpoint, sft_rows: Splits | None, pairs: Splits | None
) -> Iterator[Upcoming]:
    yield from alignment_stages(config, placer, start, sft_rows, pairs)
    rows = pairs or sft_rows
    assert rows
    # The loop's prompts are taken in later. What cannot fit with the shortest is refused now.
    yield from loop_stages(config, placer, start, rows.report.model_copy(update={"longest_prompt_tokens": 1}))


def fitting_config(config: Config, settings: FitConfig) -> Config:
    return config.model_copy(update={"train": settings.as_train(config.train)})


def reward_model_folders(config: Config, placement: Placement, policy: Path) -> list[Path]:
    """Return the reward models that share the device. One that `align` has yet to train has the policy's shape."""
    return [
        policy if str(part.model).startswith(TO_BE_TRAINED) else reward_model_folder(part, config)
        for part in reward_models_on_the_device(config, placement.runtime)
    ]


def _fitting(
    kind: Kind, config: Config, settings: FitConfig, placer: Placer, start: Checkpoint, report: IntakeReport
) -> Upcoming:
    own, has_media = fitting_config(config, settings), any(report.most_media.values())
    return Upcoming(kind, own, placer.training(own), start.model, report.longest_prompt_tokens, has_media)


def _generating(kind: Kind, config: Config, placement: Placement, start: Checkpoint, report: IntakeReport) -> Upcoming:
    reward_models, has_media = reward_model_folders(config, placement, start.model), any(report.most_media.values())
    longest = report.longest_prompt_tokens
    return Upcoming(
        kind, config, placement, start.model, longest, has_media, None, reward_models, adapter=start.adapter
    )


def _critic(config: Config, start: Checkpoint) -> Path | None:
    if (
        config.train.algorithm == "ppo"
        and trains_reward_model(config)
        and config.train.ppo.critic in (None, NEW_CRITIC)
    ):
        return start.model
    critic = critic_for(config, start, say=lambda message: None)
    return critic.model if critic else None


def _loads_a_model(stage: Upcoming) -> bool:
    """A server has its own memory, and a user's engine is not known."""
    return stage.kind != "infer" or stage.placement.runtime.engine in ("transformers", "vllm")


def _workload(stage: Upcoming, shape_of: Callable[[Path], ModelShape]) -> Workload:
    placement, model, longest = stage.placement, shape_of(stage.model), stage.longest_prompt_tokens
    if stage.fills_the_context and model.context:
        longest = max(longest, model.context - stage.config.prompt.max_completion_tokens)
    processes = 1 if stage.kind in ("infer", "verify") else placement.workers
    return Workload(
        stage.kind,
        stage.config,
        placement.runtime,
        Hardware(processes, placement.device_bytes, "deepspeed" in placement.interpreter.versions),
        model,
        longest,
        stage.has_media,
        shape_of(stage.critic) if stage.critic else None,
        tuple(map(shape_of, stage.reward_models)),
        bool(stage.config.align and stage.config.align.sft.replies == "both"),
    )


def _read_shapes(stages: Sequence[Upcoming], placer: Placer) -> list[Callable[[Path], ModelShape] | str]:
    """Return each stage's shapes, or why one of its models has none. One worker reads all that are new."""
    if not stages:
        return []
    config = stages[0].config
    keys = {
        folder: ((folder / "config.json").read_bytes(), config.trust_remote_code)
        for stage in stages
        for folder in stage.models
    }
    if new := [folder for folder, key in keys.items() if key not in _known_shapes]:
        with tempfile.TemporaryDirectory() as scratch:
            job = ShapesJob(config=config, models=new, output=Path(scratch) / "shapes.json")
            Worker("Reading the model's config", job, JobFolder(Path(scratch) / "job"), *placer.here(config)).wait()
            read = Shapes.read(job.output)
        _known_shapes.update({keys[Path(folder)]: one for folder, one in (read.found | read.failures).items()})
    known = {folder: _known_shapes[key] for folder, key in keys.items()}
    shapes = {folder: shape for folder, shape in known.items() if isinstance(shape, ModelShape)}
    failures = ([str(known[folder]) for folder in stage.models if folder not in shapes] for stage in stages)
    return [reasons[0] if reasons else shapes.__getitem__ for reasons in failures]


def after_preflight(task: StageTask[P, T], upcoming: Callable[[], Iterable[Upcoming]]) -> StageTask[P, T]:
    """Make a stage refuse a run that cannot work before it computes. `upcoming` gives it and the stages after it."""

    def describe(run: Run, /, *arguments: P.args, **options: P.kwargs) -> Stage[T]:
        stage = task.describe(run, *arguments, **options)

        def compute(workspace: Workspace) -> None:
            require_workable(upcoming(), run.placer)
            stage.compute(workspace)

        return replace(stage, compute=compute)

    return replace(task, describe=describe)
