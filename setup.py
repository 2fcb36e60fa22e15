"""Refuses to build from a checkout whose symlinks are plain files, which would give a wheel with parts missing."""

from pathlib import Path

from setuptools import setup

package = Path(__file__).parent / "src" / "filterloop"
if broken := [name for name in ("flows", "tasks", "kernels") if not (package / name).is_dir()]:
    raise SystemExit(
        f"In src/filterloop, {', '.join(broken)} should be symlinks to folders. "
        "Clone again with symlinks on: git clone -c core.symlinks=true URL"
    )
setup()
