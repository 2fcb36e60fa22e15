"""The settings in which two configs differ."""

from collections.abc import Mapping
from typing import Any

from filterloop.config.fields import flatten, with_marked
from filterloop.config.schema import Config
from filterloop.config.section import MODEL


def without_revisions(config: Config) -> dict[str, Any]:
    """Return the flattened settings without the Hub commits that a run records, since the user did not write them."""
    unpinned = with_marked(config, MODEL, lambda name: name.partition("@")[0])
    return dict(flatten(unpinned.model_dump(exclude={"revision"})))


def differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values differ, in the settings' order. An empty block equals one that is unset."""
    keys = (key for key in {**first, **second} if first.get(key) != second.get(key))
    return [key for key in keys if not all(side.get(key) in (None, {}) for side in (first, second))]
