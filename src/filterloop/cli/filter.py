"""`filterloop filter`: one filtering step on a file, for use beside any trainer."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from filterloop.api import filtering
from filterloop.cli.columns import column_mapping
from filterloop.curriculum.filtering import describe_dropped
from filterloop.report.text import printable


def filter_file(format_name: str, columns: Sequence[str], as_json: bool, **options: Any) -> None:
    with redirect_stdout(sys.stderr):
        done = filtering.filter(format=format_name, columns=column_mapping(columns), **options)
    if as_json:
        print(json.dumps(vars(done) | {"path": str(done.path)}, indent=1))
        return
    summary = f"Kept {done.kept} of {done.rows} rows in {done.path}. Dropped: {describe_dropped(done.dropped)}."
    print(printable("\n".join([summary, *done.warnings])))
