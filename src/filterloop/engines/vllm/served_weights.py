"""Giving a running vLLM server new weights, or only a new adapter. It reads files, which works on any device."""

import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
from filelock import FileLock, Timeout
from torch import Tensor

from filterloop.engines.vllm.adapters import write_adapter
from filterloop.engines.vllm.weights import Weights, write_weights
from filterloop.errors import RetryableError
from filterloop.files import write_text
from filterloop.files.hashing import digest_of
from filterloop.records.jobs import LearningJob
from filterloop.server_client import THIS_MACHINE, Refused, ServerClient

ADAPTER = "filterloop-adapter"
_LOCK_NAME = "vllm-server.lock"
_MARK = "filterloop"
_FOLDER, _OWNER = "served-weights", "owner"
_SHARED_MEMORY = Path("/dev/shm")


class ServedWeights:
    """The weights' label names a lock that this process holds, so another training can tell that the server is busy."""

    def __init__(self, job: LearningJob, client: ServerClient) -> None:
        self._client = client
        workspace = job.output.parent.absolute()
        self._chosen_folder = job.config.train.server.weights_folder
        self._workspace = workspace
        self._folder = Path(self._chosen_folder or workspace)
        self._prefix = f"{_FOLDER}-{digest_of(str(workspace))[:12]}"
        self._lock = FileLock(workspace / _LOCK_NAME)
        self._lock.acquire()
        self._label: str | None = None

    def are_still_ours(self) -> bool:
        return self._current_label() == self._label

    def choose_folder(self, server_info: dict[str, Any], model_bytes: int) -> Path:
        """Unless the user has named a folder, take shared memory if the server sees it, and else the store."""
        self._free_shared_memory()
        in_memory = _has_our_shared_memory(self._client.url, server_info["vllm_config"]["parallel_config"])
        in_memory = in_memory and shutil.disk_usage(_SHARED_MEMORY).free > 2 * model_bytes
        in_memory = in_memory and psutil.virtual_memory().available > 2 * model_bytes
        self._folder = Path(self._chosen_folder or (_SHARED_MEMORY if in_memory else self._workspace))
        return self._folder

    def _free_shared_memory(self) -> None:
        """Remove what any training was sending when it was killed. `gc` does not look there."""
        for folder in _SHARED_MEMORY.glob(f"{_FOLDER}-*"):
            with suppress(OSError):
                lock = (folder / _OWNER).read_text()
                if lock == self._lock.lock_file or not _is_held(Path(lock)):
                    shutil.rmtree(folder)

    def send(self, weights: Weights) -> str:
        """Load the weights into the server, and return their label."""
        return self._send(partial(write_weights, weights), self._reload)

    def send_adapter(self, weights: dict[str, Tensor]) -> str:
        """Load an adapter under the name ADAPTER, and return its label."""
        return self._send(partial(write_adapter, weights), self._replace_adapter)

    def _send(self, write: Callable[[Path], None], load: Callable[[Path], None]) -> str:
        name = uuid.uuid4().hex
        # The name is new each time, so that no cache of a network file system can hand the server older weights.
        folder, label = self._folder / f"{self._prefix}-{name}", f"{_MARK} {name} {self._lock.lock_file}"
        for left_behind in self._folder.glob(f"{self._prefix}-*"):
            shutil.rmtree(left_behind, ignore_errors=True)
        try:
            # Every user of the host can look into shared memory.
            folder.mkdir(0o700 if self._folder == _SHARED_MEMORY and not self._chosen_folder else 0o777, parents=True)
            write_text(folder / _OWNER, self._lock.lock_file)
            write(folder)
            self._require_free_server()
            self._load_under(label, partial(load, folder))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self._label = label
        return label

    def _load_under(self, label: str, load: Callable[[], None]) -> None:
        # Pausing also clears the prefix cache and the image embeddings, which the old weights computed.
        self._client.post("/pause?mode=abort&clear_cache=true")
        # The label goes before the weights: a server that restarts at any later moment then loses both.
        self._client.post("/update_weight_version", {"new_version": label})
        try:
            load()
        except (RetryableError, Refused) as fault:
            raise RetryableError(
                f"The server did not load the weights. It must serve the architecture of `model`, and see "
                f"{self._folder} (train.server.weights_folder). After a load that failed midway, restart it. {fault}"
            ) from None
        if self._current_label() != label:
            # Our weights may have replaced those of the other label, so nobody may trust that one either.
            self._client.post("/update_weight_version", {"new_version": "disputed"})
            raise RetryableError(
                f"{self._client.url} was restarted, or got weights from another client, as it loaded ours."
            )
        self._client.post("/resume")

    def _reload(self, folder: Path) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._client.post("/collective_rpc", call, once=True)

    def _replace_adapter(self, folder: Path) -> None:
        # vLLM's own way to replace one in place would read its files again for every request.
        if any(model["id"] == ADAPTER for model in self._client.get("/v1/models")["data"]):
            self._client.command("/v1/unload_lora_adapter", {"lora_name": ADAPTER})
        self._client.command("/v1/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": str(folder)})

    def _require_free_server(self) -> None:
        mark, *rest = self._current_label().split(" ", 2)
        lock = Path(rest[-1]) if mark == _MARK and rest else None
        if lock and lock.name == _LOCK_NAME and str(lock) != self._lock.lock_file and _is_held(lock):
            raise RetryableError(
                f"{self._client.url} is in use by the training in {lock.parent}. A server holds one set of weights, "
                "so each loop needs its own."
            )

    def _current_label(self) -> str:
        return str(self._client.get("/weight_info")["weight_version"])


def takes_adapters(server_info: dict[str, Any], rank: int) -> bool:
    settings = server_info["vllm_config"].get("lora_config")
    may_load = server_info.get("vllm_env", {}).get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    return bool(settings and may_load and settings["max_lora_rank"] >= rank and not settings.get("target_modules"))


def _has_our_shared_memory(url: str, parallel: dict[str, Any]) -> bool:
    """An address on loopback is not enough: it may be a tunnel's, or a container's. A failed load ruins the server."""
    address = urlsplit(url)
    is_local = parallel["nnodes"] == 1 and parallel["data_parallel_size"] == parallel["data_parallel_size_local"]
    if address.hostname not in THIS_MACHINE or not is_local or parallel["distributed_executor_backend"] == "ray":
        return False
    with suppress(OSError, psutil.Error):
        for socket in psutil.net_connections("tcp"):
            if socket.pid and socket.status == psutil.CONN_LISTEN and socket.laddr[1:] == (address.port,):
                server = psutil.Process(socket.pid)
                is_vllm = any(Path(word).name.partition(".")[0] == "vllm" for word in server.cmdline()[:4])
                is_ours = is_vllm and server.uids().effective == os.geteuid()
                return is_ours and _SHARED_MEMORY.samefile(f"/proc/{server.pid}/root{_SHARED_MEMORY}")
    return False


def _is_held(lock: Path) -> bool:
    try:
        if lock.is_file():
            with FileLock(lock, blocking=False):
                pass
    except Timeout:
        return True
    except OSError:
        pass  # The lock is another user's. If they are still at work, the label will tell them.
    return False
