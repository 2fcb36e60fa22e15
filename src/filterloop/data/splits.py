"""The train, validation and test splits."""

from dataclasses import replace
from itertools import islice

from filterloop.config.task import HeldOut, Sources
from filterloop.data.reading import SampleReader
from filterloop.errors import BadInput
from filterloop.files import canonical_json
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import Sample, describe_set_aside


class SplitReader(SampleReader):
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
                self.remarks[f"prompts are in both {one} and {other}, so {other} scores will flatter"] = shared
        return splits

    def _read_set(self, split: str, name: str, sources: Sources, limit: int | None) -> list[Sample]:
        earlier = len(self.set_aside)
        samples = list(islice(self.samples(split, name, sources), limit))
        set_aside, files = self.set_aside[earlier:], ", ".join(sources)
        if not samples:
            raise BadInput(
                "\n  ".join([f"data.{split} has no usable rows in {files}.", *describe_set_aside(set_aside)])
            )
        broken = [row for row in set_aside if row.status == "broken"]
        rows, allowed = len(samples) + len(set_aside), self._settings.max_broken_share
        if len(broken) / rows > allowed:
            problem = (
                f"data.{split}: the media of {len(broken)} of {rows} rows in {files} are broken, more than "
                f"data.max_broken_share ({allowed:g}) allows. Mend them, or raise it to go on without these rows."
            )
            raise BadInput("\n  ".join([problem, *describe_set_aside(broken)]))
        return samples


def _prompt_key(sample: Sample) -> str:
    return canonical_json([*sample.messages, *(medium.identity for medium in sample.media)])


def _hold_out(train: list[Sample], size: HeldOut, total: int, split: str) -> tuple[list[Sample], list[Sample]]:
    """Split by a hash of the prompt, so that repeats stay together and neither row order nor the seed matters."""
    count = size if isinstance(size, int) else max(1, round(size * total))
    ranks = [derive_seed(_prompt_key(sample)) for sample in train]
    threshold = sorted(ranks)[min(count, len(ranks)) - 1]
    if threshold == max(ranks):
        raise BadInput(f"data.{split} holds out {count} samples, which leaves none of the {len(train)} for training.")
    ranked = list(zip(train, ranks, strict=True))
    return [s for s, rank in ranked if rank <= threshold], [s for s, rank in ranked if rank > threshold]
