"""A stage is outdated when something has changed that the user's code read for it, and that no key holds."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from filterloop import plugins
from filterloop.config.fields import user_code
from filterloop.config.schema import Config
from filterloop.errors import FilterloopError, InputChanged
from filterloop.files import write_text
from filterloop.reads.notes import TRAINER, append_notes, known_variables_file, new_notes_file, notes_folder
from filterloop.reads.recorder import recorder
from filterloop.reads.states import python_path, variable_states
from filterloop.records.machines import Environment
from filterloop.runtime.run import Run
from filterloop.store.reads import READS_FILE, Code, Context
from filterloop.store.user_code import locate, source_files

# A policy may set variables in this process, and a later run does not begin with those.
_STARTED_WITH = dict(os.environ)


def changed_read(run: Run, output: Path) -> str | None:
    return run.reads.change_since(output, _context(run))


def read_check(run: Run) -> Callable[[Path], str | None]:
    """Return a `changed_read` for the stored results of one key, which must be given to it newest first."""
    newest_change: str | None = None

    def check(output: Path) -> str | None:
        nonlocal newest_change
        if not (output / READS_FILE).exists():
            # A newer result of the same key shows that this code does read something.
            return newest_change
        change = changed_read(run, output)
        newest_change = newest_change or change
        return change

    return check


@contextmanager
def storing_reads(run: Run, output: Path) -> Iterator[None]:
    """Store the reads of an attempt at a stage. A failed attempt's reads decide whether its progress is used."""
    _note_known_variables(run, output)
    try:
        yield
    except BaseException:
        with suppress(OSError, FilterloopError):
            run.reads.store(output, _context(run))
        raise
    if edited := run.reads.store(output, _context(run)):
        error = InputChanged(
            f"{edited}, which your code reads, was edited during the run. `filterloop resume` computes again what "
            "depends on it; with --from-round N it keeps the rounds before N."
        )
        error.unchanged_until = math.inf  # the next attempt tells by the stored reads whether the progress holds
        raise error


def _note_known_variables(run: Run, output: Path) -> None:
    """Note the variables' names, which a later run needs if this one is killed before it can store the reads."""
    context, known = _context(run), {}
    if len(context.code) == 1 and not run.config.train.outside.command:
        return
    for place in ("intake", "train", "infer"):
        with suppress(FilterloopError):  # a run that only scores need not be able to train
            known[place] = sorted(context.environment(place).variables)
    write_text(known_variables_file(output), json.dumps(known))


def leave_own_notes(reference: str, output: Path) -> None:
    """Write the notes of a function that runs in this process. What it read on loading counts for every stage."""
    if plugins.is_reference(reference):
        notes = [note for note in list(recorder().notes.values()) if note.owner in (reference, "")]
        append_notes(new_notes_file(notes_folder(output, "orchestrator")), notes)


def _context(run: Run) -> Context:
    @cache
    def environment(place: str) -> Environment:
        """The stage's key has asked for the same placement, so no interpreter is started for this."""
        if place == "orchestrator":
            return Environment(variables=variable_states(_STARTED_WITH), python_path=python_path(_STARTED_WITH))
        placer = {"intake": run.placer.intake, "train": run.placer.training, "infer": run.placer.inference}[place]
        return placer(run.config).interpreter.environment

    return Context(_user_code(run.config), environment)


def _user_code(config: Config) -> dict[str, Code]:
    references = {f"reward[{number}]": part.name for number, part in enumerate(config.reward)} | dict(user_code(config))
    code = {TRAINER: Code(TRAINER, Path(config.train.outside.folder or ".").absolute(), tuple)}
    for setting, name in references.items():
        if plugins.is_reference(name):
            with suppress(FilterloopError):  # a stage that needs it says so itself
                code[setting] = Code(name, locate(name)[1], cache(partial(source_files, name)))
    return code
