"""A run's Prefect artifacts. An error in writing one never fails or stalls the run."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter

from filterloop.errors import explain

_PATIENCE_SECONDS = 2
_Place = tuple[UUID | None, UUID | None, str | None]


class Board:
    def __init__(self, say: Callable[[str], None], *, is_retry: bool) -> None:
        self._say = say
        self._is_retry = is_retry
        self._ids: dict[_Place, UUID] = {}
        self._unsent: dict[_Place, ArtifactCreate] = {}
        self._lock = threading.Lock()
        self._sender: threading.Thread | None = None
        self._has_warned = False

    def show(
        self, key: str, kind: str, data: str | float, description: str, flow_run: str, task_run: str | None = None
    ) -> None:
        """Replaces the artifact that the flow run shows under `key`. `description` is Markdown."""
        fields = {"key": key, "type": kind, "data": data, "description": description}
        artifact = ArtifactCreate.model_validate(fields | {"flow_run_id": flow_run, "task_run_id": task_run})
        with self._lock:
            self._unsent[artifact.flow_run_id, artifact.task_run_id, key] = artifact
            if self._sender:
                return
            self._sender = threading.Thread(target=contextvars.copy_context().run, args=(self._send_all,), daemon=True)
            self._sender.start()
        # Wait, or the request would collide with the flow's next write, and SQLite takes one at a time.
        self.wait()

    def wait(self) -> None:
        if sender := self._sender:
            sender.join(_PATIENCE_SECONDS)

    @contextmanager
    def suppressing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                cause = explain(error).partition("\n")[0]
                self._say(f"The Prefect UI will lack some artifacts or logs, which does not affect the run. {cause}")

    def _send_all(self) -> None:
        while True:
            with self._lock:
                if not self._unsent:
                    self._sender = None
                    return
                artifact = self._unsent.pop(place := next(iter(self._unsent)))
            with self.suppressing_errors():
                self._send(place, artifact)

    def _send(self, place: _Place, artifact: ArtifactCreate) -> None:
        """Uses raw requests, since the client's own methods put an event on the run's timeline for each call."""
        client = get_client(sync_client=True)
        if self._is_retry and place not in self._ids and not artifact.task_run_id:
            alike = {"flow_run_id": {"any_": [artifact.flow_run_id]}, "key": {"any_": [artifact.key]}}
            for earlier in client.read_artifacts(artifact_filter=ArtifactFilter.model_validate(alike), limit=1):
                self._ids[place] = earlier.id
        if known := self._ids.get(place):
            changes = artifact.model_dump(mode="json", include={"data", "description"})
            client.request("PATCH", "/artifacts/{id}", path_params={"id": known}, json=changes)
        else:
            created = client.request("POST", "/artifacts/", json=artifact.model_dump(mode="json", exclude_none=True))
            self._ids[place] = UUID(created.json()["id"])
