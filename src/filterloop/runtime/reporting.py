"""Keeping the run's summary, its MLflow metrics and its registered model current. This is cheap, so never cached."""

from pathlib import Path

from filelock import FileLock

from filterloop.curriculum.evaluation import episode_metrics, overall_counts, scoring_metrics
from filterloop.curriculum.rules import describe_dropped
from filterloop.curriculum.warnings import doubt_about_the_best
from filterloop.errors import FilterloopError, explain
from filterloop.records.checkpoints import Checkpoint, FitFolder, TrainFolder
from filterloop.records.intake import Splits
from filterloop.records.summary import Alignment, Best, Evaluation, RoundSummary, TestScores
from filterloop.report.progress import validation_text
from filterloop.runtime.curves import Curve, draw_standing
from filterloop.runtime.run import Run
from filterloop.runtime.stage import side_effect
from filterloop.runtime.state import Inference, LoopState, Pool, Scores
from filterloop.runtime.warn import round_warnings, trainings, warn
from filterloop.store.cache import Published
from filterloop.store.gc.freed import require_weights
from filterloop.store.verification import require_same_model


@side_effect
def report_standing(run: Run, state: LoopState) -> None:
    """Call this before the run's first own round. A fork's curves begin with the rounds that it has inherited."""
    run.record.update(**_standing(state, run.record.summary.rounds))
    summary = run.record.summary
    pool = summary.rounds[0].pool if summary.rounds else state.pool.size
    draw_standing(run, 0, score=summary.baseline, pool=pool, **overall_counts(summary.baseline_metrics))
    for row in summary.rounds:
        Curve(run.in_round(row.round)).complete(trainings(run)[row.round].folder)
        _log_round(run, row)
        for warning in row.warnings:
            run.display.say(f"Warning: {warning}")


@side_effect
def report_pairs(run: Run, pairs: Splits) -> None:
    report = pairs.report
    _note_alignment(run, pairs=report.train, held_out_pairs=report.test, set_aside_pairs=len(report.set_aside))


@side_effect
def report_sft(run: Run, tuned: FitFolder) -> None:
    loss = tuned.report.held_out.get("loss")
    _note_alignment(run, sft_model=str(tuned.model), sft_loss=loss)
    if loss is not None:
        with run.unless_mlflow_fails():
            run.tracking.log_metrics(run.mlflow_run, {"sft/loss": loss})
        run.display.say(f"SFT: loss {loss:.3f} on the held-out pairs' chosen replies.")


@side_effect
def report_reward_model(run: Run, trained: FitFolder) -> None:
    accuracy = trained.report.held_out["accuracy"]
    _note_alignment(run, reward_model=str(trained.model), reward_accuracy=accuracy)
    with run.unless_mlflow_fails():
        run.tracking.log_metrics(run.mlflow_run, {"reward_model/accuracy": accuracy})
    warning = " That is no better than chance, so the loop has little to learn from it." if accuracy <= 0.5 else ""
    run.display.say(f"The reward model ranks {accuracy:.1%} of the held-out pairs rightly.{warning}")


def _note_alignment(run: Run, **found: object) -> None:
    run.record.update(alignment=(run.record.summary.alignment or Alignment()).model_copy(update=found))


@side_effect
def report_baseline(run: Run, inference: Inference) -> None:
    validation = inference.validation
    run.record.update(baseline_scoring=inference.scoring)
    if validation.score is not None:
        run.record.update(
            baseline=validation.score, baseline_sources=validation.sources, baseline_metrics=validation.task_metrics
        )
        with run.unless_mlflow_fails():
            run.tracking.log_metrics(run.mlflow_run, validation.metrics("baseline"))
        run.display.say(f"Baseline: {validation_text(validation.metrics('validation'))}.")
    if run.record.summary.only_scores and (counts := episode_metrics(inference.train_rollouts)):
        run.record.update(baseline_metrics=counts | run.record.summary.baseline_metrics)
        with run.unless_mlflow_fails():
            run.tracking.log_metrics(run.mlflow_run, scoring_metrics(inference.train_rollouts))


