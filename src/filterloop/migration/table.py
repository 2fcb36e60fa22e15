"""What a system's table is made of: rows that map some flags, or say why they are needless or unsupported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

Verdict = Literal["mapped", "needless", "unsupported"]
Settings = dict[str, Any]
"""Values by their settings' dotted names."""
Flags = Mapping[str, Any]
"""The system's default for each flag. A type stands for a flag that is unset by default. A name may hold `*`."""


class Values:
    """The flags' values, as the rows see them. It notes which flags are read, and what cannot be carried over."""

    def __init__(self, system: "System", given: Mapping[str, Any]) -> None:
        self._system = system
        self._given = given
        self.read: set[str] = set()
        self.refused: dict[str, str] = {}
        self.notes: list[str] = []

    def __getitem__(self, flag: str) -> Any:
        if flag in self._given:
            self.read.add(flag)
            return self._given[flag]
        return self._system.default(flag)

    def is_given(self, flag: str) -> bool:
        return self._given.get(flag) is not None

    def under(self, prefix: str) -> dict[str, Any]:
        """Return the flags below a dotted prefix, as nested mappings."""
        nested: dict[str, Any] = {}
        for flag in self._given:
            if flag.startswith(f"{prefix}."):
                assign(nested, flag.removeprefix(f"{prefix}."), self[flag])
        return nested

    def choose(self, flag: str, choices: Mapping[Any, Any]) -> Any:
        """Return our word for the flag's value. An unknown value is refused, and the first choice stands in."""
        if (value := self[flag]) in list(choices):
            return choices[value]
        known = [str(choice) for choice in choices if choice is not None]
        self.refuse(flag, f"It can be {', '.join(known)}. The config is as for {known[0]}")
        return next(iter(choices.values()))

    def refuse(self, flag: str, why: str) -> None:
        self.refused[flag] = why

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Row:
    verdict: Verdict
    flags: Flags
    text: str
    """What the docs page says of the flags. It is also the reason that the command gives."""
    convert: Callable[[Values], Settings] | None = None


@dataclass(frozen=True)
class System:
    name: str
    title: str
    syntax: Literal["hydra", "argparse"]
    rows: Sequence[Row]
    required: Mapping[str, str]
    """The flag that gives each setting without which there is no run."""
    curriculum: str
    """The comment on `filter.policy`."""
    canonical: Callable[[str], str] = str
    """Gives a flag's name in the table, from the name that was typed."""
    from_file: Callable[[Mapping[str, Any]], Settings] = lambda given: {}
    """Gives the flags in the config file that a command line names."""

    def find(self, flag: str) -> tuple[Row, Any] | None:
        """Return a flag's row and default. An exact name comes before any pattern."""
        entries = [(name, row) for row in self.rows for name in row.flags]
        exact = [(name, row) for name, row in entries if name == flag]
        matches = exact or [(name, row) for name, row in entries if fnmatchcase(flag, name)]
        return next(((row, row.flags[name]) for name, row in matches), None)

    def default(self, flag: str) -> Any:
        found = self.find(flag)
        assert found, f"{flag} is not in the table of {self.name}"
        return None if isinstance(found[1], type) else found[1]

    def kind(self, flag: str) -> type:
        """Return the type of a flag's value, or `object` if the table does not say."""
        if not (found := self.find(flag)) or found[1] is None:
            return object
        return found[1] if isinstance(found[1], type) else type(found[1])

    def spelled(self, flag: str) -> str:
        return f"--{flag}" if self.syntax == "argparse" else flag


def assign(document: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if not isinstance(document.get(parent), dict):
            document[parent] = {}
        document = document[parent]
    document[name] = value


def same(flag: str, default: Any, setting: str) -> Row:
    return Row("mapped", {flag: default}, f"`{setting}`", lambda values: {setting: values[flag]})


def positive(flag: str, default: Any, setting: str) -> Row:
    """Map a flag for which 0 or -1 means that it is off."""

    def convert(values: Values) -> Settings:
        return {setting: values[flag]} if (values[flag] or 0) > 0 else {}

    return Row("mapped", {flag: default}, f"`{setting}`, if above 0", convert)


def choice(flag: str, default: Any, setting: str, choices: Mapping[str, Any]) -> Row:
    def convert(values: Values) -> Settings:
        return {} if values[flag] is None else {setting: values.choose(flag, choices)}

    return Row("mapped", {flag: default}, f"`{setting}`, for {', '.join(map('`{}`'.format, choices))}", convert)


def mapped(flags: Flags, text: str) -> Callable[[Callable[[Values], Settings]], Row]:
    """Make a row of a function that gives the flags' settings."""
    return lambda convert: Row("mapped", flags, text, convert)


def implied(text: str, settings: Settings) -> Row:
    """Carry over what the system always does, and has no flag for."""
    return Row("mapped", {}, text, lambda values: dict(settings))


def needless(names: str, why: str) -> Row:
    return Row("needless", dict.fromkeys(names.split()), why)


def unsupported(flags: Flags | str, why: str) -> Row:
    """List flags that we lack. One that is given its default, at which it does nothing, is only needless."""
    return Row("unsupported", dict.fromkeys(flags.split()) if isinstance(flags, str) else flags, why)
