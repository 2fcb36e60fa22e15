"""The intake worker: it reads the data and sets aside the rows that the prompt, the model or the reward cannot take."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from filterloop import heartbeat
from filterloop.config.align import TRAINED_REWARD_MODEL
from filterloop.config.schema import IntakeSpec
from filterloop.config.task import ENVIRONMENT_REWARD
from filterloop.data.formats.unseen import names_in_rewards
from filterloop.data.io.cells import may_grade_spans
from filterloop.data.preferences.readers import (
    AlignedPairReader,
    AlignedPromptReader,
    ExampleReader,
    PairReader,
    StepReader,
    refusing,
)
from filterloop.data.preferences.reply_check import ReplyCheck
from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.replies import RewardModelCodec
from filterloop.data.prompts.turns import TurnCodec
from filterloop.data.reading import SampleCheck
from filterloop.data.splits import SplitReader
from filterloop.errors import BadInput, Unusable
from filterloop.files import remove
from filterloop.media.cache import MediaCache
from filterloop.records.intake import IntakeReport, Splits
from filterloop.records.jobs import IntakeJob, JobFolder
from filterloop.records.media import MediaAccess, PromptMedium, write_media_files
from filterloop.records.samples import Message, Sample, stream_samples, with_observation, write_pool
from filterloop.records.stored import read_table
from filterloop.rewards.builtin import why_ungradable
from filterloop.rewards.grader import Grader
from filterloop.tools.host import ToolDown
from filterloop.tools.toolbox import Toolbox

_SPARE_TOKENS_FOR_RESET = 1024


def run(job: IntakeJob, folder: JobFolder) -> None:
    config, splits = job.config, Splits(job.output)
    for left in job.output.glob(".*.partial"):  # by a killed attempt, perhaps with gigabytes of downloads
        remove(left)
    if not job.replies:
        with Grader(config.reward, config.grading):
            pass  # A reward that does not load should fail now, not after the first rollouts.
    codec = PromptCodec.for_job(job)
    has_episodes = config.has_episodes and not job.replies
    tools = _offered_tools(config, codec) if has_episodes else None
    vet = ReplyCheck(job.replies, codec) if job.replies else _SampleCheck(config, codec, job.media)
    with ExitStack() as stack:
        prober = None
        if codec.vision:
            from filterloop.media.prober import Prober

            job.output.mkdir(parents=True, exist_ok=True)
            cache = MediaCache.of(config, job.media)
            prober = stack.enter_context(Prober(config.data, codec.vision.budget, cache, splits.media_bundle))
        reader = reader_for(
            job,
            vet,
            takes_media=prober is not None,
            prober=prober,
            files=job.files,
            reads_spans=not job.replies and may_grade_spans(config.reward),
            template=config.prompt.template,
            read_by_rewards=() if job.replies else names_in_rewards(config.reward, config.environment),
            tools=tools,
            for_environment=has_episodes and bool(config.environment),
        )
        reader.trained_ids = {one for file in job.trained for one in _ids_in(file)}
        reader.forked_splits = Splits(job.forked_splits) if job.forked_splits else None
        reader.resized_sets = job.resized_sets
        with naming_the_setting(job):
            counts = reader.write(splits)
    if prober:
        write_media_files(splits.media_files, prober.files)
    write_pool(splits.first_pool, read_table(splits.file("train"), ["id"])["id"])
    example = next(stream_samples(splits.file("train")))
    room_for_reset = 0
    if has_episodes and config.environment:
        example, room_for_reset = _first_episode(config, codec, example, vet.longest)
    IntakeReport(
        train=counts["train", "train"],
        validation={name: count for (split, name), count in counts.items() if split == "validation"},
        test=counts["test", "test"],
        set_aside=reader.set_aside,
        warnings=reader.warnings,
        longest_prompt_tokens=vet.longest + room_for_reset,
        room_for_reset=room_for_reset,
        example_prompt=codec.render(example),
        example_media=[_describe(shown) for shown in codec.prompt(example).media],
        most_media=vet.most_media,
    ).write(splits.report_file)


def _offered_tools(config: IntakeSpec, codec: PromptCodec) -> list[Message]:
    """Describe the tools. Raise BadInput if the model cannot call them, or the reward does not fit the environment."""
    with closing(Toolbox(config)) as toolbox:
        described = toolbox.describe()
    turns = TurnCodec(codec)
    if described.schemas:
        turns.expect_calls()
    is_used = any(part.name == ENVIRONMENT_REWARD for part in config.reward)
    if is_used and not (described.has_get_reward or described.is_game):
        raise BadInput("The environment gives no reward. Give it a method get_reward(self), or set `reward`.")
    if described.has_get_reward and not is_used:
        raise BadInput(
            f"The environment has get_reward, which `reward` would leave out. Add `{ENVIRONMENT_REWARD}` to its list, "
            f"or {{name: {ENVIRONMENT_REWARD}, weight: 0, shaping: true}} if it is not to count."
        )
    return described.schemas


def _first_episode(config: IntakeSpec, codec: PromptCodec, sample: Sample, longest: int) -> tuple[Sample, int]:
    """Return the sample with what `reset` says, and the tokens that engines must keep free for any other's."""
    with closing(Toolbox(config)) as toolbox, toolbox.session() as session:
        try:
            observed = with_observation(sample, session.reset(sample, 0).result()[0])
        except ToolDown as error:
            raise BadInput(f"On the first row of data.train, {error}") from None
    added = len(codec.encode(observed)) - len(codec.encode(sample))
    wanted = config.prompt.max_tokens or longest + added + _SPARE_TOKENS_FOR_RESET
    return observed, min(wanted, _prompt_limit(config, codec)[0] or wanted) - longest


