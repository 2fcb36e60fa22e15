"""Preference data to the files that supervised training, a reward model and the loop take."""

from pathlib import Path
from typing import Any

from prefect import get_run_logger

from filterloop.data.preferences.preparing import PairSource
from filterloop.flows.deployed import deployed_flow
from filterloop.records.preferences import Use
from filterloop.store.home import Home
from filterloop.store.remote import Destination
from filterloop.tasks.prepare import copy, write


@deployed_flow("prepare")
def prepare(
    source: str | list[str],
    out: str,
    only: list[Use] | None = None,
    chosen_only: bool = False,
    copy_to: str | None = None,
    data_source: str | None = None,
    media_root: str | None = None,
    format: str = "auto",
) -> dict[str, Any]:
    """Write preference pairs as verl's sft, rm and rl files, and return what was made.

    Args:
        source: A file on the worker's machine, a pattern, a URL, a Hub data set's id, or a list of those.
        out: The folder that gets the files.
        only: Which of sft, rm and rl to make. Unset: all three.
        chosen_only: Leave the rejected replies out of the sft file.
        copy_to: An fsspec URL that gets a copy, such as s3://bucket/folder. It may hold no credentials.
        data_source: The rl file's data_source. Unset: a row's own, or the source's name.
        media_root: Where media paths start. Unset: each file's folder.
        format: Your own function from a row to a pair in a known form, as file.py:function.
    """
    destination = Destination(copy_to) if copy_to else None
    pairs = PairSource([source] if isinstance(source, str) else source, Home.locate().downloads, format, media_root)
    made = write(pairs, Path(out), only or [], chosen_only, data_source)
    if destination:
        copy(destination, made.out, list(made.files))
        made = made.model_copy(update={"copied_to": copy_to})
    get_run_logger().info("%s", "\n".join(made.describe()))
    return made.model_dump(mode="json")
