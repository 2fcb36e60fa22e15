"""Readers of preference pairs and SFT examples. They keep held-out prompts out of all training files."""

from collections.abc import Iterable, Iterator
from typing import Any

from filterloop import plugins
from filterloop.config.align import AlignConfig
from filterloop.config.task import DataConfig, Sources
from filterloop.data.formats.fields import ANSWER_KEYS, RESPONSE_KEYS, Fields
from filterloop.data.io.rows import Row, RowRef
from filterloop.data.preferences.reply_forms import (
    CHOSEN_KEYS,
    REJECTED_KEYS,
    STEP_KEYS,
    example_row,
    pair_row,
    step_row,
)
from filterloop.data.reading import SampleCheck
from filterloop.data.splits import KnownPrompts, SplitReader
from filterloop.files.hashing import digest_of
from filterloop.records.intake import Splits
from filterloop.records.preferences import Pair
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import Sample, message_text, stream_samples

HELD_OUT = "its prompt is that of a held-out pair"
_NOT_WANTED = "its prompt is not wanted here"


class _ReplyReader(SplitReader):
    """Ignores the built-in formats. A user's own `data.format` is applied before `_rewrite`."""

    _text_columns: tuple[str, ...] = (*CHOSEN_KEYS, *REJECTED_KEYS, *RESPONSE_KEYS, *ANSWER_KEYS)
    _writes_answer = True

    def __init__(self, settings: DataConfig, check: SampleCheck = lambda sample: None, **options: Any) -> None:
        super().__init__(settings, check, **options)
        own = self._format if plugins.is_reference(settings.format) else dict
        self._format = lambda row: self._rewrite(own(row))

    def _rewrite(self, row: Fields) -> Fields:
        raise NotImplementedError


class PairReader(_ReplyReader):
    """Reads preference pairs. `Pair.of` accepts each sample, including those passed to `check`."""

    def _rewrite(self, row: Fields) -> Fields:
        return pair_row(row, self._settings.columns)

    def pairs(self) -> Iterator[Pair]:
        """Yield the pairs of `data.train`."""
        return map(Pair.of, self.samples("train", "train", self._settings.train))


class StepReader(_ReplyReader):
    _text_columns = (*STEP_KEYS, "labels")

    def __init__(self, settings: DataConfig, separator: str, check: SampleCheck, **options: Any) -> None:
        super().__init__(settings, check, **options)
        self._separator = separator

    def _rewrite(self, row: Fields) -> Fields:
        return step_row(row, self._settings.columns, self._separator)


class ExampleReader(_ReplyReader):
    """Reads SFT examples. `Example.of` accepts each sample."""

    def _rewrite(self, row: Fields) -> Fields:
        return example_row(row, self._settings.columns)


class AlignedPairReader(PairReader):
    """Keeps all pairs with the same `prompt_identity` in one split."""

    @staticmethod
    def _prompt_hash(sample: Sample) -> int:
        return derive_seed(prompt_identity(sample))


class AlignedPromptReader(SplitReader):
    """Reads the RL loop's samples. A split that names the pairs' files gets its part of their prompts, each once."""

    def __init__(
        self, settings: DataConfig, check: SampleCheck, align: AlignConfig, pairs: Splits, **options: Any
    ) -> None:
        held_out = prompts_in(pairs, "test")
        super().__init__(settings, refusing(stream_samples(pairs.file("test")), check), **options)
        self._align = align
        self._options = options
        self._wanted = {
            "train": set(prompts_in(pairs, "train")) - set(held_out),
            "validation": set(held_out[::2][: align.evaluated_prompts]),
            "test": set(held_out[1::2][: align.evaluated_prompts] or held_out),
        }

    def samples_with_origins(self, split: str, name: str, sources: Sources) -> Iterator[tuple[Sample, RowRef]]:
        if sources != (self._align.preferences if split == "train" else self._align.held_out_sources):
            yield from super().samples_with_origins(split, name, sources)
            return
        # The pairs' own faults have been reported, so only what the loop refuses is set aside here.
        wanted, refusals = set(self._wanted[split]), set()

        def choose(sample: Sample) -> str | None:
            if (identity := prompt_identity(sample)) not in wanted:
                raise ValueError(_NOT_WANTED)
            wanted.remove(identity)
            try:
                return self._check(sample)
            except ValueError as error:
                refusals.add(str(error))
                raise

        reader = _PairRereader(self._settings, choose, **self._options)
        reader.seed, reader.remarks = "train" if sources == self._align.preferences else "test", self.remarks

        def keep_refusals() -> None:
            self.set_aside += [row for row in reader.set_aside if row.reason in refusals]
            reader.set_aside.clear()

        for sample, origin in reader.samples_with_origins(split, name, sources):
            keep_refusals()
            yield sample, origin
            if not wanted:
                return
        keep_refusals()


class _PairRereader(PairReader):
    seed: str
    """The seed with which generated pairs were first made."""

    def _rows(self, source: str, seed: str) -> Iterator[Row]:
        return super()._rows(source, self.seed)


def prompt_identity(sample: Sample) -> str:
    """Hash a prompt. Media count by their content, since two files may name one video differently."""
    said = [(message["role"], message_text(message).strip()) for message in sample.messages]
    return digest_of([said, [(one.known.digest, one.known.first_frame, one.known.frames) for one in sample.media]])


def prompts_in(pairs: Splits, split: str) -> list[str]:
    return list(dict.fromkeys(map(prompt_identity, stream_samples(pairs.file(split)))))


def refusing(held_out: Iterable[Sample], check: SampleCheck) -> SampleCheck:
    known = KnownPrompts(held_out)

    def stricter(sample: Sample) -> str | None:
        if sample.set == "train" and sample in known:
            raise ValueError(HELD_OUT)
        return check(sample)

    return stricter
