"""`filterloop run`, `align` and `resume`."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace

from filterloop.cli.detach import start_detached
from filterloop.cli.flow_runs import running_flows
from filterloop.cli.preflight import require_runnable
from filterloop.config.align_defaults import require_its_command
from filterloop.imports import quick_imports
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
        request = replace(request, aligns=request.aligns or order.config.align is not None)
        require_its_command(order.config, aligns=request.aligns)
        require_runnable(order.config)
    if dry_run:
        with redirect_stdout(sys.stderr):
            with quick_imports():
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
    with running_flows(home) as get_ready:
        with quick_imports():
            from filterloop.flows.align import align
            from filterloop.flows.loop import filter_loop

        get_ready()
        overrides, rerun = list(request.overrides), list(request.rerun)
        flow = align if request.aligns else filter_loop
        state = flow(request.config, overrides, request.resume, request.from_round, rerun, return_state=True)
    name = run_name(state.state_details.flow_run_id)
    if not (home.folder / "runs" / name / "summary.json").exists():
        state.result()
    summary = find_run(home, name).summary()
    if as_json or state.is_completed():
        print_summary(summary, as_json=as_json)
    elif summary.rounds:
        print_summary(summary.model_copy(update={"reason": None}), as_json=False)
    state.result()
