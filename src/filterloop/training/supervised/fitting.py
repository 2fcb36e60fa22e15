"""SFT, or the training of a reward model: learn, score what is held out, and save."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch

from filterloop.config.strategies import strategy_of
from filterloop.data.prompts.codec import PromptCodec
from filterloop.errors import BadInput
from filterloop.models.loading import save_whole, with_adapter
from filterloop.records.checkpoints import FitFolder, FitReport
from filterloop.records.events import EventLog
from filterloop.records.jobs import FitJob
from filterloop.records.samples import Sample, read_samples
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.optimizer import Optimizer
from filterloop.training.supervised.batches import Batcher
from filterloop.training.supervised.loop import TrainingLoop
from filterloop.training.supervised.objectives import Objective, Preference, Sft, Steps
from filterloop.training.trained_model import TrainedModel

_OBJECTIVES: dict[str, Callable[[FitJob, PromptCodec], Objective]] = {
    "sft": Sft,
    "reward_model": Preference,
    "prm": Steps,
}


def fit(job: FitJob, ranks: Ranks, events: EventLog) -> None:
    samples, output = read_samples(job.samples), FitFolder(job.output)
    loop = TrainingLoop(job, samples, ranks, events)
    codec = PromptCodec.for_job(job)
    objective = _OBJECTIVES[job.objective](job, codec)
    try:
        trained = objective.trained_model(ranks.device)
    except BadInput as error:
        raise BadInput(str(error).replace("train.lora", f"{loop.block}.lora")) from error
    batcher = Batcher(job, objective, trained, codec, ranks)
    optimizer = Optimizer(trained.strategy, list(trained.trained))
    steps = loop.begin(optimizer)
    if obstacle := _why_not_trl(job, samples, ranks):
        loop.say(f"filterloop's own trainer is used, because {obstacle}.")
        for step in steps:
            sums = batcher.accumulate(batcher.batches(step.samples, step.following))
            loop.require_finite(norm := optimizer.step(loop.learning_rate()))
            loop.note_step(sums, norm)
    elif loop.steps_done < loop.steps:
        from filterloop.training.supervised.trl_trainers import train_with_trl

        train_with_trl(job, trained, loop, steps, batcher, codec)
    held_out = _held_out_outputs(job, batcher, loop)
    weights = trained.weights_to_save()
    if ranks.is_main:
        _save(job, objective, trained, weights, codec, output.model)
        metrics = objective.conclude(torch.cat(held_out), output.model) if held_out else {}
        FitReport(steps=loop.steps, trainer="own" if obstacle else "trl", held_out=metrics).write(output.report_file)
    ranks.barrier()  # a rank that exits would have the job ended while the first still writes


def _why_not_trl(job: FitJob, samples: list[Sample], ranks: Ranks) -> str | None:
    if job.objective == "prm":
        return "TRL has none for a process reward model"
    assert job.config.align
    kinds = {medium.kind for sample in samples for medium in sample.media}
    if job.config.align.trainer == "own":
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
        loop.stop_if_asked()
        outputs.append(batcher.outputs(lot, following))
    return outputs


def _save(
    job: FitJob,
    objective: Objective,
    trained: TrainedModel,
    weights: dict[str, torch.Tensor],
    codec: PromptCodec,
    folder: Path,
) -> None:
    """Always as one plain model, so that a later stage can train all of it, or an adapter of its own."""
    if template := job.config.prompt.chat_template:
        # A reward model is shown prompts through its own template.
        codec.tokenizer.chat_template = template
        if codec.vision:
            codec.vision.processor.chat_template = template
    if not job.config.train.lora:
        trained.save(weights, folder, codec)
        return
    adapter = job.resume_points / "adapter"
    trained.save(weights, adapter, codec)
    # In bfloat16, much of a small update would be rounded away.
    save_whole(with_adapter(objective.plain_model("float32"), adapter, merges=True), codec, folder)
