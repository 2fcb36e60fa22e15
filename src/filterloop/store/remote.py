"""Copying files to any fsspec URL, so that one under its final name is always whole."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from posixpath import basename, dirname

from filterloop.config.task import may_hold_a_secret
from filterloop.errors import BadInput, StageFailed
from filterloop.records.preferences import is_prepared_table

# These have neither folders nor renaming. Asked for a folder, s3fs would make a bucket of any mistyped name.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs"}
_HINT = "Credentials come from the environment, such as AWS_ACCESS_KEY_ID or FSSPEC_SFTP_PASSWORD."


class Destination:
    def __init__(self, url: str) -> None:
        """Raise BadInput for a URL that is known to be of no use, before anything is sent."""
        import fsspec

        if may_hold_a_secret(url):
            raise BadInput(f"The URL to copy to is logged, so it may have no password or query. {_HINT}")
        self.url = url
        try:
            self._system, folder = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        except Exception as error:  # each file system has errors of its own
            raise BadInput(f"Cannot copy to {url} ({_cause(error)}).") from error
        self._folder = folder.rstrip("/")
        protocols = {self._system.protocol} if isinstance(self._system.protocol, str) else set(self._system.protocol)
        if "http" in protocols:
            raise BadInput(f"Cannot copy to {url}: it can only be read. Name a store, such as s3://BUCKET/FOLDER.")
        self._holds_objects = bool(protocols & _OBJECT_STORES)

    def copy(self, folder: Path, names: Sequence[str]) -> None:
        """An earlier copy stays in place until all the new files have arrived under hidden names."""
        targets = {name: f"{self._folder}/{name}" for name in names}
        hidden = {name: f"{_hidden_start(target)}{uuid.uuid4().hex}.partial" for name, target in targets.items()}
        with self._explaining(folder):
            for target in filter(self._system.isfile, targets.values()):
                self._require_ours(target)
            try:
                for name, target in targets.items():
                    self._prepare_target(target)
                    self._send(folder / name, hidden[name])
                # The old ones go first, so that two copies are never mixed.
                for target in filter(self._system.exists, targets.values()):
                    self._system.rm_file(target)
                for name, target in targets.items():
                    (self._system.cp_file if self._holds_objects else self._system.mv)(hidden[name], target)
            finally:
                with suppress(Exception):  # the next copy removes what is left
                    for path in filter(self._system.exists, hidden.values()):
                        self._system.rm_file(path)

    def _require_ours(self, target: str) -> None:
        with self._system.open(target, "rb") as file:
            if not is_prepared_table(file):
                raise BadInput(
                    f"Cannot copy to {self.url}: {target} is there already, and `prepare` did not write it. Move it, "
                    "or choose another folder."
                )

    def _prepare_target(self, target: str) -> None:
        if not self._holds_objects:
            self._system.makedirs(dirname(target), exist_ok=True)
        if self._system.isdir(target):
            raise IsADirectoryError(f"{target} is a folder")
        with suppress(FileNotFoundError):
            for path in self._system.ls(dirname(target), detail=False):
                if basename(path).startswith(basename(_hidden_start(target))) and path.endswith(".partial"):
                    self._system.rm_file(path)

    def _send(self, file: Path, path: str) -> None:
        self._system.put_file(str(file), path)
        if (arrived := self._system.size(path)) != file.stat().st_size:
            raise OSError(f"{arrived} of the {file.stat().st_size} bytes of {file.name} arrived")

    @contextmanager
    def _explaining(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except BadInput:
            raise
        except Exception as error:
            is_refused = isinstance(error, PermissionError | FileNotFoundError | IsADirectoryError | NotADirectoryError)
            raise (BadInput if is_refused else StageFailed)(
                f"Cannot copy to {self.url} ({_cause(error)}). The files in {folder} are complete. {_HINT}"
            ) from error


def _hidden_start(target: str) -> str:
    return f"{dirname(target)}/.{basename(target)}."


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
