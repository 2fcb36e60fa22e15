"""Chooses the reader for an intake job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filterloop.data.preferences.readers import (
    AlignedPairReader,
    AlignedPromptReader,
    ExampleReader,
    PairReader,
    StepReader,
    refusing,
)
from filterloop.data.reading import SampleCheck
from filterloop.data.splits import SplitReader
from filterloop.errors import BadInput
from filterloop.records.intake import Splits
from filterloop.records.jobs import IntakeJob
from filterloop.records.samples import stream_samples


def reader_for(job: IntakeJob, check: SampleCheck, **options: Any) -> SplitReader:
    """The options are those of `SampleReader`."""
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
    """Makes errors name the job's own setting, since readers blame `data.train` or `data.test` for every file."""
    try:
        yield
    except BadInput as error:
        names = {"data.train": job.replies.setting, "data.test": "align.held_out"} if job.replies else {}
        for ours, theirs in names.items():
            if str(error).startswith(ours):
                raise BadInput(theirs + str(error).removeprefix(ours)) from None
        raise
