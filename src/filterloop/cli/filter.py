"""`filterloop filter`: one filtering step on a file, for use beside any trainer."""

import json
import math
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError

from filterloop import plugins
from filterloop.config.curriculum import FilterConfig
from filterloop.curriculum.filtering import count_dropped, describe_dropped, filter_samples
from filterloop.data.difficulty_files import DifficultyFile
from filterloop.errors import BadInput


def filter_file(file: Path, out: Path, policy: str, seed: int, options: dict[str, Any], *, as_json: bool) -> None:
    settings = _settings(policy, options)
    difficulties = DifficultyFile.read(file)
    if out.exists() and out.samefile(file):
        raise BadInput("--out is the file that is read. Its dropped rows would be lost; name another.")
    scores = pd.DataFrame({"score": difficulties.scores}).rename(index=str).reset_index(names="id")
    # As in Time-R1, `random` too draws only from rows that have a difficulty.
    usable = scores if settings.policy == "none" else scores.dropna()
    with redirect_stdout(sys.stderr):
        kept, decisions = filter_samples(usable, list(usable["id"]), settings, seed)
    dropped = dict(Counter(count_dropped(decisions)) + Counter(broken=len(scores) - len(usable)))
    if not kept:
        raise BadInput(
            f"{policy} keeps no row of {file}, so nothing was written. Dropped: {describe_dropped(dropped)}."
        )
    try:
        difficulties.write(out, [int(position) for position in kept])
    except OSError as error:
        raise BadInput(f"Cannot write {out}: {error.strerror}.") from None
    if as_json:
        print(json.dumps({"rows": len(scores), "kept": len(kept), "dropped": dropped, "path": str(out)}, indent=1))
        return
    print(f"Kept {len(kept)} of {len(scores)} rows in {out}. Dropped: {describe_dropped(dropped)}.")
    if "broken" in dropped:
        first = next(row for row, score in enumerate(difficulties.scores, 1) if math.isnan(score))
        print(f"A broken row has no difficulty from 0 to 100. The first is row {first}.")


def _settings(policy: str, options: dict[str, Any]) -> FilterConfig:
    given = {name: value for name, value in options.items() if value is not None}
    try:
        return FilterConfig(policy=plugins.anchor(policy, Path.cwd()), **given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(f"--{str(problem['loc'][0]).replace('_', '-')}: {problem['msg']}.") from None
