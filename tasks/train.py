"""Train: a round's checkpoints and training rollouts. A rule names one checkpoint as the candidate."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from filterloop.curriculum.evaluation import paired_scores
from filterloop.curriculum.policies import policy_of
from filterloop.curriculum.rules import easiest_first
from filterloop.errors import BadInput
from filterloop.records.checkpoints import Checkpoint, Critic, TrainFolder
from filterloop.records.events import Event
from filterloop.records.jobs import TrainJob
from filterloop.records.ledger import History
from filterloop.records.samples import read_ids, read_samples, write_pool
from filterloop.report.progress import step_text, validation_text
from filterloop.runtime.curves import Curve
from filterloop.runtime.keys import rollout_inputs
from filterloop.runtime.reward_models import critic_for
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, stage
from filterloop.runtime.state import Data, Pool
from filterloop.runtime.warn import StepWatch
from filterloop.runtime.workers import start_worker
from filterloop.store.adapters import base_of, set_base
from filterloop.store.cache import Workspace
from filterloop.store.gc.freed import require_weights
from filterloop.store.manifest import recorded_digest
from filterloop.store.user_code import fingerprint
from filterloop.tasks.outside import describe_outside_training


@stage("train", parts=["round"])
def train(run: Run, data: Data, start: Checkpoint, pool: Pool) -> Stage[Checkpoint]:
    config, settings, digests = run.config, run.config.train, run.digests
    placement = run.placer.training(config)
    reference = data.start if settings.carry.reference else start
    optimizer = start.optimizer if settings.carry.optimizer else None
    notices: list[str] = []
    critic = critic_for(config, start, notices.append)
    ptx = data.ptx if settings.mixes_in_ptx else None
    validation = data.splits.file("validation") if settings.eval_steps or settings.checkpoint == "best" else None
    is_sorted, policy = settings.order == "easiest-first", policy_of(config)
    history = History(similarity=data.similarity, evidence=pool.evidence, first_step=start.steps, step=start.steps)

    def ordered_pool(folder: Path) -> Path:
        if not is_sorted:
            return pool.file
        samples = read_samples(data.splits.file("train"), read_ids(pool.file))
        write_pool(folder / "pool.parquet", easiest_first(samples, pool.scores))
        return folder / "pool.parquet"

    curve = Curve(run)
    relay = _Relay(run, curve, pool).see
    if settings.outside.command:
        outside = describe_outside_training(run, data, start, pool, ordered_pool, relay)
        return curve.completed_by(_needing_weights(run, start, outside))

    def compute(workspace: Workspace) -> None:
        assert run.round is not None
        if TrainFolder(workspace.output).report_file.exists():
            return  # an earlier attempt ended between training and publishing
        run.stop_if_due()
        if optimizer and not optimizer.exists():
            raise BadInput(
                f"Round {run.round} starts from an optimizer state that `filterloop gc` has freed. `filterloop run` "
                "with `--rerun train` makes it again; "
                f"`filterloop resume --from-round {run.round} --set train.carry.optimizer=false` goes on without it."
            )
        for notice in notices:
            run.display.say(notice)
        job = TrainJob(
            config=config,
            runtime=placement.runtime,
            checkpoint=start.model_copy(update={"optimizer": optimizer, "critic": critic}),
            checkpoint_digest=digests.weights(start),
            tokenizer=data.start.model,
            longest_prompt_tokens=data.report.longest_prompt_tokens,
            media=data.splits.media_access(run.home.media_cache),
            round=run.round,
            reference=reference,
            samples=data.splits.file("train"),
            pool=ordered_pool(workspace.folder),
            validation=validation,
            output=workspace.output,
            resume_points=workspace.folder / "resume",
            steering=policy.steering(history),
            ptx=ptx.folder if ptx else None,
        )
        worker = start_worker(run, workspace, "Training", "train", job, placement.as_one_job())
        worker.wait(lambda event: relay(workspace, event), run.stop_if_due)

    def read(folder: Path) -> Checkpoint:
        output = TrainFolder(folder)
        step = _candidate_step(run, output)
        if settings.lora:
            _mend_bases(folder.glob("checkpoints/*"), start.model)
            if critic:
                _mend_bases(folder.glob("critics/*"), critic.model)
        return Checkpoint(
            model=start.model if settings.lora else output.weights(step),
            adapter=output.weights(step) if settings.lora else None,
            optimizer=output.optimizer(step) if settings.carry.optimizer else None,
            critic=critic and trained_critic(critic, output.critic(step)),
            steps=start.steps + step,
        )

    def trained_critic(before: Critic, saved: Path) -> Critic:
        return before.model_copy(update={"adapter": saved}) if settings.lora else Critic(model=saved)

    inputs = rollout_inputs(run, placement, start, data.start.model, trains=True) | {
        "train": settings.keyed(),
        "samples": digests.file(data.splits.file("train")),
        "pool": digests.file(pool.file),
        "reference": digests.weights(reference) if settings.has_reference else None,
        "optimizer": recorded_digest(optimizer) if optimizer else None,
        "steps_before": start.steps if settings.carry.schedule else 0,
        "validation": {"samples": digests.file(validation), **config.select.sampling_inputs()} if validation else None,
    }
    if settings.eval_steps:
        inputs["validated"] = {"steps": settings.validated_steps(pool.size), "sets": config.select.sets}
    if critic:
        inputs["critic"] = digests.weights(critic)
    if ptx:
        inputs["ptx"] = {"examples": digests.file(ptx.file("train")), "steps_before": start.steps}
    if is_sorted and pool.scores:
        inputs["scores"] = digests.file(pool.scores)
    for name, value in settings.loss.chosen_functions().items():
        inputs[f"loss {name}"] = fingerprint(value, digests)
    inputs |= policy.train_inputs(digests.file, history)
    return curve.completed_by(_needing_weights(run, start, Stage(3, inputs, compute, read)))


def _needing_weights(run: Run, start: Checkpoint, described: Stage[Checkpoint]) -> Stage[Checkpoint]:
    """A round whose starting weights `gc` has freed can be found in the cache, but cannot be computed."""

    def compute(workspace: Workspace) -> None:
        if (fork := run.record.summary.fork) and fork.round == run.round:
            cure = f"`filterloop resume {fork.run} --rerun train` does that. Then fork the run that it makes."
            require_weights(start, cure)
        require_weights(start)
        described.compute(workspace)

    return replace(described, compute=compute)


def _mend_bases(adapters: Iterable[Path], base: Path) -> None:
    """An adapter from another machine names its base where it was there."""
    for adapter in adapters:
        if not Path(base_of(adapter) or base).is_dir():
            set_base(adapter, base)


class _Relay:
    """Passes the trainer's events on to the curves, the warnings and the terminal."""

    def __init__(self, run: Run, curve: Curve, pool: Pool) -> None:
        self._run = run
        self._curve = curve
        self._watch = StepWatch(run, pool)
        self._last_validated = 0

    def see(self, workspace: Workspace, event: Event) -> None:
        display = self._run.display
        if event.kind == "notice":
            display.say(event.message)
        elif event.kind == "progress":
            self._curve.follow(workspace, event)
            self._watch.see(event)
            display.advance(event.done, event.total, "steps", step_text(event.metrics))
            # A worker that continues another's training reports the earlier steps again.
            if "validation" in event.metrics and event.done > self._last_validated:
                self._last_validated = event.done
                step = f"Round {self._run.round}, step {event.done} of {event.total}"
                display.say(f"{step}: {validation_text(event.metrics)}.")


def _candidate_step(run: Run, output: TrainFolder) -> int:
    steps = output.report.saved_steps
    match run.config.train.checkpoint:
        case "earliest":
            return steps[0]
        case "latest":
            return steps[-1]
        case "best":
            scores = paired_scores(list(map(output.validation, steps)), run.config.select.sets)
            return max(zip((score or 0 for score in scores), steps, strict=True))[1]
