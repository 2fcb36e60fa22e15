"""The stored features by which a run's samples are alike: source, length, columns, and the text itself."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from filterloop import heartbeat, plugins
from filterloop.config.curriculum import SimilarConfig
from filterloop.curriculum.adaptive.features import classes_of, features_of, plain_columns
from filterloop.errors import BadInput
from filterloop.kernels.arrays import Ints
from filterloop.kernels.curriculum.evidence import Feature, standardised_vectors
from filterloop.records.jobs import JobFolder, SimilarityJob
from filterloop.records.samples import Sample, message_text, read_samples
from filterloop.records.stored import read_table, write_table

NGRAMS = "ngrams"
_DIMENSIONS = 192
_TEXTS_AT_A_TIME = 256
_TEXTS_FOR_A_VOCABULARY = 20_000


@dataclass(frozen=True)
class Similarity:
    """The samples' features. Rows are sorted by id, so that the order of a data file changes nothing."""

    ids: pa.Array
    categories: dict[str, Ints]
    quantities: dict[str, Ints]
    vectors: NDArray[np.float32] | None = None

    @classmethod
    def of(cls, samples: Sequence[Sample], settings: SimilarConfig) -> Self:
        samples = sorted(samples, key=lambda sample: sample.id)
        texts = ["\n".join(map(message_text, sample.messages)) for sample in samples]
        columns = plain_columns([sample.columns for sample in samples], settings.columns, "filter.similar.columns")
        categories, quantities = classes_of([sample.source or "" for sample in samples], list(map(len, texts)), columns)
        vectors = standardised_vectors(_embed(texts, settings.embedding), _DIMENSIONS) if settings.embedding else None
        return cls(pa.array([sample.id for sample in samples], pa.string()), categories, quantities, vectors)

    @property
    def sources(self) -> Ints:
        return self.categories["source"]

    def features(self) -> dict[str, Feature]:
        """Return the features in which the samples differ."""
        return self._features

    @cached_property
    def _features(self) -> dict[str, Feature]:
        found = features_of(self.categories, self.quantities)
        return found if self.vectors is None else found | {"text": Feature(np.arange(len(self.ids)), self.vectors)}

    def write(self, path: Path) -> None:
        columns = {"id": self.ids} | {f"category/{name}": codes for name, codes in self.categories.items()}
        columns |= {f"quantity/{name}": codes for name, codes in self.quantities.items()}
        if self.vectors is not None:
            columns["vector"] = pa.FixedSizeListArray.from_arrays(self.vectors.ravel(), self.vectors.shape[1])
        write_table(path, pa.table(columns))

    @classmethod
    def read(cls, path: Path) -> Self:
        table = read_table(path)

        def codes(kind: str) -> dict[str, Ints]:
            names = [name for name in table.column_names if name.startswith(kind)]
            return {name.removeprefix(kind): table[name].to_numpy() for name in names}

        vectors = None
        if "vector" in table.column_names:
            vectors = table["vector"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        return cls(table["id"].combine_chunks(), codes("category/"), codes("quantity/"), vectors)


def _embed(texts: list[str], embedding: str) -> NDArray[np.float32]:
    if embedding == NGRAMS:
        return _ngrams(texts)
    function = plugins.load(embedding)
    batches: list[NDArray[np.float32]] = []
    for start in range(0, len(texts), _TEXTS_AT_A_TIME):
        heartbeat.beat()
        batch = texts[start : start + _TEXTS_AT_A_TIME]
        try:
            batches.append(vectors := np.asarray(function(batch), np.float32))
        except Exception as error:
            raise BadInput(f"The embedding {embedding} failed: {type(error).__name__}: {error}") from None
        is_a_table = vectors.ndim == 2 and vectors.size and vectors.shape == (len(batch), batches[0].shape[1])
        if not is_a_table or not np.isfinite(vectors).all():
            raise BadInput(
                f"The embedding {embedding} must return a vector of finite numbers for each text, all of one length. "
                f"For {len(batch)} texts it returned an array of shape {vectors.shape}."
            )
    return np.concatenate(batches)


def _ngrams(texts: list[str]) -> NDArray[np.float32]:
    """Return which words and character pairs each text has, among those that come closest to halving the texts."""

    def pieces(text: str) -> set[str]:
        heartbeat.beat()
        return {*re.findall(r"\w+", text.lower()), *map(str.__add__, text, text[1:])}

    some = texts[:: 1 + len(texts) // _TEXTS_FOR_A_VOCABULARY]
    counts = Counter(piece for text in some for piece in pieces(text))
    informative = sorted(counts, key=lambda piece: (abs(counts[piece] - len(some) / 2), piece))[:_DIMENSIONS]
    places = {piece: place for place, piece in enumerate(informative)}
    vectors = np.zeros((len(texts), max(1, len(places))), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        vector[[places[piece] for piece in pieces(text) & places.keys()]] = 1
    return vectors


def run(job: SimilarityJob, folder: JobFolder) -> None:
    """This is a worker's job because a user's embedding may load a model."""
    Similarity.of(read_samples(job.samples), job.settings).write(job.output)
