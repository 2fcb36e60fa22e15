"""Builds the train, validation and test splits, keeping copies of a prompt together. Samples are spooled to disk."""

import re
import tempfile
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from filterloop import heartbeat
from filterloop.config.task import HeldOut, Sources, ValidationSet, set_label
from filterloop.data.formats.fields import ID_KEYS, find_key
from filterloop.data.reading import SampleReader
from filterloop.data.source_rows import Origins
from filterloop.errors import BadInput
from filterloop.files.hashing import canonical_json
from filterloop.records.intake import Splits, describe_set_aside
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import (
    OPTIONAL_FIELDS,
    SAMPLE_SCHEMA,
    Message,
    Sample,
    message_text,
    sample_table,
    with_observation,
    write_sample_tables,
)
from filterloop.records.stored import read_table, write_table

_WORD_OR_SIGN = re.compile(r"\w+|\S")
_SYSTEM_ROLES = ("system", "developer")
# A question with more system messages than this is an instruction, such as "Summarise this", and they are its tasks.
_MOST_SYSTEM_MESSAGES = 8

_ROWS_AT_ONCE = 256
# Stored runs hold `auto` and not its count, so other numbers here would need another name than `auto`.
_AUTO_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.1, 20, 500


def loose_hashes(sample: Sample) -> tuple[int, int]:
    """Hash the question with its media, and the system messages. White space and letter case are ignored."""
    system = [message for message in sample.messages if message["role"] in _SYSTEM_ROLES]
    question = [message for message in sample.messages if message["role"] not in _SYSTEM_ROLES]
    # Media that intake has read count by their content, since two files may name one video differently.
    media = [[m.facts.digest, m.facts.first_frame, m.facts.frames] if m.facts else m.identity for m in sample.media]
    return derive_seed(canonical_json([_folded(question), media])), derive_seed(canonical_json(_folded(system)))


@dataclass(frozen=True)
class SpooledSet:
    """A named selection of the samples in a spool file. Memory holds only a few bytes for each."""

    file: IO[bytes]
    name: str
    places: NDArray[np.int64]
    """The samples' indices in the spool file, in ascending order."""
    prompt_hashes: NDArray[np.int64]
    loose_hashes: NDArray[np.int64]
    has_field: NDArray[np.bool_]
    """Whether each sample has each of OPTIONAL_FIELDS: [samples, fields]."""
    was_trained_on: NDArray[np.bool_]
    was_held_out_in: NDArray[np.object_]
    """The name of the set that each sample was held out in, as `set_label` gives it, or an empty string."""

    @classmethod
    def write(
        cls,
        file: IO[bytes],
        name: str,
        samples: Iterable[Sample],
        prompt_hash: Callable[[Sample], int],
        trained_ids: Container[str],
        held_out_ids: Mapping[str, str],
        *,
        for_environment: bool = False,
    ) -> Self:
        hashes, loose, has_field, trained, remaining = array("q"), array("q"), array("b"), array("b"), iter(samples)
        held_out: list[str] = []
        with pa.ipc.new_stream(file, SAMPLE_SCHEMA) as writer:
            while batch := list(islice(remaining, _ROWS_AT_ONCE)):
                writer.write_table(sample_table(batch))
                compared = list(map(_with_its_columns, batch)) if for_environment else batch
                hashes.extend(map(prompt_hash, compared))
                loose.extend(one for sample in compared for one in loose_hashes(sample))
                has_field.extend(bool(getattr(sample, name)) for sample in batch for name in OPTIONAL_FIELDS)
                trained.extend(sample.id in trained_ids for sample in batch)
                held_out.extend(held_out_ids.get(sample.id, "") for sample in batch)
        numbers = np.arange(len(hashes)), np.array(hashes, np.int64), np.array(loose, np.int64).reshape(-1, 2)
        flags = np.array(has_field, bool).reshape(-1, len(OPTIONAL_FIELDS)), np.array(trained, bool)
        return cls(file, name, *numbers, *flags, np.array(held_out, object))

    @property
    def optional_fields(self) -> list[str]:
        return list(compress(OPTIONAL_FIELDS, map(np.any, self.has_field.T)))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, chosen: slice | NDArray[np.bool_]) -> Self:
        arrays = {name: column for name, column in vars(self).items() if isinstance(column, np.ndarray)}
        columns: dict[str, Any] = {name: column[chosen] for name, column in arrays.items()}
        return replace(self, **columns)

    def tables(self) -> Iterator[pa.Table]:
        self.file.seek(0)
        start = 0
        for batch in pa.ipc.open_stream(self.file):
            heartbeat.beat()
            first, last = np.searchsorted(self.places, [start, start + len(batch)])
            table = pa.table(batch.take(self.places[first:last] - start))
            yield table.set_column(SAMPLE_SCHEMA.get_field_index("set"), "set", pa.repeat(self.name, len(table)))
            start += len(batch)


