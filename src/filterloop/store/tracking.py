"""MLflow, as the record of every loop and the index of the cache."""

import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path

from filterloop.errors import StageFailed
from filterloop.files import canonical_json
from filterloop.store.home import Home

_KEY_TAG = "filterloop.key"
_LONGEST_NAME = 250
_LONGEST_PARAMETER = 6000


class Tracking:
    def __init__(self, home: Home) -> None:
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "filterloop"
        is_own = home.tracking_uri == home.own_tracking_uri
        artifacts = str(home.subfolder("mlflow") / "artifacts") if is_own else None
        # Processes that create one SQLite database at the same time all fail.
        with FileLock(home.lock("mlflow")):
            try:
                self._client = MlflowClient(home.tracking_uri)
                experiment = self._client.get_experiment_by_name(name)
                if experiment and experiment.lifecycle_stage == "deleted":
                    self._client.restore_experiment(experiment.experiment_id)
                self._experiment = (
                    experiment.experiment_id if experiment else self._client.create_experiment(name, artifacts)
                )
            except MlflowException as error:
                # The address may hold a password, and MLflow's message repeats it.
                message = re.sub(r"://[^/@\s]*@", "://", error.message)
                raise StageFailed(f"Cannot open MLflow (see MLFLOW_TRACKING_URI): {message}") from None

    def start(self, name: str, parameters: Mapping[str, Any], tags: Mapping[str, str]) -> str:
        run_id: str = self._client.create_run(self._experiment, run_name=name, tags=dict(tags)).info.run_id
        flat = {_valid_name(key): _parameter_text(value) for key, value in _flatten(parameters, "")}
        self._client.log_batch(run_id, params=[Param(key, value) for key, value in flat.items()])
        return run_id

    def start_stage(self, name: str, key: str, inputs: Mapping[str, Any], loop: str) -> str:
        return self.start(name, inputs, {_KEY_TAG: key, "mlflow.parentRunId": loop})

    def finished_with_key(self, key: str) -> list[str]:
        query = f"tags.`{_KEY_TAG}` = '{key}' and attributes.status = 'FINISHED'"
        runs = self._client.search_runs([self._experiment], query, order_by=["attributes.start_time DESC"])
        return [run.info.run_id for run in runs]

    def log_metrics(self, run_id: str, metrics: Mapping[str, float | None], step: int = 0) -> None:
        now = int(time.time() * 1000)
        known = [Metric(_valid_name(name), value, now, step) for name, value in metrics.items() if value is not None]
        self._client.log_batch(run_id, metrics=known)

    def tag(self, run_id: str, name: str, value: str) -> None:
        self._client.set_tag(run_id, _valid_name(name), value)

    def end(self, run_id: str, *, succeeded: bool) -> None:
        self._client.set_terminated(run_id, "FINISHED" if succeeded else "FAILED")

    def attach(self, run_id: str, folder: Path) -> None:
        """Make a folder the run's artifacts. Local ones are hard links, so a checkpoint is on disk once."""
        uri = self._client.get_run(run_id).info.artifact_uri
        if uri.startswith(("/", "file:")):
            shutil.copytree(folder, local_file_uri_to_path(uri), copy_function=_link_or_copy, dirs_exist_ok=True)
        else:
            self._client.log_artifacts(run_id, str(folder))

    def fetch(self, run_id: str, folder: Path) -> None:
        """Bring whatever can be had of a run's artifacts. The caller checks them against their manifest."""
        uri = self._client.get_run(run_id).info.artifact_uri
        folder.mkdir(parents=True)
        if not uri.startswith(("/", "file:")):
            self._client.download_artifacts(run_id, "", str(folder))
        elif Path(local_file_uri_to_path(uri)).is_dir():
            shutil.copytree(local_file_uri_to_path(uri), folder, copy_function=_link_or_copy, dirs_exist_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _parameter_text(value: object) -> str:
    text = value if isinstance(value, str) else canonical_json(value)
    return text if len(text) <= _LONGEST_PARAMETER else f"{text[: _LONGEST_PARAMETER - 6]} [cut]"


def _valid_name(name: str) -> str:
    """Names come from users' sets, sources and rewards. MLflow takes few characters, and nothing like a path trick."""
    parts = re.sub(r"[^\w\-. /]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join(part.strip(".") or "_" for part in parts)
