"""What a user's function is, for a cache key: its source and that of the local modules it imports, found unrun."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from filterloop import plugins
from filterloop.errors import BadInput
from filterloop.store.digests import Digests


def fingerprint(name: str, digests: Digests) -> object:
    """A built-in's name, or a user's function by content, wherever it is kept."""
    if not plugins.is_reference(name):
        return name
    where, _, attribute = name.rpartition(":")
    if where.endswith(".py"):
        file, root, versions = Path(where), plugins.import_root(Path(where)), []
    else:
        file, root = _installed_module(where, name)
        distributions = metadata.packages_distributions().get(where.partition(".")[0], [])
        versions = sorted(metadata.version(distribution) for distribution in distributions)
    package = where.partition(".")[0] if not where.endswith(".py") else None
    own = digests.file(file)
    imported = sorted(digests.file(found) for found in _closure(file, root, package) - {file})
    return {"name": attribute, "source": own, "imports": imported, "versions": versions}


def _installed_module(module: str, reference: str) -> tuple[Path, Path]:
    """Its file, and the folder from which its package is imported."""
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top) if top else None
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    for root in (Path(place).parent for place in places):
        if file := plugins.module_file(module, root):
            return file, root
    raise BadInput(f"Cannot load {reference}: {sys.executable} has no module {module!r}, nor is it beside the config.")


def _closure(start: Path, root: Path, package: str | None) -> set[Path]:
    """Files reached by imports. For an installed module only its own package counts, not all of site-packages."""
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
