"""Running a flow in this process, against whichever Prefect server there is."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from filterloop.cli.passwords import has_our_prefect_settings, saved_password
from filterloop.cli.prefect_server import (
    own_prefect,
    require_admission,
    running_api_url,
)
from filterloop.errors import StageFailed
from filterloop.launch.servers.services import CLIENT_PASSWORD, LOOPBACK, SERVER_PASSWORD, Address, prefect_environment
from filterloop.store.home import Home


@contextmanager
def running_flows(home: Home) -> Iterator[Callable[[], None]]:
    """Import the flow inside it, since Prefect reads its settings once. Then call what it gives, and then the flow."""
    # Prefect catches SIGTERM while the flow runs and then passes it on, which must not skip our own cleaning up.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with redirect_stdout(sys.stderr), _prefect_server(home) as wait_for_server:
        is_ready = False

        def get_ready() -> None:
            nonlocal is_ready
            _leave_the_terminal_to_us()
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


def _end_interrupted_run(home: Home, error: BaseException) -> None:
    """Without a deployment, no worker gives a run its last state, or turns Prefect's signals into an exit."""
    from prefect.exceptions import PrefectSignal

    from filterloop.runtime.ui.controls import close_dead_runs

    if isinstance(error, KeyboardInterrupt | PrefectSignal):
        close_dead_runs(home)
    if isinstance(error, PrefectSignal):
        raise StageFailed(str(error) or "Prefect has ended the run.") from None


@contextmanager
def _prefect_server(home: Home) -> Iterator[Callable[[], None]]:
    """The user's server, or that of `filterloop up`, or one for this run alone, which starts while we import."""
    named, api_url = os.environ.get("PREFECT_API_URL", "").rstrip("/"), running_api_url(home)
    if named and named.replace("//localhost:", f"//{LOOPBACK}:") != api_url:
        if has_our_prefect_settings():
            # The password in that file is for the server of `up`, and must not be sent to this one.
            os.environ.setdefault(CLIENT_PASSWORD, "")
        yield require_admission
    elif api_url:
        os.environ.update(prefect_environment(home.subfolder("prefect"), api_url))
        if password := saved_password(home):
            os.environ[CLIENT_PASSWORD] = password
        elif password := os.environ.get(SERVER_PASSWORD):
            os.environ.setdefault(CLIENT_PASSWORD, password)
        yield require_admission
    else:
        with own_prefect(home, Address.free(), for_people=False) as server:
            yield server.wait_until_ready


def _leave_the_terminal_to_us() -> None:
    """Prefect's log still reaches its server, but is not printed: it would repeat our lines, and add tracebacks."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(lambda record: not record.name.startswith("prefect"))


def _deliver_events() -> None:
    """Task states and logs are sent in the background, and a server of our own is about to stop."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=30)
    EventsWorker.drain_all(timeout=30)
