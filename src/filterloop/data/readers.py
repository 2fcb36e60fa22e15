"""Which reader an intake job needs."""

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
from filterloop.data.reading import Vet
from filterloop.data.splits import SplitReader
from filterloop.errors import BadInput
from filterloop.records.intake import Splits
from filterloop.records.jobs import IntakeJob
from filterloop.records.samples import stream_samples


def reader_for(job: IntakeJob, vet: Vet, **options: Any) -> SplitReader:
    """The options are those of `SampleReader`."""
    data, align, pairs = job.config.data, job.config.align, Splits(job.pairs) if job.pairs else None
    if not job.replies:
        if pairs and align:
            return AlignedPromptReader(data, vet, align, pairs, **options)
        return SplitReader(data, vet, **options)
    if job.replies.separator:
        return StepReader(data, job.replies.separator, vet, **options)
    if job.replies.kind == "examples":
        return ExampleReader(data, refusing(stream_samples(pairs.file("test")), vet) if pairs else vet, **options)
    if isinstance(data.test, list):
        held_out = PairReader(data, **options).samples("test", "test", data.test)
        vet = refusing(held_out, vet)
    return AlignedPairReader(data, vet, **options)


@contextmanager
def naming_the_setting(job: IntakeJob) -> Iterator[None]:
    """Readers take all files for those of `data`."""
    try:
        yield
    except BadInput as error:
        names = {"data.train": job.replies.setting, "data.test": "align.held_out"} if job.replies else {}
        for ours, theirs in names.items():
            if str(error).startswith(ours):
                raise BadInput(theirs + str(error).removeprefix(ours)) from None
        raise
