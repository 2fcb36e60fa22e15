"""What removing a run asks of MLflow."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mlflow.exceptions import MlflowException

from filterloop.store.tracking.mlflow import Tracking, explaining_faults


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise


@explaining_faults()
def is_in_the_registry(tracking: Tracking, address: str) -> bool:
    """Whether the version at models:/NAME/VERSION still exists."""
    _, name, version = address.split("/")
    with _unless_gone():
        tracking.client.get_model_version(name, version)
        return True
    return False


@explaining_faults()
def delete_runs(tracking: Tracking, run_ids: Iterable[str]) -> None:
    """MLflow hides a deleted run from its UI and from searches, and keeps its metrics until `mlflow gc`."""
    for run_id in run_ids:
        with _unless_gone():
            if tracking.client.get_run(run_id).info.lifecycle_stage == "active":
                tracking.client.delete_run(run_id)