@side_effect
def report_round(
    run: Run, before: LoopState, after: LoopState, candidate: Checkpoint, inference: Inference, pool: Pool
) -> None:
    assert run.round is not None
    validation, folder = inference.validation, TrainFolder.holding(candidate)
    trained = folder.report
    row = RoundSummary(
        round=run.round,
        pool=before.pool.size,
        kept=pool.size,
        dropped=pool.dropped,
        validation=validation.score,
        validation_sets=validation.sets,
        validation_sources=validation.sources,
        accepted=after.accepted,
        path=str(candidate.folder),
        validation_metrics=validation.task_metrics,
        throughput=trained.throughput,
        training=trained.compute,
        scoring=inference.scoring,
        warnings=round_warnings(run, before, folder, inference, pool),
    )
    warn(run, row.warnings)
    rounds = [*run.record.summary.rounds, row]
    run.record.update(rounds=rounds, warnings=[], **_standing(after, rounds))
    _log_round(run, row)
    line = f"Round {row.round}: {validation_text(validation.metrics('validation'))}. Kept {row.kept}"
    line += f"; dropped: {describe_dropped(row.dropped)}."
    if validation.ungraded_samples:
        line += f" {validation.ungraded_samples} validation samples could not be graded and do not count."
    run.display.say(line if row.accepted else f"{line} Its checkpoint and pool are refused.")
    run.executor.show_round(run, before.pool, pool)


def _log_round(run: Run, row: RoundSummary) -> None:
    validation = Evaluation(
        score=row.validation,
        sets=row.validation_sets,
        sources=row.validation_sources,
        task_metrics=row.validation_metrics,
    )
    metrics = validation.metrics("validation") | {"pool": row.pool, "kept": row.kept, "throughput": row.throughput}
    if row.training and row.scoring:
        metrics |= dict(row.training + row.scoring)
    with run.unless_mlflow_fails():
        run.tracking.log_metrics(run.mlflow_run, metrics, row.round)
    pool = row.kept if row.accepted else row.pool
    draw_standing(run, row.round + 1, score=row.validation, pool=pool, **overall_counts(row.validation_metrics))


@side_effect
def report_scores(run: Run, scores: Scores) -> None:
    run.record.update(state="completed", scores=str(scores.files.scores))
    run.display.say(f"The scores are in {scores.files.scores}")


@side_effect
def report_end(run: Run, state: LoopState, test: TestScores | None) -> None:
    require_weights(state.best)
    register_best(run, state)
    run.record.update(state="stopped" if state.stop_reason else "completed", reason=state.stop_reason, test=test)
    with run.unless_mlflow_fails():
        if test:
            start = Evaluation(score=test.start, task_metrics={"test": test.start_metrics})
            best = Evaluation(score=test.best, task_metrics={"test": test.best_metrics})
            run.tracking.log_metrics(run.mlflow_run, start.metrics("test/start") | best.metrics("test/best"))
        run.tracking.tag(run.mlflow_run, "filterloop.best_model", str(state.best.folder))
        if state.stop_reason:
            run.tracking.tag(run.mlflow_run, "filterloop.stop_reason", state.stop_reason)
    if state.stop_reason:
        run.display.say(f"Stopped. {state.stop_reason}")


def register_best(run: Run, state: LoopState) -> None:
    """Register the best model in MLflow. `gc` keeps it, and with it the artifacts that the version points to."""
    from filterloop.store.tracking.registry import register

    name, best, summary = run.config.register_as, state.best, run.record.summary
    if not name or summary.is_arm or run.record.files.stop_request.exists():
        return
    trainings = (stage for stage in summary.stages if stage.name in ("train", "sft") and stage.mlflow_run)
    stages = (Published(Path(str(stage.path)), str(stage.mlflow_run)) for stage in trainings)
    if not (maker := next((stage for stage in stages if best.folder.is_relative_to(stage.folder)), None)):
        run.display.say(f"No version of {name} is registered, since the best model is the starting one.")
        return
    facts = {
        "run": summary.run,
        "round": state.best_round,
        "validation": state.standing.best,
        "doubt": summary.best and summary.best.doubt,
        "base_model": best.adapter and best.model,
    }
    tags = {f"filterloop.{fact}": str(value) for fact, value in facts.items() if value is not None}
    try:
        require_same_model(run.home, summary, best)
        with FileLock(run.home.lock("registry")):
            address = register(run.tracking, name, maker, best.folder, run.digests.weights(best), tags)
    except (FilterloopError, OSError) as fault:
        run.display.say(f"The best model is not registered, and `filterloop resume` tries again. {explain(fault)}")
    else:
        run.record.update(registered=address)


def _standing(state: LoopState, rounds: list[RoundSummary]) -> dict[str, object]:
    doubt = doubt_about_the_best(rounds, state.best_round, state.standing.best)
    best = Best(round=state.best_round, validation=state.standing.best, path=str(state.best.folder), doubt=doubt)
    return {"best": best, "next_optimizer": str(state.checkpoint.optimizer) if state.checkpoint.optimizer else None}