def _with_its_columns(sample: Sample) -> Sample:
    """To an environment, rows with one prompt are different tasks if their columns differ in more than the id."""
    id_column = find_key(sample.columns, ID_KEYS)
    return with_observation(sample, canonical_json({**sample.columns, id_column or "": None}))


def hash_as_written(sample: Sample) -> int:
    return derive_seed(canonical_json([*sample.messages, *(medium.identity for medium in sample.media)]))


def _held_out_ids(splits: Splits, labels: Container[str]) -> dict[str, str]:
    """Return the `set_label` of each sample in those sets, by its id."""
    tables = {split: read_table(splits.file(split), ["id", "set"]).to_pylist() for split in ("validation", "test")}
    found = ((row["id"], set_label(split, row["set"])) for split, rows in tables.items() for row in rows)
    return {sample_id: label for sample_id, label in found if label in labels}


class SplitReader(SampleReader):
    _prompt_hash = staticmethod(hash_as_written)
    """Samples are held out in the order of this hash, each with all copies of its prompt."""
    trained_ids: Container[str] = ()
    """The ids of the samples that the model has been trained on. They are never held out."""
    forked_splits: Splits | None = None
    """The samples that were held out there stay in their sets, so that a fork's scores compare with earlier ones."""
    resized_sets: Container[str] = ()
    """The labels of the sets that the fork gives another size. Only these may shrink."""

    def write(self, splits: Splits) -> Counter[tuple[str, str]]:
        """Write each split's file, and count the samples by split and set."""
        splits.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as spools:
            assigned = self._assign_splits(splits, spools)
            for split, sets in assigned.items():
                tables = (table for members in sets for table in members.tables())
                write_sample_tables(splits.file(split), tables, [name for s in sets for name in s.optional_fields])
        for one, other in (("train", "validation"), ("train", "test"), ("validation", "test")):
            if shared := _count_shared_prompts(assigned[one], assigned[other]):
                self.remarks[f"prompts are in both {one} and {other}, so {other} scores will flatter"] = shared
        return Counter({(split, members.name): len(members) for split, sets in assigned.items() for members in sets})

    def _assign_splits(self, splits: Splits, spools: ExitStack) -> dict[str, list[SpooledSet]]:
        def spool() -> IO[bytes]:
            # The spool is beside the output, since the system's temporary folder may be in memory.
            return spools.enter_context(tempfile.TemporaryFile(prefix=".", suffix=".partial", dir=splits.folder))

        settings = self._settings
        wanted: list[tuple[str, str, ValidationSet]] = [("test", "test", settings.test)] if settings.test else []
        wanted += [("validation", name, spec) for name, spec in settings.validation.items()]
        # With a hold-out the limit comes afterwards, so that it never changes which samples are held out.
        # `auto` is no reason to read beyond the limit, which is set for a quick try.
        holds_out = any(isinstance(spec, int | float) for _, _, spec in wanted)
        # A set with a file of its own may use the training file's ids for other rows.
        held_out_ids = _held_out_ids(self.forked_splits, settings.held_out_sizes()) if self.forked_splits else {}
        origins = Origins()
        rows = origins.noting(self.samples_with_origins("train", "train", settings.train))
        train = self._read_set(
            spool(), "train", "train", settings.train, islice(rows, None if holds_out else settings.limit), held_out_ids
        )
        write_table(splits.origins, origins.table(), values_repeat=False)
        total = len(train)
        assigned: dict[str, list[SpooledSet]] = {"validation": [], "test": []}
        for split, name, spec in wanted:
            if isinstance(spec, list):
                limited = islice(self.samples(split, name, spec), settings.limit)
                assigned[split].append(self._read_set(spool(), split, name, spec, limited, {}))
                continue
            may_shrink = set_label(split, name) in self.resized_sets
            if isinstance(spec, str):
                held_out, train = _hold_out_if_enough(train, min(total, settings.limit or total), name, may_shrink)
            else:
                held_out, train = _hold_out(train, spec, total, split, name, may_shrink)
            assigned[split] += [replace(held_out[: settings.limit], name=name)] if held_out else []
        return assigned | {"train": [train[: settings.limit]]}

    def _read_set(
        self,
        spool: IO[bytes],
        split: str,
        name: str,
        sources: Sources,
        unread: Iterator[Sample],
        held_out_ids: Mapping[str, str],
    ) -> SpooledSet:
        earlier = len(self.set_aside)
        for_environment = self._row_options.for_environment
        samples = SpooledSet.write(
            spool, name, unread, self._prompt_hash, self.trained_ids, held_out_ids, for_environment=for_environment
        )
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


