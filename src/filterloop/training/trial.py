"""A few real steps, and one at the longest lengths, to measure what a run will take. Nothing is saved."""

import resource
import sys
from contextlib import closing
from dataclasses import replace
from itertools import islice
from statistics import fmean

import torch

from filterloop.records.checkpoints import TrialReport
from filterloop.records.jobs import JobFolder, TrialJob
from filterloop.records.samples import Sample, read_ids, read_samples
from filterloop.rewards.grades import require_enough_grades
from filterloop.rollouts.reward_models import grader_for
from filterloop.training.distributed.choice import with_fitting_strategy
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.schedule import step_batches
from filterloop.training.stepper import StepRunner

_ORDINARY_STEPS = 3


def run(job: TrialJob, folder: JobFolder) -> None:
    config = job.config
    ranks = Ranks.of(job, folder)
    job = with_fitting_strategy(job, ranks, folder)
    pool = read_samples(job.samples, read_ids(job.pool))
    settings = config.train.model_copy(update={"steps": _ORDINARY_STEPS})
    with grader_for(job) as grader, closing(StepRunner(job, ranks, grader)) as stepper:
        steps, rollouts = [], []
        for done, samples in enumerate(step_batches(pool, settings, config.seed, job.round)):
            stepper.clock.start_step()
            batch = stepper.collect(stepper.generate(stepper.requests(samples, done), done, [], None), done)
            stepper.learn(batch, settings.learning_rate)
            steps.append(stepper.clock.metrics(0, ranks.count) | {"rollouts": len(batch.rollouts)})
            rollouts += batch.rollouts
        require_enough_grades((rollout.error for rollout in rollouts), config.grading)
        # This comes last, so that the optimizer's state is already in memory.
        _take_the_longest_step(job, stepper, pool)
    peak = max(ranks.all_gather([_peak_memory_bytes(ranks.device)]))
    warm = steps[1:]
    if ranks.is_main:
        TrialReport(
            peak_memory_bytes=peak,
            truncated_share=fmean(rollout.finish_reason == "length" for rollout in rollouts),
            generation_seconds=sum(step["generation_seconds"] for step in warm) / sum(s["rollouts"] for s in warm),
            update_seconds=sum(step["update_seconds"] for step in warm) / sum(s["rollouts"] for s in warm),
            trained_bytes=sum(model.trained_bytes for model in (stepper.policy, stepper.learner.critic) if model),
        ).write(job.output)


def _take_the_longest_step(job: TrialJob, stepper: StepRunner, pool: list[Sample]) -> None:
    """Take a step with the longest prompts, completions that run to their limit, and no group that can be skipped."""
    codec, settings = stepper.codec, job.config.train
    by_length = sorted(pool, key=lambda sample: -len(codec.encode(sample)))
    codec.end_tokens, codec.stop_strings = codec.vision.media_tokens if codec.vision else set(), []
    batch = stepper.sample(stepper.requests(list(islice(by_length, settings.prompts_per_step)), 0), 0)
    # Training would leave out cut-off completions if it is set to mask them, so they are passed off as whole.
    groups = [
        replace(group, rollouts=[replace(r, reward=r.index % 2, finish_reason="stop") for r in group.rollouts])
        for group in batch.groups
    ]
    stepper.learn(replace(batch, groups=groups), settings.learning_rate)


def _peak_memory_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return int(torch.get_device_module(device).max_memory_reserved(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
