"""`filterloop report`: which run, and which file."""

import json
from pathlib import Path

from filterloop.errors import BadInput
from filterloop.faults import is_disk_full
from filterloop.files import write_text
from filterloop.report.html.page import render_page
from filterloop.report.html.source import Source, own_arm_of
from filterloop.report.html.text import shown
from filterloop.report.text import size_text
from filterloop.store.home import Home
from filterloop.store.relocation import open_home
from filterloop.store.runs import find_run


def report_run(run: str | None, out: Path | None, details: int, thumbnails: int, as_json: bool) -> None:
    home = open_home()
    source = Source(home, find_run(home, run))
    # A comparison ends with a control, but is about the config.
    if run is None and (own := own_arm_of(source)):
        source = Source(home, own)
    file = (out or Path(f"report-{source.run.name}.html")).absolute()
    _require_harmless(file, home)
    page = render_page(source, details, thumbnails)
    try:
        write_text(file, page)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise BadInput(f"--out: cannot write {file}: {error.strerror}.") from None
    size, left_out = file.stat().st_size, [shown(note) for note in source.left_out]
    if as_json:
        print(json.dumps({"run": source.run.name, "path": str(file), "bytes": size, "left_out": left_out}, indent=1))
    else:
        print(shown(f"Wrote {file} ({size_text(size)}), on run {source.run.name}."), *left_out, sep="\n  ")


def _require_harmless(file: Path, home: Home) -> None:
    if file.exists() and file.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--out: {file} exists, and would be lost. Give a name that ends in .html.")
    if home.entry_holding(file.resolve()):
        raise BadInput(f"--out: {file} is among the store's stages, which must not change. Name another.")
