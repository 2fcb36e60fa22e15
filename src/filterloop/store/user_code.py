"""Fingerprints of user code for cache keys: a function's source and its local imports, found without running it."""

import ast
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from itertools import pairwise
from pathlib import Path

from filterloop import plugins
from filterloop.config.outside import OutsideConfig
from filterloop.errors import BadInput
from filterloop.store.digests import Digests

_SCRIPTS_AND_CONFIGS = (".py", ".sh", ".yaml", ".yml", ".json", ".toml", ".jinja")


def fingerprint(name: str, digests: Digests) -> object:
    """A built-in's name, or a user's function by content, wherever it is kept."""
    if not plugins.is_reference(name):
        return name
    where, _, attribute = name.rpartition(":")
    file, versions = locate(name)[0], []
    if not where.endswith(".py"):
        distributions = metadata.packages_distributions().get(where.partition(".")[0], [])
        versions = sorted(metadata.version(distribution) for distribution in distributions)
    own = digests.file(file)
    imported = sorted(digests.file(found) for found in source_files(name) - {file})
    return {"name": attribute, "source": own, "imports": imported, "versions": versions}


def locate(reference: str) -> tuple[Path, Path]:
    """Return the function's file, and the folder from which that file imports its neighbours."""
    where = reference.rpartition(":")[0]
    if where.endswith(".py"):
        return Path(where), plugins.import_root(Path(where))
    return _installed_module(where, reference)


def source_files(reference: str) -> set[Path]:
    where = reference.rpartition(":")[0]
    return _closure(*locate(reference), None if where.endswith(".py") else where.partition(".")[0])


def command_fingerprint(settings: OutsideConfig, words: Sequence[str], digests: Digests) -> object:
    """An outside trainer's command, with the content of each script and config in place of its path."""
    folder = Path(settings.folder or ".").absolute()
    if not folder.is_dir():
        raise BadInput(f"train.outside.folder: there is no folder {folder}.")

    def described(before: str | None, word: str) -> object:
        option, equals, name = word.rpartition("=")
        file = folder / name
        if before == "-m" and (module := _local_main(word, folder)):
            file = module
        elif not ((file.suffix in _SCRIPTS_AND_CONFIGS or (before is None and "/" in name)) and _is_file(file)):
            return word
        return [option + equals, fingerprint(f"{file}:", digests) if file.suffix == ".py" else digests.file(file)]

    return {
        "words": [described(before, word) for before, word in pairwise([None, *words]) if word is not None],
        "files": [digests.file(Path(file)) for file in settings.files],
    }


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a word of text, too long for a name
        return False


def _local_main(module: str, folder: Path) -> Path | None:
    is_a_name = all(part.isidentifier() for part in module.split("."))
    return (
        plugins.module_file(f"{module}.__main__", folder) or plugins.module_file(module, folder) if is_a_name else None
    )


def _installed_module(module: str, reference: str) -> tuple[Path, Path]:
    """Return the module's file, and the folder from which its package is imported."""
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top) if top else None
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    for root in (Path(place).parent for place in places):
        if file := plugins.module_file(module, root):
            return file, root
    raise BadInput(f"Cannot load {reference}: {sys.executable} has no module {module!r}, nor is it beside the config.")


def _closure(start: Path, root: Path, package: str | None) -> set[Path]:
    """Return the files reached by imports. For an installed module, only its own package counts."""
    found, unread = {start}, [start]
    while unread:
        file = unread.pop()
        for module in _imported_modules(file, root):
            parts = module.split(".")
            for depth in range(1, len(parts) + 1) if package in (None, parts[0]) else ():
                target = plugins.module_file(".".join(parts[:depth]), root)
                if target and target not in found:
                    found.add(target)
                    unread.append(target)
    return found


def _imported_modules(file: Path, root: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise BadInput(f"{file}, line {error.lineno}: {error.msg}") from None
    own_package = file.parent.relative_to(root).parts
    if own_package:
        yield ".".join(own_package)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = own_package[: len(own_package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)
