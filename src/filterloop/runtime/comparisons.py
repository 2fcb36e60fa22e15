"""The seeds and round budgets of `compare`, and the stored reports of `compare` and `evaluate`."""

import json
from collections.abc import Callable, Mapping

from prefect import get_run_logger
from prefect.runtime import flow_run

from filterloop.comparison.arms import Allowance
from filterloop.comparison.evaluation.catalogue import GameSuite
from filterloop.comparison.evaluation.outcomes import Outcomes
from filterloop.comparison.evaluation.results import arm_results, write_playpen_scores
from filterloop.config.schema import Config
from filterloop.errors import BadInput, StageFailed
from filterloop.records.checkpoints import FitFolder
from filterloop.records.comparison import Comparison
from filterloop.records.evaluation import EvaluationReport, SuiteFacts
from filterloop.records.summary import RunSummary
from filterloop.report.comparison import comparison_page, evaluation_metrics, evaluation_notes, evaluation_rows
from filterloop.runtime.run import Run
from filterloop.runtime.state import LoopState
from filterloop.runtime.ui.artifacts import ArtifactWriter
from filterloop.store.relocation import open_home
from filterloop.store.runs import run_name


def seeds_from(config: Config, count: int) -> range:
    if count < 2:
        raise BadInput("seeds: it takes at least 2 to tell a difference between arms from one between runs.")
    return range(config.seed, config.seed + count)


def next_round_rule(run: Run, allowance: Allowance | None) -> Callable[[int, LoopState], bool]:
    def has_round(number: int, state: LoopState) -> bool:
        if allowance is None:
            return number < run.config.rounds
        overrides = allowance.next_round(run.record.summary, run.config, state.pool.size)
        if overrides:
            run.amend(overrides)
        return bool(overrides)

    return has_round


def require_whole(summary: RunSummary, *, is_control: bool) -> RunSummary:
    if summary.test is None or not summary.has_reached_its_end:
        cause = summary.reason or "It has no test samples."
        raise StageFailed(f"Run {summary.run} was not finished. {cause}\nThe same comparison, started again, goes on.")
    if not (summary.rounds or is_control):
        raise BadInput(f"Run {summary.run} trains for no round, so there is nothing to compare. {summary.reason}")
    return summary


def keep_comparison(comparison: Comparison) -> None:
    comparison.write(open_home().subfolder("comparisons") / f"{run_name(flow_run.id)}.json")
    board = ArtifactWriter(get_run_logger().info, is_retry=flow_run.run_count > 1)
    board.show("comparison", "markdown", comparison_page(comparison), "The arms' test scores.", flow_run.id)
    board.wait()


def report_evaluation(
    run: Run, outcomes: Mapping[str, Outcomes], game_suites: Mapping[str, GameSuite], prm: FitFolder | None
) -> None:
    suites = {
        name: SuiteFacts(
            measure=game_suites[name].measure if name in game_suites else "score",
            size=own.size,
            left_out=own.left_out,
            comparable_with_playpen=game_suites[name].is_playpens if name in game_suites else None,
        )
        for name, own in outcomes.items()
    }
    report = EvaluationReport(
        arms=arm_results(run.requested, outcomes),
        suites=suites,
        prm=prm and str(prm.model),
        prm_accuracy=prm and prm.report.held_out.get("accuracy"),
    )
    write_playpen_scores(report, run.record.files.folder)
    rows = evaluation_rows(report)
    # The last note may hold a path, which Markdown would garble.
    notes = evaluation_notes(report.model_copy(update={"prm": None}))
    run.board.show("evaluation", "table", json.dumps(rows), "\n\n".join(note.strip() for note in notes), flow_run.id)
    with run.unless_mlflow_fails():
        run.tracking.log_metrics(run.mlflow_run, evaluation_metrics(report))
        run.tracking.log_table(run.mlflow_run, rows, "evaluation.json")
        run.tracking.log_table(run.mlflow_run, [{"note": note} for note in evaluation_notes(report)], "notes.json")
    run.record.update(state="completed", evaluation=report)
