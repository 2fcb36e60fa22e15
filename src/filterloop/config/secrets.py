"""Secrets in the arguments for a user's function or for vLLM. A config only names a variable that has the value.

So whatever stores or shows a config is safe as it is, and logs lose the value as they lose any secret variable's.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from filterloop.errors import BadInput
from filterloop.privacy import OPTION_SECRET_PREFIX, is_secret_number, names_a_credential, secrets_in_setting

_REFERENCE = re.compile(rf"\$\{{({OPTION_SECRET_PREFIX}\w+)(:int)?\}}")
_BLOCKS = ("options", "vllm")
"""The settings that take any arguments. Every other one refuses a secret, or has no use for one."""
# These parts are left out of a variable's name, so that `reward: {...}` and `reward: [{...}]` give the same one.
_IMPLIED = ("options", "0")


def may_hold_secrets(override: str) -> bool:
    return any(block in override for block in _BLOCKS)


def hide_secrets(key: str, value: Any, found: dict[str, str]) -> Any:
    """Return `value` with a reference in place of each secret, which goes into `found` under its variable's name."""
    if isinstance(value, dict):
        return {name: hide_secrets(f"{key}.{name}", item, found) for name, item in value.items()}
    if isinstance(value, list):
        return [hide_secrets(f"{key}.{index}", item, found) for index, item in enumerate(value)]
    if not isinstance(value, str | int) or {*_BLOCKS}.isdisjoint((path := key.split("."))[:-1]):
        return value
    if given := references_in(value):
        # A later layer that names the variable means its present value, and not an earlier layer's.
        for variable in given:
            found.pop(variable, None)
        return value
    place = re.sub(r"[^A-Z0-9]", "_", "_".join(part for part in path if part not in _IMPLIED).upper())
    names = [part for part in path[min(map(path.index, {*_BLOCKS} & {*path})) :] if not part.isdecimal()]
    # All that lies under a name such as `credentials` is secret, whatever it is called itself.
    name = next(filter(names_a_credential, names), names[-1])
    if isinstance(value, int):
        if not is_secret_number(name, value):
            return value
        found[variable := f"{OPTION_SECRET_PREFIX}{place}"] = str(value)
        return f"${{{variable}:int}}"
    for number, (start, end) in reversed(list(enumerate(secrets_in_setting(name, value)))):
        variable = f"{OPTION_SECRET_PREFIX}{place}{f'__{number}' if number else ''}"
        found[variable] = value[start:end]
        value = f"{value[:start]}${{{variable}}}{value[end:]}"
    return value


def references_in(value: Any) -> set[str]:
    return {variable for _, text in _texts("", value) for variable, _ in _REFERENCE.findall(text)}


def require_secrets(options: dict[str, Any]) -> None:
    for name, text in _texts("", options):
        if missing := sorted(references_in(text) - os.environ.keys()):
            raise BadInput(
                f"The option {name} is a secret, which is never stored. Export it as {missing[0]}, or give it again "
                "with --set."
            )


def with_secrets(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with their secrets filled in. Pass the result only to the call that takes it."""

    def revealed(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: revealed(item) for name, item in value.items()}
        if isinstance(value, list):
            return [revealed(item) for item in value]
        if not isinstance(value, str):
            return value
        text = _REFERENCE.sub(lambda found: os.environ[found[1]], value)
        is_a_number = (whole := _REFERENCE.fullmatch(value)) and whole[2] and re.fullmatch(r"-?[0-9]+", text)
        return int(text) if is_a_number else text

    require_secrets(options)
    return {name: revealed(value) for name, value in options.items()}


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(f"{name}.{part}" if name else str(part), item)
