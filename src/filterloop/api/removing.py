"""Removing runs from the store and from MLflow."""

from collections.abc import Sequence
from contextlib import suppress

from filterloop.errors import BadInput, FilterloopError
from filterloop.files import remove
from filterloop.store.gc.removal import (
    Removal,
    delete_records,
    free_stages,
    mlflow_runs_of,
    plan_removal,
    runs_to_remove,
)
from filterloop.store.home import Home
from filterloop.store.runs import DIED


def find_removal(home: Home, names: Sequence[str]) -> Removal:
    """Return what removing these runs would free, and change nothing."""
    runs = runs_to_remove(home, names)
    versions = {run.name: s.registered for run in runs if (s := run.stored_summary()) and s.registered}
    if versions:
        # MLflow takes seconds to import, and most runs have no version in its registry.
        from filterloop.store.tracking.deletion import is_in_the_registry
        from filterloop.store.tracking.mlflow import Tracking

        tracking = Tracking(home)
        versions = {run: address for run, address in versions.items() if is_in_the_registry(tracking, address)}
    return plan_removal(home, runs, versions)


def remove_runs(home: Home, removal: Removal) -> int:
    """Return the bytes freed. The disk comes before MLflow, whose database cannot be written while that is full."""
    for run in removal.runs:
        if run.stored_summary() and run.summary().reason == DIED:
            from filterloop.api.running import cancel_jobs_left_by

            # The run's settings may no longer be readable, which must not keep it in the store.
            with suppress(BadInput):
                cancel_jobs_left_by(run)
    freed = free_stages(home, removal)
    loops, stages = mlflow_runs_of(home, removal)
    # Other machines may find the stages through an MLflow that is not this store's own.
    if doomed := loops | stages if home.tracking_uri == home.own_tracking_uri else loops:
        from filterloop.store.tracking.deletion import delete_runs
        from filterloop.store.tracking.mlflow import Tracking

        try:
            delete_runs(Tracking(home), sorted(doomed))
        except FilterloopError as error:
            again = " ".join(run.name for run in removal.runs)
            raise type(error)(f"{error}\nThe disk is freed. `filterloop rm {again} --yes` does the rest.") from None
        for folder in home.artifacts.glob("*"):
            if folder.name in doomed:
                remove(folder)
    delete_records(home)
    return freed
