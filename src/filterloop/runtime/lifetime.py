"""A run's beginning and end, in its folder and in MLflow."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from prefect import get_run_logger
from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from filterloop.comparison.evaluation.feasibility import require_evaluable
from filterloop.config.align_defaults import require_its_command
from filterloop.config.defaults import without_undecided
from filterloop.config.loading import every_round, save_config
from filterloop.curriculum.feasibility import require_feasible, require_scorable
from filterloop.errors import FilterloopError, StopRequested, explain
from filterloop.launch.placement import Placer
from filterloop.records.summary import Interruption, RunSummary
from filterloop.report.notify import notify
from filterloop.runtime.keys import watch_user_code
from filterloop.runtime.prefect_executor import PrefectExecutor
from filterloop.runtime.request import Request
from filterloop.runtime.run import Run
from filterloop.runtime.ui.artifacts import ArtifactWriter, show_progress
from filterloop.runtime.ui.controls import Controls, close_dead_runs
from filterloop.runtime.ui.logs import keep_run_logs_plain, with_advice
from filterloop.store.file_systems import claim_store, require_shared_locks, warning_about_locks
from filterloop.store.relocation import open_home
from filterloop.store.runs import RunFolder, RunRecord, run_name
from filterloop.store.tracking.mlflow import Ending


@contextmanager
def open_run(request: Request, arm: str | None = None) -> Iterator[Run]:
    keep_run_logs_plain()
    home = open_home(create=True)
    claim_store(home)
    files = RunFolder.named(home, run_name(flow_run.id))
    if files.summary_file.exists():
        # After a quick Resume, the paused process may still be saving its progress.
        with files.lock():
            pass
    close_dead_runs(home)
    summary = RunSummary(
        run=files.name,
        arm=arm,
        config=request.config if request.resume is None else f"{request.resume} resumed",
        started=datetime.now(UTC).isoformat(),
        flow_run=flow_run.id,
        pid=os.getpid(),
        kind=request.kind,
    )
    earlier_attempt = files.set_attempt_aside()
    attempt = max(flow_run.run_count, earlier_attempt.attempt + 1 if earlier_attempt else 1)
    record = RunRecord(home, summary.model_copy(update={"attempt": attempt, "pauses": attempt - flow_run.run_count}))

    if earlier_attempt:
        first_started = earlier_attempt.first_attempt_started or earlier_attempt.started
        record.update(first_attempt_started=first_started, name=earlier_attempt.name, resumes=earlier_attempt.resumes)
    own_logger = get_run_logger()

    def log(message: str) -> None:
        record.log(message)
        level = logging.WARNING if message.startswith("Warning") else logging.INFO
        get_run_logger().log(level, "%s", message)
        # Prefect's page of a run leaves out what its subflows log.
        if flow_run.id != summary.flow_run:
            own_logger.log(level, "%s", message)

    run = config = None
    with record.alive():
        # An arm's comparison has the buttons.
        controls = Controls(
            {flow_run.id, flow_run.root_flow_run_id if request.kind == "arm" else flow_run.id}, files.stop_request
        )
        try:
            order = request.resolve(home, earlier_attempt)
            config = order.config
            record.update(config=order.config_name, overrides=order.overrides, resumes=order.resumes, fork=order.fork)
            record.update(name=order.name, model=config.model, reruns=order.reruns.asked_at)
            save_config(config, record.files.config)
            if request.kind == "evaluate":
                require_evaluable(config)
            else:
                require_its_command(config, aligns=request.kind == "align")
                (require_scorable if request.kind == "score" else require_feasible)(config)
            for settings in every_round(config):
                require_shared_locks(home, settings.compute.launcher)
            run = Run(config, home, record, PrefectExecutor(), Placer(home.subfolder("links")), order.reruns, log)
            run.board = ArtifactWriter(run.display.say, is_retry=attempt > 1)
            run.open_store()
            run.can_retry = _is_of_a_deployment()
            if warning := warning_about_locks(config.store.shared_folder):
                run.display.say(warning)
            watch_user_code(run)
            _start_tracking(run)
            if request.kind in ("score", "evaluate"):
                run.placer.require_scoring(config)
            else:
                run.placer.require_all_rounds(config)
                if config.compute.launcher != "local":
                    run.display.say(run.placer.describe(config))
                for warning in run.placer.idle_devices(config):
                    run.display.say(warning)
            yield run
        except StopRequested as halt:
            record.update(state="stopped", reason=str(halt))
        except KeyboardInterrupt:
            _note_interruption(record, "cancelled")
            raise
        except BaseException as error:
            failure = error
            if isinstance(error, Exception):
                failure = run.failure(error) if run else with_advice(error)
            with suppress(OSError):  # the disk may be full
                record.update(state="failed", reason=explain(failure))
            controls.end()
            if not (controls.interruption and isinstance(error, Exception)):
                raise failure  # noqa: B904 (it has its cause)
        finally:
            controls.end()
            if controls.interruption and record.summary.state != "completed":
                _note_interruption(record, controls.interruption)
            _close(record, run)
            if config and config.notify:
                notify(config.notify, record.summary, run.display.say if run else log)
        controls.leave_flow(
            record.summary.reason or f"Run {summary.run} had completed when it was {controls.interruption}."
        )


def _note_interruption(record: RunRecord, interruption: Interruption) -> None:
    with suppress(OSError):
        record.update(**dict(record.summary.interrupted_by(interruption)))


def _is_of_a_deployment() -> bool:
    context = FlowRunContext.get()
    return bool(context and context.flow_run and context.flow_run.deployment_id)


def _start_tracking(run: Run) -> None:
    summary = run.record.summary
    tags = {"filterloop.run": summary.run}
    if summary.name:
        tags["filterloop.name"] = summary.name
    if summary.resumes:
        tags["filterloop.resumes"] = summary.resumes
    if summary.fork:
        tags["filterloop.fork"] = f"{summary.fork.run} from round {summary.fork.round}"
    title = f"{summary.name or summary.arm or 'loop'} {summary.run}"
    settings = without_undecided(run.config, run.config.model_dump(mode="json"))
    run.record.update(mlflow_run=run.tracking.start(title, settings, tags))


def _close(record: RunRecord, run: Run | None) -> None:
    summary = record.summary
    record.log(f"Run {summary.run} {summary.state_text}. {summary.reason or ''}".strip())
    if run and summary.stages:
        show_progress(run)
        run.board.wait()
    # Whatever fails here is left to a later run, which closes this one.
    with suppress(FilterloopError, OSError):
        if run:
            run.placer.close()
            if summary.mlflow_run:
                ending: Ending = "FAILED" if summary.state == "failed" else "FINISHED"
                run.tracking.end_loop(summary.mlflow_run, "KILLED" if summary.interruption else ending)
        # Prefect has yet to hear of a failure or an interruption, and the process may be killed before it does.
        if summary.state != "failed" and not summary.interruption:
            record.files.closed_mark.touch()
