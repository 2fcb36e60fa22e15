"""MLflow, as the record of every loop and the index of the cache, with plain messages for its errors and S3's."""

import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import DatasetInput, Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.rest_utils import http_request
from mlflow.utils.uri import resolve_uri_if_local
from requests import RequestException

from filterloop.config.fields import flatten
from filterloop.errors import BadInput, FilterloopError, RetryableError, StageFailed
from filterloop.faults import DISK_FULL, is_disk_full
from filterloop.files.hashing import canonical_json
from filterloop.privacy import masked, without_credentials
from filterloop.store.databases import is_postgres, require_mlflow_database
from filterloop.store.file_systems import claim_store
from filterloop.store.home import Home
from filterloop.store.tracking.trackers import Curves, StampedPoint

_BUCKET_OUTAGE = re.compile(
    r"endpoint URL|ResponseStreamingError|RetriesExceededError"
    r"|error occurred \((SlowDown|ServiceUnavailable|InternalError|RequestTimeout|50\d)\)"
)
_BUCKET_REFUSAL = re.compile(
    r"CredentialsError|error occurred \((InvalidAccessKeyId|SignatureDoesNotMatch|AccessDenied|ExpiredToken|403)\)"
)
Ending = Literal["FINISHED", "FAILED", "KILLED"]
_KEY_TAG = "filterloop.key"
_PARENT_TAG = "mlflow.parentRunId"
_LONGEST_NAME = 250
_LONGEST_PARAMETER = 6000
_ARTIFACT_ROOT = "MLFLOW_DEFAULT_ARTIFACT_ROOT"
_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
_SECONDS_BETWEEN_WARNINGS = 300
_OUTAGE = re.compile(
    r"API request to \S+ failed with (timeout )?exception|database is locked"
    r"|psycopg2?\.(OperationalError|errors\.(AdminShutdown|CannotConnectNow))"
)


@contextmanager
def explaining_faults() -> Iterator[None]:
    """MLflow's client has already waited and retried for some minutes when it raises."""
    try:
        yield
    except FilterloopError:
        raise
    except Exception as error:
        if fault := bucket_fault(error):
            raise fault from None
        if not isinstance(error, MlflowException | RequestException):
            raise
        if is_disk_full(error):
            raise StageFailed(DISK_FULL) from None
        kind = RetryableError if isinstance(error, RequestException) or _OUTAGE.search(str(error)) else StageFailed
        raise kind(f"MLflow failed (see MLFLOW_TRACKING_URI): {error}") from None


