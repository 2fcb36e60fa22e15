"""The work of `filterloop up`: the Prefect server, its deployments, a worker and the MLflow UI, until Ctrl-C."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

import filterloop
from filterloop.api.passwords import generate_unless_given, password_file, pointing_prefect_at
from filterloop.api.prefect_server import own_prefect
from filterloop.errors import BadInput, StageFailed
from filterloop.files import write_text
from filterloop.launch.servers.parameters import holding_parameters
from filterloop.launch.servers.services import CLIENT_PASSWORD, SERVER_PASSWORD, Address, Service, start_mlflow
from filterloop.store.home import Home
from filterloop.store.relocation import open_home
from filterloop.store.tracking.mlflow_ui import note_own_ui, own_ui_port

_WORK_POOL = "filterloop"
_LINE_BREAKS = "<style>dd { white-space: pre-wrap; }</style>"


def serve(host: str, port: int | None, mlflow_port: int | None, runs: int) -> None:
    home = open_home(create=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        try:
            stack.enter_context(FileLock(home.lock("up"), timeout=1))
        except Timeout:
            raise BadInput(f"`filterloop up` is already serving {home.folder}.") from None
        print("Starting Prefect and MLflow.", file=sys.stderr)
        address = Address.free(host, port, usual_port=4200)
        os.environ.update(FILTERLOOP_HOME=str(home.folder), PWD=str(Path.cwd()))
        if generated := generate_unless_given(home):
            os.environ[SERVER_PASSWORD] = generated
        stack.enter_context(holding_parameters())
        prefect = stack.enter_context(own_prefect(home, address, with_ui=True))
        services = [prefect.service]
        mlflow_url = _mlflow_ui(home, host, mlflow_port, stack, services)
        prefect.wait_until_ready()
        _keep_line_breaks(home.subfolder("prefect") / "ui")
        _deploy()
        # Imported late, because Prefect reads its settings from the environment once.
        from filterloop.runtime.ui.controls import close_dead_runs

        close_dead_runs(home)
        services.append(stack.enter_context(_start_worker(home, runs)))
        write_text(home.subfolder("prefect") / "api-url", f"{prefect.api_url}\n{socket.gethostname()}")
        is_found_here = stack.enter_context(pointing_prefect_at(prefect.api_url, generated))
        # The password itself is not printed, because this output often goes to a log.
        if generated:
            source = f"cat {shlex.quote(str(password_file(home)))}"
            sign_in, for_clients = str(password_file(home)), f'  export {CLIENT_PASSWORD}="$({source})"'
        else:
            sign_in, for_clients = SERVER_PASSWORD, f"`prefect` needs the password in {CLIENT_PASSWORD}."
        print(
            f"Prefect UI: {address.url}\nMLflow UI:  {mlflow_url}\nSign in with the USER:PASSWORD in {sign_in}.\n\n"
            f"{'In another folder, first' if is_found_here else 'In another terminal, first'}:\n"
            f"  export PREFECT_API_URL={prefect.api_url}\n{for_clients}\n"
            "Start a run:\n  prefect deployment run filter-loop/filter-loop -p config=smoke --watch\n\n"
            "Ready. Ctrl-C stops everything.",
            flush=True,
        )
        while True:
            for service in services:
                service.require_running()
            # Prefect refuses to retry a run that it takes to be Running.
            close_dead_runs(home, only_killed=True)
            time.sleep(1)


def _keep_line_breaks(ui: Path) -> None:
    """Prefect would run a failure's first line and its traceback together. `ui` is our copy of its pages."""
    for index in ui.glob("*/index.html"):
        if _LINE_BREAKS not in (page := index.read_text("utf-8")):
            write_text(index, page.replace("</head>", f"{_LINE_BREAKS}</head>", 1))


def _start_worker(home: Home, runs: int) -> Service:
    arguments = ["filterloop.launch.servers.prefect_worker", "worker", "start"]
    arguments += ["--pool", _WORK_POOL, "--limit", str(runs)]
    environment = {"PREFECT_WORKER_QUERY_SECONDS": "2"}
    return Service("The Prefect worker", arguments, environment, home.subfolder("logs") / "worker.log")


def _mlflow_ui(home: Home, host: str, port: int | None, stack: ExitStack, services: list[Service]) -> str:
    """Start the MLflow UI and return its URL, unless runs are tracked by a server with its own UI."""
    if home.is_tracked_by_server:
        return "the server in MLFLOW_TRACKING_URI"
    from filterloop.store.tracking.mlflow import Tracking

    experiment = Tracking(home).experiment  # This also creates the database, under its lock.
    address = Address.free(host, port, usual_port=own_ui_port(home))
    log = home.subfolder("logs") / "mlflow.log"
    services.append(stack.enter_context(start_mlflow(home.tracking_uri, address, log, experiment)))
    services[-1].wait_until_healthy(address.url)
    note_own_ui(home, address.url)
    return address.url


def _deploy() -> None:
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.workers.process import ProcessWorker

    # Not `prefect work-pool create`, which makes the server fetch a catalogue from the internet.
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client:
        client.create_work_pool(
            WorkPoolCreate(name=_WORK_POOL, type="process", base_job_template=template), overwrite=True
        )
    deployments = Path(filterloop.__file__).with_name("prefect.yaml")
    command = [sys.executable, "-P", "-m", "prefect", "--no-prompt", "deploy", "--all"]
    done = subprocess.run([*command, "--prefect-file", str(deployments)], capture_output=True, text=True)
    if done.returncode:
        raise StageFailed(f"`prefect deploy` failed:\n{(done.stdout + done.stderr)[-2000:]}")
