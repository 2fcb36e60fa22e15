"""From samples' plain values to classes, and from those to the features of the posteriors. It needs only NumPy."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from filterloop.errors import BadInput, did_you_mean
from filterloop.kernels.arrays import Ints
from filterloop.kernels.curriculum.evidence import Feature, category, quantile_codes, quantity

Classes = dict[str, Ints]
"""Each sample's class, for each feature's name."""
_MOST_CLASSES = 24
_MOST_COLUMNS = 128


def classes_of(
    sources: Sequence[str], lengths: Sequence[int], columns: dict[str, list[Any]]
) -> tuple[Classes, Classes]:
    """Return the categories and the ordered quantities. A column that only repeats another is left out."""
    categories = {"source": np.unique(sources, return_inverse=True)[1]}
    quantities = {"length": quantile_codes(np.array(lengths, float), _MOST_CLASSES)}
    for name, values in columns.items():
        is_numeric = all(value is None or _is_a_quantity(value) for value in values)
        codes = quantile_codes(np.array(values, float), _MOST_CLASSES) if is_numeric else _common_values(values)
        is_new = not any(np.array_equal(codes, known) for known in (*categories.values(), *quantities.values()))
        if codes.any() and is_new:
            (quantities if is_numeric else categories)[f"column {name}"] = codes
    return categories, quantities


def features_of(categories: Classes, quantities: Classes) -> dict[str, Feature]:
    """Return the features in which the samples differ."""
    found = {name: category(_fewer(codes)) for name, codes in categories.items() if codes.any()}
    return found | {name: quantity(codes) for name, codes in quantities.items() if codes.any()}


def plain_columns(
    rows: Sequence[Mapping[str, Any]], wanted: Sequence[str] | None, setting: str
) -> dict[str, list[Any]]:
    """Return the columns with plain values. A nested column is named as in `extra_info.level`."""

    def leaves(columns: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in columns.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{name}.")
            elif isinstance(value, str | int | float):
                yield prefix + name, value

    counts = Counter(name for row in rows for name, _ in leaves(row, ""))
    for name in wanted or ():
        if name not in counts:
            raise BadInput(f"{setting}: no training row has text or a number in {name!r}. {did_you_mean(name, counts)}")
    # A mapping whose keys differ from row to row would otherwise give as many columns as there are rows.
    commonest = sorted(counts, key=lambda name: (-counts[name], name))[:_MOST_COLUMNS]
    found: dict[str, list[Any]] = {name: [None] * len(rows) for name in sorted(commonest if wanted is None else wanted)}
    for place, row in enumerate(rows):
        for name, value in leaves(row, ""):
            if name in found:
                found[name][place] = value
    return found


def _is_a_quantity(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) <= sys.float_info.max)


def _common_values(values: list[Any]) -> Ints:
    """Values that are rare, as a sample's own id is, share the code 0."""
    counts = Counter(map(str, values))
    common = sorted((value for value in counts if counts[value] > 1), key=lambda value: (-counts[value], value))
    codes = {value: code for code, value in enumerate(sorted(common[:_MOST_CLASSES]), 1)}
    return np.unique([codes.get(str(value), 0) for value in values], return_inverse=True)[1]


def _fewer(codes: Ints) -> Ints:
    """Merge all but the largest classes into one."""
    places = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
    return np.minimum(places, 4 * _MOST_CLASSES)[codes]
