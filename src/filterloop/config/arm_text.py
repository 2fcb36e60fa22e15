"""An arm of a comparison as it is typed: a filter policy, settings, or a policy followed by settings."""

import re

from filterloop.config.schema import Config

# A value may hold spaces and commas too, so only those before something like a setting's name separate.
_SETTING = rf"(?:\w+(?:\.[\w-]+)+|{'|'.join(Config.model_fields)})="
_SEPARATOR = re.compile(rf"(?<![\s,])[\s,]+(?={_SETTING})")


def split_arm(text: str) -> tuple[str | None, list[str]]:
    """Return the arm's policy, if it names one, and its `key=value` overrides."""
    first, *others = _SEPARATOR.split(text.strip())
    return (None, [first, *others]) if re.match(r"[\w.-]+=", first) else (first, others)
