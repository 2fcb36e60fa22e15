"""`filterloop run`, `align` and `resume`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from filterloop.cli.options import starting_options
from filterloop.imports import quick_imports
from filterloop.recipes import RECIPES

if TYPE_CHECKING:
    from filterloop.runtime.request import Request


@click.command(epilog=f"Recipes: {', '.join(RECIPES)}.")
@click.argument("config", default="demo")
@starting_options
@click.option(
    "--id-file", type=click.Path(path_type=Path), hidden=True, help="Tells the function `run` which run it was."
)
def run(config: str, overrides: tuple[str, ...], name: str | None, rerun: tuple[str, ...], **how: Any) -> None:
    """Run the loop in this terminal. CONFIG defaults to demo."""
    with quick_imports():
        from filterloop.runtime.request import Request

    start(Request(config, overrides, rerun=rerun, name=name), **how)


@click.command()
@click.argument("config", default="demo-align")
@starting_options
def align(config: str, overrides: tuple[str, ...], name: str | None, rerun: tuple[str, ...], **how: Any) -> None:
    """Run SFT, a reward model and PPO. CONFIG defaults to demo-align."""
    with quick_imports():
        from filterloop.runtime.request import Request

    start(Request(config, overrides, rerun=rerun, kind="align", name=name), **how)


@click.command()
@click.argument("run", required=False)
@click.option(
    "--from-round", type=click.IntRange(0), metavar="N", help="Keep the rounds before N, whatever has changed."
)
@starting_options
def resume(
    run: str | None,
    from_round: int | None,
    overrides: tuple[str, ...],
    name: str | None,
    rerun: tuple[str, ...],
    **how: Any,
) -> None:
    """Go on with a run, with the settings that it had."""
    from filterloop.api.running import mention_edited_config, run_to_resume
    from filterloop.runtime.request import Request

    earlier = run_to_resume(run)
    mention_edited_config(earlier)
    request = Request(
        overrides=overrides,
        resume=earlier.name,
        from_round=from_round,
        rerun=rerun,
        kind="evaluate" if earlier.summary().evaluates else "loop",
        name=name,
    )
    start(request, **how)


def start(request: "Request", *, dry_run: bool, detach: bool, as_json: bool, id_file: Path | None = None) -> None:
    with quick_imports():
        from filterloop.api.running import check_request, dry_run_flow, run_flow, start_detached
        from filterloop.report.tables import print_plan, print_summary
        from filterloop.store.relocation import open_home

    home = open_home()
    request, order = check_request(request, home)
    if dry_run:
        print_plan(dry_run_flow(request, order), as_json=as_json)
    elif detach:
        summary = start_detached(request, home)
        print(summary.model_dump_json(indent=1) if as_json else summary.run)
        print(
            f"It runs in the background. See `filterloop logs -f {summary.run}`, `status` and `stop`.", file=sys.stderr
        )
    else:
        summary, raise_if_failed = run_flow(request, home)
        if id_file:
            id_file.write_text(summary.run)
        if as_json or summary.state != "failed":
            print_summary(summary, as_json=as_json)
        elif summary.rounds:
            print_summary(summary.model_copy(update={"reason": None}), as_json=False)
        raise_if_failed()
