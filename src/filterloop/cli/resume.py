"""Which run `filterloop resume` takes, and what it says before it starts."""

import sys
from contextlib import suppress
from typing import Any

from filterloop.config.fields import flatten
from filterloop.config.loading import load_config
from filterloop.config.schema import Config
from filterloop.errors import BadInput
from filterloop.report.text import printable
from filterloop.store.relocation import open_home
from filterloop.store.runs import RunFolder, find_run, latest_loop


def run_to_resume(name: str | None) -> RunFolder:
    """Someone whose scoring was interrupted means that, and must not be given an older loop."""
    home = open_home()
    run = find_run(home, name)
    if name is not None:
        return run
    run = latest_loop(home) if run.summary().has_reached_its_end else run
    if run.summary().is_arm:
        raise BadInput(
            f"The latest run, {run.name}, is an arm of a comparison, which goes on when `filterloop compare` is "
            "repeated. To resume a run by itself, give its name."
        )
    return run


def mention_edited_config(run: RunFolder) -> None:
    """Someone who has mended the file and then resumes must not be left to think that the edit took effect."""
    summary = run.summary()
    with suppress(BadInput):
        recorded = _without_revisions(load_config(str(run.config)))
        edited = _without_revisions(load_config(summary.config, summary.overrides))
        if keys := sorted(key for key in recorded.keys() | edited.keys() if recorded.get(key) != edited.get(key)):
            message = (
                f"{summary.config} now differs from this run in {', '.join(keys)}. The run's own settings are used: "
                "change them with --set, or use `filterloop run`."
            )
            print(printable(message), file=sys.stderr)


def _without_revisions(config: Config) -> dict[str, Any]:
    """A run notes the commit of each model from the Hub, which is no edit."""
    settings = config.model_dump(exclude={"revision"})
    for block, key in [*((part, "model") for part in settings["reward"]), (settings["train"]["ppo"], "critic")]:
        block[key] = block[key] and block[key].partition("@")[0]
    return dict(flatten(settings))
