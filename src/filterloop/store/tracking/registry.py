"""MLflow's model registry. A version points into the artifacts of the stage that made the model."""

from collections.abc import Mapping
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from filterloop.files import link_or_copy
from filterloop.store.cache import Published
from filterloop.store.tracking.mlflow import Tracking, explaining_faults

_DIGEST_TAG = "filterloop.digest"


@explaining_faults()
def register(tracking: Tracking, name: str, stage: Published, model: Path, digest: str, tags: Mapping[str, str]) -> str:
    """Return the model's URI. Weights that are already a version of `name` keep that version."""
    client = tracking.client
    same = client.search_model_versions(f"tags.`{_DIGEST_TAG}` = '{digest}'")
    if not (version := next((version for version in same if version.name == name), None)):
        _relink_copies(tracking, stage, model)
        _upload_what_is_missing(tracking, stage, model)
        _create_model(client, name)
        # A runs:/ URI still holds when FILTERLOOP_HOME moves, and the artifacts' own address does not.
        source = f"runs:/{stage.mlflow_run}/{model.relative_to(stage.folder).as_posix()}"
        version = client.create_model_version(name, source, stage.mlflow_run, {**tags, _DIGEST_TAG: digest})
    return f"models:/{name}/{version.version}"


def _create_model(client: MlflowClient, name: str) -> None:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _relink_copies(tracking: Tracking, stage: Published, model: Path) -> None:
    """The stage's files have been checked. An artifact that is no hard link to one of them may differ from it."""
    if artifacts := tracking.local_artifacts(stage.mlflow_run):
        for file in filter(Path.is_file, model.rglob("*")):
            copy = artifacts / file.relative_to(stage.folder)
            if not (copy.exists() and copy.samefile(file)):
                link_or_copy(file, copy)


def _upload_what_is_missing(tracking: Tracking, stage: Published, model: Path) -> None:
    """A server has only references to the files in `store.shared_folder`, and its registry cannot follow them."""
    inside = model.relative_to(stage.folder)
    there = {Path(entry.path).name for entry in tracking.client.list_artifacts(stage.mlflow_run, inside.as_posix())}
    for file in model.iterdir():
        if file.is_file() and file.name not in there:
            tracking.upload(stage.mlflow_run, file, inside)
