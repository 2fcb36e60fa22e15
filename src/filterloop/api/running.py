"""Running the flows from Python, in this process or in the background, and resuming and stopping runs."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filterloop.api.check.preflight import (
    require_data_files,
    require_ready_to_evaluate,
    require_reward_models,
    require_runnable,
)
from filterloop.api.prefect_server import running_flows
from filterloop.api.results import RunResult
from filterloop.api.subcommand import config_arguments, run_subcommand
from filterloop.comparison.arms import plan_arms
from filterloop.config.differences import differing_keys, without_revisions
from filterloop.config.loading import for_round, left_to_default, load_config
from filterloop.curriculum.feasibility import require_scorable
from filterloop.errors import BadInput
from filterloop.imports import quick_imports
from filterloop.launch.launchers import Launchers, cancel_left_jobs
from filterloop.records.comparison import Comparison
from filterloop.records.compute import Measure
from filterloop.records.summary import PlannedStage, RunSummary
from filterloop.report.tables import require_writable, write_scores
from filterloop.report.text import printable
from filterloop.runtime.request import Order, Request
from filterloop.store.home import Home
from filterloop.store.names import with_run_ids
from filterloop.store.relocation import open_home
from filterloop.store.runs import RunFolder, all_runs, find_run, latest_loop, run_name

_POLL_SECONDS = 0.2


def run(
    config: str | Path | Mapping[str, Any] = "demo",
    overrides: Sequence[str] = (),
    *,
    name: str | None = None,
    rerun: Sequence[str] = (),
) -> RunResult:
    """Run the loop as `filterloop run` does, and return its result. `config` is a file, a recipe or a mapping.

    Raise BadInput or StageFailed. Progress goes to stderr. It works in a notebook, in any thread, any number of times.
    """
    if isinstance(overrides, str | Mapping) or isinstance(rerun, str):
        raise BadInput('overrides and rerun are lists of texts, such as ["rounds=5"] and ["train"].')
    home = Home.locate()
    with tempfile.TemporaryDirectory() as scratch:
        file, settings = config_arguments(config, Path(scratch))
        id_file = Path(scratch, "id")
        options = [f"--id-file={id_file}", *([] if name is None else [f"--name={name}"])]
        options += [f"--rerun={stage}" for stage in rerun]
        run_subcommand("run", file, [*settings, *overrides], options, Path(scratch))
        return RunResult(RunFolder.named(home, id_file.read_text()))


def check_request(request: Request, home: Home) -> tuple[Request, Order]:
    if request.rerun:
        # These define the stages that it may name.
        import filterloop.flows.order
        import filterloop.tasks.suites  # noqa: F401
    # A user's policy runs in this process, and its prints must not spoil --json.
    with redirect_stdout(sys.stderr):
        order = request.resolve(home)
        if request.kind == "evaluate":
            require_ready_to_evaluate(order.config)
            return request, order
        request = replace(request, kind="align") if order.config.align else request
        require_runnable(order.config, aligns=request.kind == "align")
    return request, order


def run_flow(request: Request, home: Home) -> tuple[RunSummary, Callable[[], object]]:
    """Return the run's summary, and a function that raises the run's error if it failed."""
    with running_flows(home) as get_ready:
        with quick_imports():
            from filterloop.flows.align import align
            from filterloop.flows.evaluate import evaluate
            from filterloop.flows.loop import filter_loop

        get_ready()
        overrides, rerun = list(request.overrides), list(request.rerun)
        if request.kind == "evaluate":
            state = evaluate(request.config, overrides, request.resume, rerun, request.name, return_state=True)
        else:
            flow = align if request.kind == "align" else filter_loop
            resume, from_round = request.resume, request.from_round
            state = flow(request.config, overrides, resume, from_round, rerun, request.name, return_state=True)
    run = RunFolder.named(home, run_name(state.state_details.flow_run_id))
    if not run.summary_file.exists():
        state.result()
    return run.summary(), state.result


def dry_run_flow(request: Request, order: Order) -> list[PlannedStage]:
    if request.kind == "evaluate":
        raise BadInput("--dry-run plans a loop, and this is an evaluation.")
    with redirect_stdout(sys.stderr):
        with quick_imports():
            from filterloop.flows.dry_run import plan_run

        return plan_run(order, open_home(create=True))


def run_scoring(config: str, overrides: Sequence[str], out: Path | None, *, rerun: bool) -> RunSummary:
    home = open_home()
    with redirect_stdout(sys.stderr):
        settings = Request.to_score(config, overrides).resolve(home).config
        require_scorable(settings)
        require_data_files(settings)
        require_reward_models(settings)
    if out:
        require_writable(out, settings)
    with running_flows(home) as get_ready:
        with quick_imports():
            from filterloop.flows.score import score_samples

        get_ready()
        summary = RunSummary.model_validate(score_samples(config, list(overrides), rerun))
    if out and summary.scores:
        write_scores(Path(summary.scores), out)
    return summary


def run_comparison(
    config: str,
    overrides: Sequence[str],
    arms: Sequence[str],
    seeds: int,
    by: Measure,
    target: float | None,
    equal_compute: bool,
) -> Comparison:
    with redirect_stdout(sys.stderr):
        require_runnable(load_config(config, overrides))
        for arm in plan_arms(config, overrides, arms, equal_compute=equal_compute)[1:]:
            try:
                require_runnable(load_config(config, [*overrides, *arm.overrides]))
            except BadInput as error:
                raise BadInput(f"The arm {arm.name}: {error}") from None
    with running_flows(open_home()) as get_ready:
        with quick_imports():
            from filterloop.flows.compare import compare

        get_ready()
        found = compare(config, list(overrides), list(arms), seeds, by, target, equal_compute)
    return Comparison.model_validate(found)


def start_detached(request: Request, home: Home) -> RunSummary:
    """Repeat the command in a new session and wait for its run to begin. If it ends first, exit as it did."""
    earlier = {run.name for run in all_runs(home)}
    with tempfile.TemporaryFile(dir=home.subfolder("logs")) as output:
        command = [sys.executable, "-P", "-m", "filterloop", *_command_line(request)]
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        while True:
            status = child.poll()
            for summary in (run.summary() for run in all_runs(home) if run.name not in earlier):
                if summary.pid == child.pid and summary.stages and not status:
                    return summary
            if status is not None:
                output.seek(0)
                sys.stderr.buffer.write(output.read())
                sys.exit(status)
            time.sleep(_POLL_SECONDS)


def _command_line(request: Request) -> list[str]:
    options = [*(f"--set={item}" for item in request.overrides), *(f"--rerun={stage}" for stage in request.rerun)]
    options += [] if request.name is None else [f"--name={request.name}"]
    if request.resume is None:
        return ["evaluate" if request.kind == "evaluate" else "run", *options, "--", request.config]
    fork = [] if request.from_round is None else [f"--from-round={request.from_round}"]
    return ["resume", *options, *fork, request.resume]


def run_to_resume(name: str | None) -> RunFolder:
    """The default is the latest run if it is unfinished, even one that only scores, and else the latest loop."""
    home = open_home()
    run = find_run(home, name)
    if name is not None:
        return run
    run = latest_loop(home) if run.summary().has_reached_its_end else run
    if run.summary().is_arm:
        raise BadInput(
            f"The latest run, {run.name}, is an arm of a comparison, which goes on when `filterloop compare` is "
            "repeated. To resume a run by itself, give its id."
        )
    return run


def mention_edited_config(run: RunFolder) -> None:
    """Warn if the config file was edited after the run began, since resuming ignores such edits."""
    summary = run.summary()
    with suppress(BadInput):
        configs = load_config(str(run.config)), load_config(summary.config, summary.overrides)
        recorded, edited = (without_revisions(with_run_ids(Home.locate(), config)) for config in configs)
        # The run keeps the defaults that it has decided, or that its release had.
        unset = left_to_default(summary.config, summary.overrides)
        # An evaluation may do without these, whatever its run has recorded for them.
        edited |= {key: recorded[key] for key in ("data.train", "reward") if not edited[key]}
        if keys := sorted(key for key in differing_keys(recorded, edited) if ".".join(key.split(".")[:2]) not in unset):
            message = (
                f"{summary.config} now differs from this run in {', '.join(keys)}. The run's own settings are used: "
                "change them with --set, or use `filterloop run`."
            )
            print(printable(message), file=sys.stderr)


def stop_run(run: RunFolder) -> None:
    if (summary := run.summary()).state != "running":
        if count := cancel_jobs_left_by(run):
            print(f"Run {run.name} had ended, but {count} of its jobs had not. They have now.", file=sys.stderr)
            return
        raise BadInput(f"Run {run.name} is not running: its state is {summary.state_text}.")
    run.stop_request.touch()
    print(f"Waiting for run {run.name} to keep its progress and stop.", file=sys.stderr)
    while run.is_alive():
        time.sleep(_POLL_SECONDS)


def cancel_jobs_left_by(run: RunFolder) -> int:
    """Return the number of jobs cancelled. Jobs that another run has taken over are left alone."""
    stage, home = next(reversed(run.summary().stages), None), Home.locate()
    if not (stage and stage.path and stage.state == "failed") or home.is_locked(Path(stage.path).parent.name):
        return 0
    config = for_round(load_config(str(run.config)), stage.round)
    with closing(Launchers(home.subfolder("links"))) as launchers:
        launcher = launchers.for_left_jobs(config.compute)
        return cancel_left_jobs(Path(stage.path), launcher, config.recovery.grace_seconds) if launcher else 0
