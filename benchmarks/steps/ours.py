"""filterloop's steps, as its trainer takes them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filterloop.config.loading import load_config
from filterloop.engines.protocol import Completion, Request
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import Runtime, TrialJob
from filterloop.records.samples import Sample
from filterloop.rewards.grader import Grader
from filterloop.rollouts.source import SampleSource
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.stepper import Batch, StepRunner
from steps.clock import Clock, Figures
from steps.work import LEARNING_RATE, Setting, Work


@dataclass(frozen=True)
class _Given:
    work: Work

    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Completion]]]:
        return ((request.id, list(map(Completion, self.work.completions()))) for request in requests)


def time_ours(work: Work, setting: Setting) -> Figures:
    job, clock = _job(work, setting), Clock(setting.on_gpu)
    with Grader(job.config.reward, job.config.grading) as grader:
        stepper = StepRunner(job, Ranks(job.runtime, job.output), grader)
        if work.engine == "vllm":
            stepper.codec.end_tokens.clear()  # it refuses the one here, which lies beyond the vocabulary
        optimizer_step = stepper.learner.optimizer.step

        def timed_optimizer_step(learning_rate: float) -> float:
            clock.end("update")
            return optimizer_step(learning_rate)

        stepper.learner.optimizer.step = timed_optimizer_step
        for step in range(setting.steps + 1):
            clock.start_step()
            requests = stepper.requests([Sample(str(step), work.prompt_text(step))], step)
            if work.engine:
                batch = stepper.sample(requests, step)
            else:
                [group] = SampleSource(_Given(work), stepper.codec, grader, "").begin(requests)
                batch = Batch([group], group.rollouts, step)
            clock.end("generation")
            clock.count(int(stepper.learn(batch, LEARNING_RATE)["trained_tokens"]))
            clock.end("optimizer")
            assert batch.groups[0].prompt == work.prompt_tokens(step)
        assert stepper.learner.why_not_shared is None, stepper.learner.why_not_shared
    return clock.figures()


def _job(work: Work, setting: Setting) -> TrialJob:
    overrides = [
        f"reward={Path(__file__).with_name('reward.py')}:alternating",
        f"prompt.max_completion_tokens={work.completion}",
        f"train.group_size={work.group}",
    ]
    dtype, checkpoint = "bfloat16" if setting.is_half(work) else "float32", Checkpoint(model=setting.model)
    return TrialJob(
        config=load_config("smoke", overrides),
        runtime=Runtime(device=setting.device, dtype=dtype, engine=work.engine or "transformers"),
        checkpoint=checkpoint,
        checkpoint_digest="",
        reference=checkpoint,
        tokenizer=setting.model,
        longest_prompt_tokens=work.prompt,
        round=0,
        **dict.fromkeys(("samples", "pool", "output"), setting.model / "unused"),
    )
