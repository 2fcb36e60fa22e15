"""Choosing or starting a Prefect server, so that this process can run flows against it."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from http import HTTPStatus

import httpx
from filelock import FileLock

from filterloop.api.passwords import has_our_prefect_settings, new_password, saved_password
from filterloop.errors import BadInput, StageFailed
from filterloop.launch.servers.services import (
    CLIENT_PASSWORD,
    LOOPBACK,
    SERVER_PASSWORD,
    Address,
    Service,
    is_healthy,
    prefect_environment,
    start_prefect,
)
from filterloop.privacy import is_loopback, without_credentials
from filterloop.store.databases import (
    PREFECT_DATABASE,
    is_postgres,
    prefect_database_url,
    require_prefect_database,
    require_separate_databases,
)
from filterloop.store.file_systems import claim_database, claim_store
from filterloop.store.home import Home


@contextmanager
def running_flows(home: Home) -> Iterator[Callable[[], None]]:
    """Import the flow inside this block, since Prefect reads its settings once. Call the yielded function next."""
    # Prefect catches SIGTERM while the flow runs and then passes it on, which must not skip our own cleaning up.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with redirect_stdout(sys.stderr), _prefect_server(home) as wait_for_server:
        is_ready = False

        def get_ready() -> None:
            nonlocal is_ready
            _silence_prefect_logs()
            wait_for_server()
            is_ready = True

        try:
            try:
                yield get_ready
            finally:
                _deliver_events()
        except BaseException as error:
            if is_ready:
                _end_interrupted_run(home, error)
            raise


@contextmanager
def _prefect_server(home: Home) -> Iterator[Callable[[], None]]:
    """Use the user's server, else that of `filterloop up`, else start one in the background for this run."""
    named, api_url = os.environ.get("PREFECT_API_URL", "").rstrip("/"), running_api_url(home)
    if named and named.replace("//localhost:", f"//{LOOPBACK}:") != api_url:
        if has_our_prefect_settings():
            # The password in that file is for the server of `up`, and must not be sent to this one.
            os.environ.setdefault(CLIENT_PASSWORD, "")
        yield _require_credentials
    elif api_url:
        os.environ.update(prefect_environment(home.subfolder("prefect"), api_url))
        if password := saved_password(home):
            os.environ[CLIENT_PASSWORD] = password
        elif password := os.environ.get(SERVER_PASSWORD):
            os.environ.setdefault(CLIENT_PASSWORD, password)
        yield _require_credentials
    else:
        with own_prefect(home, Address.free(), with_ui=False) as server:
            yield server.wait_until_ready


class OwnPrefect:
    def __init__(self, api_url: str, service: Service, starting: ExitStack) -> None:
        self.api_url = api_url
        self.service = service
        self._starting = starting

    def wait_until_ready(self) -> None:
        # Imported late, because Prefect reads its settings from the environment once.
        from prefect.settings import get_current_settings

        hidden = get_current_settings().server.database.connection_url
        database = hidden.get_secret_value() if hidden else ""
        try:
            self.service.wait_until_healthy(self.api_url)
        except StageFailed:
            # The database is checked only after a failure, since the server may have certificates that we lack.
            if is_postgres(database):
                require_prefect_database(database)
            raise
        self._starting.close()


@contextmanager
def own_prefect(home: Home, address: Address, *, with_ui: bool) -> Iterator[OwnPrefect]:
    """Start a server in the background, and point this process and its children at it."""
    folder, api_url = home.subfolder("prefect"), f"{address.url}/api"
    require_separate_databases(home.tracking_uri, prefect_database_url(folder))
    claim_store(home)
    claim_database(PREFECT_DATABASE, prefect_database_url(folder))
    os.environ.update(prefect_environment(folder, api_url))
    # Every user of this machine can reach its loopback address, and could run code through an open server.
    os.environ[SERVER_PASSWORD] = os.environ[CLIENT_PASSWORD] = os.environ.get(SERVER_PASSWORD) or new_password()
    with ExitStack() as starting:
        # Two servers must not create or migrate the database at once.
        starting.enter_context(FileLock(home.lock("prefect")))
        with start_prefect(folder, address, home.subfolder("logs") / "prefect.log", with_ui=with_ui) as service:
            yield OwnPrefect(api_url, service, starting)


def running_api_url(home: Home) -> str | None:
    """Return the Prefect API URL of a `filterloop up` that is serving this home, if there is one."""
    if not home.is_locked("up"):
        return None
    note = home.subfolder("prefect") / "api-url"
    api_url, _, its_host = (note.read_text() if note.exists() else "").partition("\n")
    # With a shared home it may run on another host, and that port of this one may be a stranger's.
    if not api_url or (its_host not in ("", socket.gethostname()) and is_loopback(httpx.URL(api_url).host)):
        return None
    return api_url if is_healthy(api_url) else None


def _require_credentials() -> None:
    """Raise BadInput if the server refuses our credentials. Other errors are left for the flow to raise."""
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.hello()
    except httpx.HTTPStatusError as error:
        if error.response.status_code == HTTPStatus.UNAUTHORIZED:
            server = without_credentials(os.environ["PREFECT_API_URL"])
            raise BadInput(
                f"The Prefect server {server} refuses this run. Set {CLIENT_PASSWORD} to its USER:PASSWORD, or for "
                "Prefect Cloud, PREFECT_API_KEY. `filterloop up` says where its password is when it starts."
            ) from None
    except httpx.TransportError:
        pass


def _end_interrupted_run(home: Home, error: BaseException) -> None:
    """Without a deployment, no worker gives a run its last state, or turns Prefect's signals into an exit."""
    from prefect.exceptions import PrefectSignal

    from filterloop.runtime.ui.controls import close_dead_runs

    if isinstance(error, KeyboardInterrupt | PrefectSignal):
        close_dead_runs(home)
    if isinstance(error, PrefectSignal):
        raise StageFailed(str(error) or "Prefect has ended the run.") from None


def _silence_prefect_logs() -> None:
    """Prefect's log still reaches its server, but is not printed: it would repeat our lines, and add tracebacks."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(lambda record: not record.name.startswith("prefect"))


def _deliver_events() -> None:
    """Task states and logs are sent in the background, and a server of our own is about to stop."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=30)
    EventsWorker.drain_all(timeout=30)
