"""Reads the data, and sets aside the rows that the prompt, the model or the reward cannot take."""

from filterloop import heartbeat
from filterloop.data.prompts import PromptCodec
from filterloop.data.splits import SplitReader
from filterloop.errors import BadInput
from filterloop.records.jobs import IntakeJob, JobFolder
from filterloop.records.samples import IntakeReport, Sample, Splits, write_pool, write_samples
from filterloop.rewards.builtin import why_ungradable
from filterloop.rewards.grader import Grader


def run(job: IntakeJob, folder: JobFolder) -> None:
    config = job.config
    with Grader(config.reward, config.grading):
        pass  # A reward that does not load should fail now, not after the first rollouts.
    codec = PromptCodec(job.tokenizer, config.prompt, trust_remote_code=config.trust_remote_code)
    limit, limit_name = _prompt_limit(job, codec)
    longest = 0

    def vet(sample: Sample) -> None:
        nonlocal longest
        heartbeat.beat()
        if reason := why_ungradable(config.reward, sample):
            raise ValueError(reason)
        length = len(codec.encode(sample))
        if length == 0:
            raise ValueError("the prompt has no tokens")
        if limit is not None and length > limit:
            raise ValueError(f"the prompt is longer than {limit} tokens ({limit_name})")
        longest = max(longest, length)

    reader = SplitReader(config.data, vet)
    samples = reader.read()
    splits = Splits(job.output)
    for split, members in samples.items():
        write_samples(splits.file(split), members)
    write_pool(splits.first_pool, [sample.id for sample in samples["train"]])
    IntakeReport(
        train=len(samples["train"]),
        validation={
            name: sum(sample.set == name for sample in samples["validation"]) for name in config.data.validation
        },
        test=len(samples["test"]),
        set_aside=reader.set_aside,
        warnings=reader.warnings,
        longest_prompt_tokens=longest,
        example_prompt=codec.render(samples["train"][0]),
    ).write(splits.report_file)


def _prompt_limit(job: IntakeJob, codec: PromptCodec) -> tuple[int | None, str]:
    """The most tokens that a prompt may have, and what sets that limit."""
    prompt = job.config.prompt
    if codec.context_tokens is None:
        return prompt.max_tokens, "prompt.max_tokens"
    completion = max(prompt.max_completion_tokens, job.config.train.max_completion_tokens or 0)
    room = codec.context_tokens - completion
    if room < 1:
        raise BadInput(
            f"max_completion_tokens ({completion}) fills the model's context of {codec.context_tokens} tokens."
        )
    if prompt.max_tokens and prompt.max_tokens <= room:
        return prompt.max_tokens, "prompt.max_tokens"
    return room, "the model's context less max_completion_tokens"