def reader_for(job: IntakeJob, check: SampleCheck, **options: Any) -> SplitReader:
    """Choose the reader for an intake job. The options are those of `SampleReader`."""
    data, align, pairs = job.config.data, job.config.align, Splits(job.pairs) if job.pairs else None
    if not job.replies:
        if pairs and align:
            return AlignedPromptReader(data, check, align, pairs, **options)
        return SplitReader(data, check, **options)
    if job.replies.separator:
        return StepReader(data, job.replies.separator, check, **options)
    if job.replies.kind == "examples":
        return ExampleReader(data, refusing(stream_samples(pairs.file("test")), check) if pairs else check, **options)
    if isinstance(data.test, list):
        held_out = PairReader(data, **options).samples("test", "test", data.test)
        check = refusing(held_out, check)
    return AlignedPairReader(data, check, **options)


@contextmanager
def naming_the_setting(job: IntakeJob) -> Iterator[None]:
    """Make errors name the job's own setting, since readers blame `data.train` or `data.test` for every file."""
    try:
        yield
    except BadInput as error:
        names = {"data.train": job.replies.setting, "data.test": "align.held_out"} if job.replies else {}
        for ours, theirs in names.items():
            if str(error).startswith(ours):
                raise BadInput(theirs + str(error).removeprefix(ours)) from None
        raise


def _ids_in(file: Path) -> list[str]:
    """Return the sample ids in a file of rollouts or in a pool."""
    column = "sample_id" if "sample_id" in pq.read_schema(file).names else "id"
    return list(read_table(file, [column])[column].unique().to_pylist())


class _SampleCheck:
    """Passes the samples that can be used, and notes the largest."""

    def __init__(self, config: IntakeSpec, codec: PromptCodec, media: MediaAccess) -> None:
        self._config = config
        self._codec = codec
        self._limit, self._limit_name = _prompt_limit(config, codec)
        models = [part for part in config.reward if part.model and part.model != TRAINED_REWARD_MODEL]
        self._scored = [(part, RewardModelCodec(part, config, media)) for part in models]
        self.longest = 0
        self.most_media: Counter[str] = Counter()

    def __call__(self, sample: Sample) -> str | None:
        heartbeat.beat()
        if reason := why_ungradable(self._config.reward, sample):
            raise ValueError(reason)
        prompt = self._codec.prompt(sample)
        if not prompt.tokens:
            raise ValueError("the prompt has no tokens")
        if self._limit is not None and len(prompt.tokens) > self._limit:
            reason = f"the prompt is longer than {self._limit} tokens ({self._limit_name})"
            size = f"{len(prompt.tokens)} tokens"
            size += f", {sum(shown.tokens for shown in prompt.media)} of them for media" if prompt.media else ""
            if self._config.prompt.truncation == "error":
                raise BadInput(f"{reason}: {size}. Unset prompt.truncation to set such rows aside.")
            raise Unusable(reason, size)
        completion = self._config.most_completion_tokens
        remarks = [text.remark_on(sample, completion) for part, text in self._scored if part.grades(sample.source)]
        self.longest = max(self.longest, len(prompt.tokens))
        if vision := self._codec.vision:
            self.most_media |= Counter(vision.vllm_kind(shown) for shown in prompt.media for _ in shown.spans)
        cut = f"prompts are cut to {len(prompt.tokens)} tokens (prompt.truncation)" if prompt.tokens_cut else None
        return cut or prompt.remark or next(filter(None, remarks), None)


def _prompt_limit(config: IntakeSpec, codec: PromptCodec) -> tuple[int | None, str]:
    """Return the most tokens that a prompt may have, and what sets that limit."""
    prompt = config.prompt
    if codec.context_tokens is None:
        return prompt.max_tokens, "prompt.max_tokens"
    completion = config.most_completion_tokens
    room = codec.context_tokens - completion
    if room < 1:
        raise BadInput(
            f"max_completion_tokens ({completion}) fills the model's context of {codec.context_tokens} tokens."
        )
    if prompt.max_tokens and prompt.max_tokens <= room:
        return prompt.max_tokens, "prompt.max_tokens"
    return room, "the model's context less max_completion_tokens"


def _describe(shown: PromptMedium) -> str:
    facts, view = shown.medium.known, shown.view
    size = f"{view.width} x {view.height}, in {shown.tokens} tokens"
    if shown.medium.kind == "image":
        return f"An image of {facts.width} x {facts.height} is shown at {size}."
    length = f"{facts.frames / facts.rate:.1f} s from {facts.first_frame / facts.rate:.1f} s into its file"
    return f"A video of {facts.width} x {facts.height}, {length}, is shown as {len(view.indices)} frames of {size}."
