"""`filterloop run`: the flow in this process, against whichever Prefect server there is."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

from filelock import FileLock

from filterloop.cli.preflight import load_checked
from filterloop.cli.up import running_api_url
from filterloop.launch.servers import Address, prefect_environment, start_prefect
from filterloop.report.tables import print_summary
from filterloop.store.home import Home
from filterloop.store.runs import read_run, run_name


def run_loop(config: str, overrides: list[str], *, as_json: bool) -> None:
    home = Home.locate()
    # A user's policy runs in this process, and its prints must not spoil --json.
    with redirect_stdout(sys.stderr):
        load_checked(config, overrides)
        with _prefect_server(home) as wait_for_server:
            from filterloop.flows.loop import filter_loop

            _leave_the_terminal_to_us()
            wait_for_server()
            try:
                state = filter_loop(config, overrides, return_state=True)
            finally:
                _deliver_events()
    summary = read_run(home, run_name(state.state_details.flow_run_id))
    if as_json or state.is_completed():
        print_summary(summary, as_json=as_json)
    elif summary.rounds:
        print_summary(summary.model_copy(update={"reason": None}), as_json=False)
    state.result()


@contextmanager
def _prefect_server(home: Home) -> Iterator[Callable[[], None]]:
    """The user's server, or that of `filterloop up`, or one for this run alone, which starts while we import."""
    if os.environ.get("PREFECT_API_URL"):
        yield lambda: None
        return
    folder = home.subfolder("prefect")
    if api_url := running_api_url(home):
        os.environ.update(prefect_environment(folder, api_url))
        yield lambda: None
        return
    address = Address.free()
    os.environ.update(prefect_environment(folder, f"{address.url}/api"))
    with ExitStack() as starting:
        # Two servers must not create or migrate the database at once.
        starting.enter_context(FileLock(home.lock("prefect")))
        with start_prefect(folder, address, home.subfolder("logs") / "prefect.log", for_people=False) as server:

            def wait_for_server() -> None:
                server.wait_until_healthy(f"{address.url}/api")
                starting.close()

            yield wait_for_server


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
