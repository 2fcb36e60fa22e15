"""Reading the train, validation and test splits. Every row that is read becomes a sample or is set aside."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from filterloop.config.task import GENERATED, DataConfig, HeldOut, Sources
from filterloop.data.formats import has_own_id, load_format, to_sample
from filterloop.data.jsonl import Row, read_rows
from filterloop.data.timeline import question_count, timeline_rows
from filterloop.errors import BadInput
from filterloop.files import canonical_json
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import Sample, SetAside, describe_set_aside


class SplitReader:
    """`vet` raises ValueError, with the reason, for a sample that cannot be used."""

    def __init__(self, settings: DataConfig, vet: Callable[[Sample], None]) -> None:
        self._settings = settings
        self._format = load_format(settings.format)
        self._vet = vet
        self.set_aside: list[SetAside] = []
        self.warnings: list[str] = []

    def read(self) -> dict[str, list[Sample]]:
        """Samples by split."""
        settings = self._settings
        wanted = [("test", "test", settings.test)] if settings.test is not None else []
        wanted += [("validation", name, spec) for name, spec in settings.validation.items()]
        # With a hold-out the limit comes afterwards, so that it never changes which samples are held out.
        holds_out = any(not isinstance(spec, list) for _, _, spec in wanted)
        train = self._read_set("train", "train", settings.train, None if holds_out else settings.limit)
        total = len(train)
        splits: dict[str, list[Sample]] = {"validation": [], "test": []}
        for split, name, spec in wanted:
            if isinstance(spec, list):
                splits[split] += self._read_set(split, name, spec, settings.limit)
            else:
                held_out, train = _hold_out(train, spec, total, split)
                splits[split] += [replace(sample, set=name) for sample in held_out[: settings.limit]]
        splits["train"] = train[: settings.limit]
        prompts = {split: {_prompt_key(sample) for sample in samples} for split, samples in splits.items()}
        for one, other in (("train", "validation"), ("train", "test"), ("validation", "test")):
            if shared := len(prompts[one] & prompts[other]):
                self.warnings.append(f"{shared} prompts are in both {one} and {other}, so {other} scores will flatter.")
        return splits

    def _read_set(self, split: str, name: str, sources: Sources, limit: int | None) -> list[Sample]:
        earlier = len(self.set_aside)
        samples = list(islice(self._samples(split, name, sources), limit))
        if not samples:
            causes = describe_set_aside(self.set_aside[earlier:])
            raise BadInput("\n  ".join([f"data.{split} has no usable rows in {', '.join(sources)}.", *causes]))
        return samples

    def _samples(self, split: str, name: str, sources: Sources) -> Iterator[Sample]:
        uses: Counter[str] = Counter()
        for source in sources:
            for row in _rows(source, name if name == split else f"{split}-{name}"):
                try:
                    if row.problem:
                        raise ValueError(row.problem)
                    fields = row.fields if source.startswith(GENERATED) else self._format(row.fields)
                    sample = to_sample(fields, name)
                    if uses[sample.id] and has_own_id(fields):
                        raise ValueError("its id was used by an earlier row")
                    self._vet(sample)
                except ValueError as error:
                    self.set_aside.append(SetAside(file=Path(source).name, row=row.number, reason=str(error)))
                    continue
                # A row without an id may be repeated on purpose, to give it more weight.
                uses[sample.id] += 1
                yield sample if uses[sample.id] == 1 else replace(sample, id=f"{sample.id}-{uses[sample.id]}")


def _rows(source: str, seed: str) -> Iterator[Row]:
    if source.startswith(GENERATED):
        return (Row(number, fields) for number, fields in enumerate(timeline_rows(question_count(source), seed), 1))
    return read_rows(Path(source))


def _prompt_key(sample: Sample) -> str:
    return canonical_json(sample.messages)


def _hold_out(train: list[Sample], size: HeldOut, total: int, split: str) -> tuple[list[Sample], list[Sample]]:
    """Split by a hash of the prompt, so that repeats stay together and neither row order nor the seed matters."""
    count = size if isinstance(size, int) else max(1, round(size * total))
    ranks = [derive_seed(_prompt_key(sample)) for sample in train]
    threshold = sorted(ranks)[min(count, len(ranks)) - 1]
    if threshold == max(ranks):
        raise BadInput(f"data.{split} holds out {count} samples, which leaves none of the {len(train)} for training.")
    ranked = list(zip(train, ranks, strict=True))
    return [s for s, rank in ranked if rank <= threshold], [s for s, rank in ranked if rank > threshold]
