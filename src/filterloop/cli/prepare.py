"""`filterloop prepare`: the steps of its flow, without the wait for a Prefect server."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from filterloop.data.preferences.preparing import PairSource, prepare_files
from filterloop.records.preferences import Use
from filterloop.report.text import printable
from filterloop.store.home import Home
from filterloop.store.remote import Destination


def prepare_pairs(
    files: Sequence[str],
    out: Path,
    only: Sequence[Use],
    chosen_only: bool,
    copy_to: str | None,
    data_source: str | None,
    media_root: str | None,
    format_name: str,
    as_json: bool,
) -> None:
    # A user's format runs in this process, and its prints must not spoil --json.
    with redirect_stdout(sys.stderr):
        destination = Destination(copy_to) if copy_to else None
        source = PairSource(files, Home.locate().downloads, format_name, media_root)
        made = prepare_files(source, out, only, chosen_only=chosen_only, data_source=data_source)
        if destination:
            destination.copy(made.out, list(made.files))
            made = made.model_copy(update={"copied_to": copy_to})
    print(made.model_dump_json(indent=1) if as_json else printable("\n".join(made.describe())))
