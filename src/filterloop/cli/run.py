"""`filterloop run` and `resume`: the flow in this process, against whichever Prefect server there is."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

from filelock import FileLock

from filterloop.cli.detach import start_detached
from filterloop.cli.preflight import require_runnable
from filterloop.cli.up import running_api_url
from filterloop.launch.servers import Address, prefect_environment, start_prefect
from filterloop.report.tables import print_plan, print_summary
from filterloop.store.home import Home
from filterloop.store.relocation import open_home
from filterloop.store.runs import find_run, run_name
from filterloop.tasks.request import Request


def start(request: Request, *, dry_run: bool, detach: bool, as_json: bool) -> None:
    home = open_home()
    # A user's policy runs in this process, and its prints must not spoil --json.
    with redirect_stdout(sys.stderr):
        order = request.resolve(home)
        require_runnable(order.config)
    if dry_run:
        with redirect_stdout(sys.stderr):
            from filterloop.tasks.plan import plan_run

            plan = plan_run(order, open_home(create=True))
        print_plan(plan, as_json=as_json)
    elif detach:
        summary = start_detached(request, home)
        print(summary.model_dump_json(indent=1) if as_json else summary.run)
        print(
            f"It runs in the background. See `filterloop logs -f {summary.run}`, `status` and `stop`.", file=sys.stderr
        )
    else:
        _run_here(request, home, as_json=as_json)


def _run_here(request: Request, home: Home, *, as_json: bool) -> None:
    # Prefect catches SIGTERM while the flow runs and then passes it on, which must not skip our own cleaning up.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with redirect_stdout(sys.stderr), _prefect_server(home) as wait_for_server:
        from filterloop.flows.loop import filter_loop

        _leave_the_terminal_to_us()
        wait_for_server()
        try:
            overrides, rerun = list(request.overrides), list(request.rerun)
            state = filter_loop(request.config, overrides, request.resume, request.from_round, rerun, return_state=True)
        finally:
            _deliver_events()
    name = run_name(state.state_details.flow_run_id)
    if not (home.folder / "runs" / name / "summary.json").exists():
        state.result()
    summary = find_run(home, name).summary()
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