class _OneWarningForAnOutage(logging.Filter):
    """urllib3 warns of every attempt of every request, and does not say whose they are."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not re.match(r"Retrying .*/api/[\d.]+/mlflow", record.getMessage()):
            return True
        if time.monotonic() < self._quiet_until:
            return False
        self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
        record.msg, record.args = "The MLflow server (MLFLOW_TRACKING_URI) does not answer, and is asked again.", ()
        return True


_OUTAGE_FILTER = _OneWarningForAnOutage()


def _require_server(uri: str) -> None:
    """At the start no work is at stake, so a wrong address is not worth the minutes that the client would wait."""
    try:
        http_request(
            get_default_host_creds(uri),
            "/api/2.0/mlflow/experiments/get",
            "GET",
            max_retries=int(os.environ.get(_RETRIES, 2)),
            retry_codes=(),
            raise_on_status=False,
        )
    except MlflowException as error:
        cause: BaseException = error
        while earlier := cause.__cause__ or cause.__context__:
            cause = earlier
        raise RetryableError(
            f"The MLflow server {without_credentials(uri)} does not answer ({cause}). Start it, or correct "
            "MLFLOW_TRACKING_URI. Without that variable, runs are recorded in FILTERLOOP_HOME."
        ) from None


class Tracking:
    @explaining_faults()
    def __init__(self, home: Home) -> None:
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        # It logs a traceback of each database error that it also raises.
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        logging.getLogger("urllib3.connectionpool").addFilter(_OUTAGE_FILTER)
        if home.tracking_uri.startswith("http"):
            _require_server(home.tracking_uri)
        claim_store(home)
        if is_postgres(home.tracking_uri):
            require_mlflow_database(home.tracking_uri)
        # Processes that create one SQLite database at the same time all fail.
        with FileLock(home.lock("mlflow")):
            self.client = MlflowClient(home.tracking_uri)
            self._experiment = self._open_experiment(home, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "filterloop")
        self.curves: Curves | None = None
        """The loop's metric curves, from their first point until the loop ends."""

    @property
    def experiment(self) -> str:
        return self._experiment

    def _open_experiment(self, home: Home, name: str) -> str:
        root = None if home.is_tracked_by_server else os.environ.get(_ARTIFACT_ROOT)
        if root:
            # Check first, because an experiment keeps its root for ever, even a mistyped one.
            require_bucket(root)
        if not (experiment := self.client.get_experiment_by_name(name)):
            # MLflow's default for a database is `mlruns` in the working folder, which `gc` would never free.
            own = None if home.is_tracked_by_server else str(home.artifacts)
            experiment = self.client.get_experiment(self.client.create_experiment(name, root or own))
        elif experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        location = experiment.artifact_location
        if not root:
            require_bucket(location)
        elif not f"{location}/".startswith(f"{resolve_uri_if_local(root).rstrip('/')}/"):
            raise BadInput(
                f"{_ARTIFACT_ROOT} is {root}, but the experiment {name!r} keeps its artifacts in {location}, which "
                "cannot change. Unset it, or start another experiment with MLFLOW_EXPERIMENT_NAME."
            )
        return str(experiment.experiment_id)

    @explaining_faults()
    def start(self, name: str, parameters: Mapping[str, Any], tags: Mapping[str, str]) -> str:
        run_id: str = self.client.create_run(self._experiment, run_name=name, tags=dict(tags)).info.run_id
        self.log_parameters(run_id, parameters)
        return run_id

    @explaining_faults()
    def log_parameters(self, run_id: str, parameters: Mapping[str, Any]) -> None:
        flat = {_valid_name(key): _parameter_text(value) for key, value in flatten(masked(parameters))}
        self.client.log_batch(run_id, params=[Param(key, value) for key, value in flat.items()])

    def start_stage(self, name: str, key: str, inputs: Mapping[str, Any], loop: str) -> str:
        return self.start(name, inputs, {_KEY_TAG: key, _PARENT_TAG: loop})

    @explaining_faults()
    def runs_with_key(self, key: str, since: float) -> list[tuple[str, bool]]:
        """Return each matching run's id and whether it has finished, the newest first."""
        query = f"tags.`{_KEY_TAG}` = '{key}' and attributes.start_time >= {int(since * 1000)}"
        runs = self.client.search_runs([self._experiment], query, order_by=["attributes.start_time DESC"])
        return [(run.info.run_id, run.info.status == "FINISHED") for run in runs]

    @explaining_faults()
    def log_metrics(self, run_id: str, metrics: Mapping[str, float | None], step: int = 0) -> None:
        now = int(time.time() * 1000)
        known = [Metric(_valid_name(name), value, now, step) for name, value in metrics.items() if value is not None]
        self.client.log_batch(run_id, metrics=known)

    @explaining_faults()
    def log_points(self, run_id: str, points: Sequence[StampedPoint]) -> None:
        metrics = [
            Metric(_valid_name(name), value, int(moment * 1000), point.step)
            for point, moment in points
            for name, value in point.named.items()
        ]
        self.client.log_batch(run_id, metrics=metrics)

    @explaining_faults()
    def log_inputs(self, run_id: str, datasets: Sequence[DatasetInput]) -> None:
        self.client.log_inputs(run_id, datasets)

    @explaining_faults()
    def log_table(self, run_id: str, rows: Sequence[Mapping[str, str]], name: str) -> None:
        self.client.log_table(run_id, {column: [row[column] for row in rows] for column in rows[0]}, name)

    @explaining_faults()
    def tag(self, run_id: str, name: str, value: str) -> None:
        self.client.set_tag(run_id, _valid_name(name), value)

    @explaining_faults()
    def end(self, run_id: str, ending: Ending) -> None:
        self.client.set_terminated(run_id, ending)

    @explaining_faults()
    def end_loop(self, run_id: str, ending: Ending) -> None:
        """Also ends the stages that it left running. A run that has ended, or is gone, is left as it is."""
        if self.curves:
            self.curves.close(has_failed=ending != "FINISHED")
        for condition, status in ((f"tags.`{_PARENT_TAG}`", "KILLED"), ("attributes.run_id", ending)):
            query = f"{condition} = '{run_id}' and attributes.status = 'RUNNING'"
            for run in self.client.search_runs([self._experiment], query):
                self.client.set_terminated(run.info.run_id, status)

    @explaining_faults()
    def local_artifacts(self, run_id: str) -> Path | None:
        """The run's artifact folder, unless a server or a bucket keeps it."""
        uri = self.client.get_run(run_id).info.artifact_uri
        return Path(local_file_uri_to_path(uri)) if uri.startswith(("/", "file:")) else None

    @explaining_faults()
    def upload(self, run_id: str, file: Path, folder: Path) -> None:
        self.client.log_artifact(run_id, str(file), folder.as_posix() if folder.parts else None)

    @explaining_faults()
    def download(self, run_id: str, folder: Path) -> None:
        if self.client.list_artifacts(run_id):
            self.client.download_artifacts(run_id, "", str(folder))


def _parameter_text(value: object) -> str:
    text = value if isinstance(value, str) else canonical_json(value)
    return text if len(text) <= _LONGEST_PARAMETER else f"{text[: _LONGEST_PARAMETER - 6]} [cut]"


def _valid_name(name: str) -> str:
    """Names come from users' sets, sources and rewards. MLflow takes few characters, and nothing like a path trick."""
    parts = re.sub(r"[^\w\-. /]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join(part.strip(".") or "_" for part in parts)


def require_bucket(location: str) -> None:
    """Check an S3 bucket now, since a fault would otherwise show only after the first stage."""
    if not location.startswith("s3://"):
        return
    try:
        # Listing a folder that does not exist keeps the answer short.
        get_artifact_repository(location).list_artifacts("nothing")
    except ImportError as error:
        raise BadInput(f"Artifacts in {location} need boto3 ({error}). Install filterloop[s3].") from None
    except Exception as error:
        raise bucket_fault(error, location) or BadInput(f"Cannot use {location}: {error}") from None


def bucket_fault(error: Exception, location: str = "the artifacts' bucket") -> FilterloopError | None:
    """Explain an S3 error, or return None. It is known by its text, since boto3 is optional and MLflow wraps it."""
    described = f"{type(error).__name__} {error} {error.__context__}"
    if _BUCKET_OUTAGE.search(described):
        return RetryableError(f"Cannot reach {location} (see MLFLOW_S3_ENDPOINT_URL): {error}")
    if _BUCKET_REFUSAL.search(described):
        return BadInput(f"No access to {location} (see AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY): {error}")
    if "NoSuchBucket" in described:
        return BadInput(f"There is no bucket for {location}. Create it, or see MLFLOW_DEFAULT_ARTIFACT_ROOT.")
    return None
