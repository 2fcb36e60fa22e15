"""The two steps of `prepare`. Neither is cached: their results are the user's files, and not in the store."""

from collections.abc import Sequence
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from filterloop.data.preferences.preparing import PairSource, prepare_files
from filterloop.records.preferences import Preparation, Use
from filterloop.store.remote import Destination


@task(name="write", cache_policy=NO_CACHE, persist_result=False)
def write(
    source: PairSource, out: Path, only: Sequence[Use], chosen_only: bool, data_source: str | None
) -> Preparation:
    return prepare_files(source, out, only, chosen_only=chosen_only, data_source=data_source)


@task(name="copy", cache_policy=NO_CACHE, persist_result=False)
def copy(destination: Destination, folder: Path, names: list[str]) -> None:
    destination.copy(folder, names)
