"""The names that users give runs. Runs that resume or repeat one another share a name, which stands for the latest."""

import re
from contextlib import suppress
from typing import Any

from filterloop.config.defaults import decided
from filterloop.config.differences import differing_keys, without_revisions
from filterloop.config.loading import load_config
from filterloop.config.schema import Config
from filterloop.errors import BadInput
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder, find_run, resumed_runs, run_with_id, runs_by_name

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
    # A repeat would decide its defaults as the run did.
    defaults = _decided_defaults(home, named[-1])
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


def _decided_defaults(home: Home, run: RunFolder) -> dict[str, Any]:
    """Return the defaults that the run has decided, or has inherited from the runs that it resumes."""
    runs = [run, *(earlier for earlier, _ in resumed_runs(home, run.summary()))]
    return {key: value for one in reversed(runs) for key, value in one.decided_defaults().items()}


def with_run_ids(home: Home, config: Config, retried: RunFolder | None = None) -> Config:
    """Name the runs that an evaluation scores by their ids, since a name may pass to a later run.

    If the evaluation is `retried`, a name stands for the run that its earlier attempt scored.
    """
    if not config.evaluate:
        return config
    scored = _scored_runs(home, retried) if retried else {}
    arms = dict(config.evaluate.arms)
    for title, arm in config.evaluate.arms.items():
        if arm.run:
            # Whoever needs the run then says what is wrong, and names its arm.
            with suppress(BadInput):
                arms[title] = arm.model_copy(
                    update={"run": scored.get((title, arm.run)) or find_run(home, arm.run).name}
                )
    return config.model_copy(update={"evaluate": config.evaluate.model_copy(update={"arms": arms})})


def _scored_runs(home: Home, evaluation: RunFolder) -> dict[tuple[str, str], str]:
    """Return the id of each named run that the evaluation scores, by its arm and its name."""
    with suppress(BadInput):
        if saved := load_config(str(evaluation.config)).evaluate:
            names = {run.name: name for name, runs in runs_by_name(home).items() for run in runs}
            return {(title, names[arm.run]): arm.run for title, arm in saved.arms.items() if arm.run in names}
    return {}


def inherited_name(home: Home, resumed: str) -> str | None:
    """Return the resumed run's name, unless it has passed to a later run since."""
    return next((name for name, runs in runs_by_name(home).items() if runs[-1].name == resumed), None)
