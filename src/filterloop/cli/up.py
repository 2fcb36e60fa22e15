"""`filterloop up`: everything that `prefect deployment run` needs, until Ctrl-C."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

import filterloop
from filterloop.errors import BadInput, StageFailed
from filterloop.files import write_text
from filterloop.launch.servers import Address, Service, is_healthy, prefect_environment, start_mlflow, start_prefect
from filterloop.store.home import Home
from filterloop.store.relocation import open_home

_WORK_POOL = "filterloop"
_OUR_SETTINGS = "# Written by `filterloop up`, which removes it when it stops.\n"


def running_api_url(home: Home) -> str | None:
    """The Prefect API of a `filterloop up` that is serving this home."""
    try:
        with FileLock(home.lock("up"), blocking=False):
            return None
    except Timeout:
        note = home.subfolder("prefect") / "api-url"
        return note.read_text() if note.exists() and is_healthy(note.read_text()) else None


def serve(host: str, port: int | None, mlflow_port: int | None) -> None:
    home = open_home(create=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        try:
            stack.enter_context(FileLock(home.lock("up"), timeout=1))
        except Timeout:
            raise BadInput(f"`filterloop up` is already serving {home.folder}.") from None
        print("Starting Prefect and MLflow.", file=sys.stderr)
        prefect = Address.free(host, port, usual_port=4200)
        api_url = f"{prefect.url}/api"
        folder, logs = home.subfolder("prefect"), home.subfolder("logs")
        with FileLock(home.lock("prefect")):
            services = [stack.enter_context(start_prefect(folder, prefect, logs / "prefect.log", for_people=True))]
            mlflow_url = _mlflow_ui(home, host, mlflow_port, stack, services)
            services[0].wait_until_healthy(api_url)
        environment = prefect_environment(folder, api_url) | {
            "FILTERLOOP_HOME": str(home.folder),
            "PWD": str(Path.cwd()),
        }
        _deploy(environment)
        # Imported late, because Prefect reads its settings from the environment once.
        from filterloop.tasks.dead_runs import close_dead_runs

        close_dead_runs(home)
        # One loop at a time, since each takes all visible GPUs.
        arguments = ["prefect", "worker", "start", "--pool", _WORK_POOL, "--limit", "1"]
        environment["PREFECT_WORKER_QUERY_SECONDS"] = "2"
        services.append(stack.enter_context(Service("The Prefect worker", arguments, environment, logs / "worker.log")))
        write_text(folder / "api-url", api_url)
        is_found_here = stack.enter_context(_pointing_prefect_at(api_url))
        print(
            f"Prefect UI: {prefect.url}\nMLflow UI:  {mlflow_url}\n\n"
            f"{'In another folder, first' if is_found_here else 'In another terminal, first'}:\n"
            f"  export PREFECT_API_URL={api_url}\n"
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


def _mlflow_ui(home: Home, host: str, port: int | None, stack: ExitStack, services: list[Service]) -> str:
    """Starts it, unless runs are tracked by a server that has its own."""
    if home.tracking_uri.startswith(("http", "databricks")):
        return "the server in MLFLOW_TRACKING_URI"
    from filterloop.store.tracking import Tracking

    Tracking(home)  # creates the database, under its lock
    address = Address.free(host, port, usual_port=5000)
    services.append(
        stack.enter_context(start_mlflow(home.tracking_uri, address, home.subfolder("logs") / "mlflow.log"))
    )
    services[-1].wait_until_healthy(address.url)
    return address.url


def _deploy(environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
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
    command = [
        sys.executable,
        "-P",
        "-m",
        "prefect",
        "--no-prompt",
        "deploy",
        "--all",
        "--prefect-file",
        str(deployments),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise StageFailed(f"`prefect deploy` failed:\n{(done.stdout + done.stderr)[-2000:]}")


@contextmanager
def _pointing_prefect_at(api_url: str) -> Iterator[bool]:
    """Lets `prefect` commands in this folder find the server. A prefect.toml of the user's is left alone."""
    settings = Path("prefect.toml")
    is_ours = settings.read_bytes().startswith(_OUR_SETTINGS.encode()) if settings.exists() else os.access(".", os.W_OK)
    if is_ours:
        write_text(settings, f'{_OUR_SETTINGS}[api]\nurl = "{api_url}"\n')
    try:
        yield is_ours
    finally:
        if is_ours:
            settings.unlink(missing_ok=True)
