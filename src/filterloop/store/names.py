"""The names that users give runs. Runs that resume or repeat one another share a name, which stands for the latest."""

import re
from contextlib import suppress

from filterloop.config.defaults import decided
from filterloop.config.differences import differing_keys, without_revisions
from filterloop.config.loading import load_config
from filterloop.config.schema import Config
from filterloop.errors import BadInput
from filterloop.store.home import Home
from filterloop.store.runs import find_run, run_with_id, runs_by_name

_NAME = re.compile(r"\w[\w .+=-]{0,63}(?<! )")
_SETTINGS_SHOWN = 5


def require_usable_name(home: Home, name: str, config: Config, resumes: str | None) -> None:
    """A new run may take the name of one that it resumes or repeats, or of one that failed before it had a round."""
    if not _NAME.fullmatch(name):
        raise BadInput(
            "--name: a name has up to 64 letters, digits, spaces and _ . + = -, and starts with a letter or a digit. "
            f"{name[:80]!r} cannot be used."
        )
    if run_with_id(home, name):
        raise BadInput(f"--name: {name!r} is the id of a run. Choose another name.")
    if not (named := runs_by_name(home).get(name)) or named[-1].name == resumes:
        return
    summary, cause = named[-1].summary(), "whose settings cannot be read"
    if summary.state == "running":
        raise BadInput(f"--name: run {summary.run} is called {name!r}, and is still running. Choose another name.")
    if summary.state == "failed" and not any(run.summary().rounds for run in named):
        return
    # A repeat would decide its defaults as the first run did, whose resumes have only inherited them.
    defaults = {key: value for run in named for key, value in run.decided_defaults().items()}
    config = decided(config, {key: defaults[key] for key in config.undecided & defaults.keys()})
    with suppress(BadInput):
        keys = differing_keys(without_revisions(load_config(str(named[-1].config))), without_revisions(config))
        if not keys:
            return
        cause = f"which differs in {', '.join(keys[:_SETTINGS_SHOWN])}{' and more' if keys[_SETTINGS_SHOWN:] else ''}"
    raise BadInput(
        f"--name: {name!r} is the name of run {summary.run}, {cause}. Choose another name, or use `filterloop resume` "
        "to go on with that run, or `filterloop rm` to remove it."
    )


def with_run_ids(home: Home, config: Config) -> Config:
    """Name the runs that an evaluation scores by their ids, since a name may pass to a later run."""
    if not config.evaluate:
        return config
    arms = dict(config.evaluate.arms)
    for title, arm in config.evaluate.arms.items():
        if arm.run:
            # Whoever needs the run then says what is wrong, and names its arm.
            with suppress(BadInput):
                arms[title] = arm.model_copy(update={"run": find_run(home, arm.run).name})
    return config.model_copy(update={"evaluate": config.evaluate.model_copy(update={"arms": arms})})


def inherited_name(home: Home, resumed: str) -> str | None:
    """Return the resumed run's name, unless it has passed to a later run since."""
    return next((name for name, runs in runs_by_name(home).items() if runs[-1].name == resumed), None)
