"""`filterloop init --from`: a config from another system's command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filterloop.errors import BadInput, did_you_mean
from filterloop.migration.conversion import convert
from filterloop.migration.systems import SYSTEMS
from filterloop.migration.text import account, config_text


@dataclass(frozen=True)
class Converted:
    text: str
    """The config, as commented YAML."""
    account: list[str]
    """Lines that say what became of each argument."""


def convert_arguments(system: str, arguments: Sequence[str], folder: Path) -> Converted:
    """Convert a script's arguments into a config that is to lie in `folder`."""
    if system not in SYSTEMS:
        raise BadInput(f"--from: there is no system {system!r}. {did_you_mean(system, SYSTEMS)}")
    conversion = convert(SYSTEMS[system], arguments)
    return Converted(config_text(conversion, folder), list(account(conversion)))
