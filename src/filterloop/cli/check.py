"""`filterloop check`."""

import json
import sys

from filterloop.api.check.checking import check
from filterloop.report.text import printable


def check_config(name: str, overrides: list[str], *, trial: bool, as_json: bool, gpus: str | None = None) -> None:
    checked = check(name, overrides, trial=trial, gpus=gpus)
    if not as_json:
        print(printable("\n".join([*checked.lines, *checked.closing])))
        return
    for warning in (line for line in checked.lines if line.lstrip().startswith("Warning")):
        print(warning.strip(), file=sys.stderr)
    print(json.dumps(checked.fields, indent=1))