def _count_shared_prompts(one: list[SpooledSet], other: list[SpooledSet]) -> int:
    if not one or not other:
        return 0
    groups = copy_groups(np.concatenate([members.loose_hashes for members in (*one, *other)]))
    ours, theirs = np.split(groups, [sum(map(len, one))])
    return len(np.intersect1d(ours, theirs))


def _hold_out(
    train: SpooledSet, size: HeldOut, total: int, split: str, name: str, may_shrink: bool
) -> tuple[SpooledSet, SpooledSet]:
    """Split by a hash of the prompt, so that copies stay together and neither row order nor the seed matters."""
    count = size if isinstance(size, int) else max(1, round(size * total))
    groups = copy_groups(train.loose_hashes)
    lowest = np.full(groups.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(lowest, groups, train.prompt_hashes)
    # A fork first takes what this set had before, and last what another set had.
    earlier_sets = [train.was_held_out_in == set_label(split, name), train.was_held_out_in != ""]
    tier = np.select([np.isin(groups, groups[members]) for members in earlier_sets], [0, 2], default=1)
    order = tier * len(train) + np.unique(lowest[groups], return_inverse=True)[1]
    is_unseen = _is_unseen(train, groups)
    if (unseen := int(is_unseen.sum())) < min(count, len(train)):
        raise BadInput(
            f"data.{split} holds out {count} samples, but the rounds that are kept have trained on all but {unseen}. "
            f"Give data.{split} a file of its own, add rows to data.train, or use --from-round 0."
        )
    # New copies of a held-out prompt join its set, and displace none of its samples.
    counted = order[is_unseen & ((tier > 0) | earlier_sets[0])]
    is_held_out = is_unseen & (order <= np.sort(counted)[min(count, len(counted)) - 1])
    if not may_shrink:
        is_held_out |= is_unseen & (tier == 0)
    if is_held_out.all():
        raise BadInput(f"data.{split} holds out {count} samples, which leaves none of the {len(train)} for training.")
    return train[is_held_out], train[~is_held_out]


def _hold_out_if_enough(train: SpooledSet, total: int, name: str, may_shrink: bool) -> tuple[SpooledSet, SpooledSet]:
    """Hold out nothing of few samples, of copies of a few prompts, or where a fork has trained on nearly all."""
    unseen = int(_is_unseen(train, copy_groups(train.loose_hashes)).sum()) if train.was_trained_on.any() else total
    kept = 0 if may_shrink else int((train.was_held_out_in == set_label("validation", name)).sum())
    count = min(int(_AUTO_SHARE * total), _MOST_HELD_OUT, unseen)
    if count := count if count >= _FEWEST_HELD_OUT else min(kept, unseen):
        with suppress(BadInput):
            held_out, rest = _hold_out(train, count, total, "validation", name, may_shrink)
            if kept or len(held_out) <= 2 * count:
                return held_out, rest
    return train[:0], train


def _is_unseen(train: SpooledSet, groups: NDArray[np.int64]) -> NDArray[np.bool_]:
    return ~np.isin(groups, groups[train.was_trained_on])


class KnownPrompts:
    """A set of prompts, in which `in` also finds copies that differ in spacing, case or system message."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._systems: dict[int, set[int]] = {}
        for question, system in map(loose_hashes, samples):
            self._systems.setdefault(question, set()).add(system)

    def __contains__(self, sample: Sample) -> bool:
        question, system = loose_hashes(sample)
        systems = self._systems.get(question, set())
        return system in systems or 0 < len(systems) <= _MOST_SYSTEM_MESSAGES


def copy_groups(hashes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a group number for each row of `loose_hashes`. Copies of one prompt get the same number."""
    distinct, place = np.unique(hashes, axis=0, return_inverse=True)
    _, first, question, systems = np.unique(distinct[:, 0], return_index=True, return_inverse=True, return_counts=True)
    groups = np.where(systems[question] > _MOST_SYSTEM_MESSAGES, np.arange(len(distinct)), first[question])
    return groups[place.ravel()]


def _folded(messages: list[Message]) -> list[str]:
    texts = (unicodedata.normalize("NFC", message_text(message)).casefold() for message in messages)
    # Only a space between two words counts, since `1 23` is not `12 3`.
    return [" ".join(_WORD_OR_SIGN.findall(text)) for text in texts]
