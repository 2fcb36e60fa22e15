"""SFT, or the training of a reward model: learn, score what is held out, and save."""

from collections.abc import Callable
from itertools import pairwise

import torch

from filterloop.config.strategies import strategy_of
from filterloop.data.prompts.codec import PromptCodec
from filterloop.errors import BadInput
from filterloop.models.loading import save_model, with_adapter
from filterloop.records.checkpoints import FitFolder, FitReport
from filterloop.records.events import EventLog
from filterloop.records.jobs import FitJob, JobFolder
from filterloop.records.samples import Sample, read_samples
from filterloop.training.distributed.choice import with_fitting_strategy
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.loop import TrainingLoop
from filterloop.training.optimizer import Optimizer
from filterloop.training.preemption import ending_by_the_signal
from filterloop.training.supervised.batches import Batcher, SupervisedSteps
from filterloop.training.supervised.objectives import Objective, Preference, Sft, Steps
from filterloop.training.trained_model import TrainedModel

_OBJECTIVES: dict[str, Callable[[FitJob, PromptCodec], Objective]] = {
    "sft": Sft,
    "reward_model": Preference,
    "prm": Steps,
}


def run(job: FitJob, folder: JobFolder) -> None:
    ranks = Ranks.of(job, folder)
    job = with_fitting_strategy(job, ranks, folder)
    with ending_by_the_signal():
        fit(job, ranks, EventLog(folder.events))


def fit(job: FitJob, ranks: Ranks, events: EventLog) -> None:
    samples, output = read_samples(job.samples), FitFolder(job.output)
    loop = TrainingLoop(job, len(samples), ranks, events)
    codec = PromptCodec.for_job(job)
    objective = _OBJECTIVES[job.objective](job, codec)
    try:
        trained = objective.trained_model(ranks.device)
    except BadInput as error:
        raise BadInput(str(error).replace("train.lora", f"{job.block}.lora")) from error
    batcher = Batcher(job, objective, trained, codec, ranks)
    optimizer = Optimizer(trained.strategy, list(trained.trained))
    # TRL's trainers step Adam by themselves, so only between steps is it known that the weights are whole.
    with loop.running(optimizer, in_lockstep=True):
        steps = SupervisedSteps(job, samples, loop, batcher)
        if obstacle := _why_not_trl(job, samples, ranks):
            loop.say(f"filterloop's own trainer is used, because {obstacle}.")
            while steps.left:
                sums = batcher.accumulate(steps.next_batches())
                steps.end(sums, steps.finite(optimizer.step(loop.learning_rate())))
        elif steps.left:
            from filterloop.training.supervised.trl_trainers import train_with_trl

            train_with_trl(job, trained, steps, codec)
        held_out = _held_out_outputs(job, batcher, loop)
    _save(job, objective, trained, loop, codec, is_main=ranks.is_main)
    if ranks.is_main:
        metrics = objective.conclude(torch.cat(held_out), output.model) if held_out else {}
        report = FitReport(steps=loop.total_steps, trainer="own" if obstacle else "trl", held_out=metrics)
        report.write(output.report_file)
    ranks.barrier()  # A rank that exits would have the job ended while the main one still writes.


def _why_not_trl(job: FitJob, samples: list[Sample], ranks: Ranks) -> str | None:
    if job.objective == "prm":
        return "TRL has none for a process reward model"
    kinds = {medium.kind for sample in samples for medium in sample.media}
    if job.trainer == "own":
        return "align.trainer asks for it"
    if "video" in kinds:
        return "TRL's take no video"
    if kinds and job.objective == "reward_model":
        return "TRL's reward trainer takes only text"
    # accelerate, which TRL's go through, can silently give another strategy or number of processes than was asked for.
    if (strategy := strategy_of(job.config.compute)) != "ddp" or ranks.count > 1:
        return f"the work is spread by {strategy}"
    return None if job.runtime.device in ("cpu", "cuda") else f"the device is {job.runtime.device}"


def _held_out_outputs(job: FitJob, batcher: Batcher, loop: TrainingLoop) -> list[torch.Tensor]:
    samples, size = read_samples(job.held_out) if job.held_out else [], job.config.train.prompts_per_step
    outputs = []
    for lot, following in pairwise([*(samples[start : start + size] for start in range(0, len(samples), size)), []]):
        loop.stop_if_preempted()
        outputs.append(batcher.outputs(lot, following))
    return outputs


def _save(
    job: FitJob, objective: Objective, trained: TrainedModel, loop: TrainingLoop, codec: PromptCodec, *, is_main: bool
) -> None:
    """Save one plain model, so that a later stage can train all of it, or an adapter of its own."""
    if template := job.config.prompt.chat_template:
        # A reward model is shown prompts through its own template.
        codec.tokenizer.chat_template = template
        if codec.vision:
            codec.vision.processor.chat_template = template
    folder, adapter = FitFolder(job.output).model, job.resume_points / "adapter"
    loop.save_checkpoint(trained, adapter if job.config.train.lora else folder, codec)
    if job.config.train.lora and is_main:
        # In bfloat16, much of a small update would be rounded away.
        save_model(with_adapter(objective.plain_model("float32"), adapter, merges=True), codec, folder)
