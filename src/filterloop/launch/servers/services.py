"""The Prefect and MLflow servers, and Prefect's worker."""

import os
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx

from filterloop.errors import BadInput, StageFailed
from filterloop.launch.processes import Process, describe_exit, log_tail

LOOPBACK = "127.0.0.1"
MLFLOW_EXPERIMENT = "FILTERLOOP_MLFLOW_EXPERIMENT"
SERVER_PASSWORD = "PREFECT_SERVER_API_AUTH_STRING"
CLIENT_PASSWORD = "PREFECT_API_AUTH_STRING"
_START_SECONDS = 180


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def free(cls, host: str = LOOPBACK, port: int | None = None, usual_port: int = 0) -> Self:
        """Take `port` if given, and otherwise `usual_port`, or any free port if that is taken."""
        for candidate in (usual_port, 0) if port is None else (port,):
            try:
                with socket.create_server((host, candidate)) as listener:
                    return cls(host, listener.getsockname()[1])
            except OSError as error:
                problem = error
        raise BadInput(f"Cannot listen on {host}:{candidate}: {problem.strerror}.")

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK if self.host == '0.0.0.0' else self.host}:{self.port}"


class Service:
    def __init__(self, title: str, arguments: list[str], environment: Mapping[str, str], log: Path) -> None:
        """Start `python -m ARGUMENTS`."""
        self._title = title
        self._log = log
        self._process = Process(
            [sys.executable, "-P", "-m", *arguments], {**os.environ, **environment}, log, grace_seconds=10
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.end()

    def require_running(self) -> None:
        if (status := self._process.poll()) is not None:
            raise StageFailed(f"{self._title} {describe_exit(status)}.\n{log_tail(self._log)}")

    def wait_until_healthy(self, url: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not is_healthy(url):
            self.require_running()
            if time.monotonic() > deadline:
                raise StageFailed(f"{self._title} did not answer in {_START_SECONDS} s.\n{log_tail(self._log)}")
            time.sleep(0.2)


def is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False, verify=False, timeout=5).is_success
    except httpx.TransportError:
        return False


def prefect_environment(folder: Path, api_url: str) -> dict[str, str]:
    """Keep Prefect's database and settings in `folder`, apart from any that the user has."""
    hosts = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
    bypassed = ",".join(filter(None, dict.fromkeys([*hosts, LOOPBACK, httpx.URL(api_url).host])))
    return {"PREFECT_HOME": str(folder), "PREFECT_API_URL": api_url, "no_proxy": bypassed, "NO_PROXY": bypassed}


def start_prefect(folder: Path, address: Address, log: Path, *, with_ui: bool) -> Service:
    """A server that is not `with_ui` serves one run: it has no UI, and schedules nothing."""
    program = "filterloop.launch.servers.prefect_main" if with_ui else "prefect"
    arguments = [program, "server", "start", "--host", address.host, "--port", str(address.port)]
    arguments += [] if with_ui else ["--no-ui", "--no-scheduler", "--no-late-runs"]
    environment = prefect_environment(folder, f"{address.url}/api") | {
        # Relative, so that the UI also works through an ssh tunnel on another port.
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # Filling the catalogue of block types takes seconds, and only the UI shows it.
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(with_ui),
        # By default, any web page open in the user's browser could start flow runs here.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": address.url,
    }
    return Service("The Prefect server", arguments, environment, log)


def start_mlflow(tracking_uri: str, address: Address, log: Path, experiment: str) -> Service:
    """Start the MLflow UI, which asks for the password in SERVER_PASSWORD, and opens on the experiment with that id."""
    arguments = ["uvicorn", "--factory", "filterloop.launch.servers.mlflow_app:create_app", "--workers", "1"]
    arguments += ["--host", address.host, "--port", str(address.port)]
    # Through the environment, since the address may hold a password and command lines are public.
    environment = {"MLFLOW_BACKEND_STORE_URI": tracking_uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment[MLFLOW_EXPERIMENT] = experiment
    if address.host not in ("127.0.0.1", "0.0.0.0"):
        # MLflow refuses requests for a host, and from a page, that it has not been told of.
        allowed = {"ALLOWED_HOSTS": f"{address.host}:*,localhost:*", "CORS_ALLOWED_ORIGINS": address.url}
        for name, value in allowed.items():
            environment[f"MLFLOW_SERVER_{name}"] = os.environ.get(f"MLFLOW_SERVER_{name}") or value
    return Service("The MLflow UI", arguments, environment, log)
