"""Test: the starting and the best model on the test split, which no other stage reads."""

from pathlib import Path

from filterloop.curriculum.evaluation import measure, paired_scores
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.rollouts import plan_groups
from filterloop.records.samples import stream_samples
from filterloop.records.summary import Evaluation, TestScores
from filterloop.runtime.executor import derived
from filterloop.runtime.keys import rollout_inputs
from filterloop.runtime.run import Run
from filterloop.runtime.shards import Shards, write_wave
from filterloop.runtime.stage import Stage, read_once, stage
from filterloop.runtime.state import Data
from filterloop.store.cache import Workspace


def test(run: Run, data: Data, best: Checkpoint) -> TestScores | None:
    """Test the starting and the best model in two stages, so that further rounds do not test the start again."""
    if not run.config.test.enabled or run.config.data.test is None or data.report.test == 0:
        return None
    at_start = test_start(run, data, data.start)
    at_best = at_start if best == data.start else test_best(run, data, best)
    return _scores(at_start, at_best)


@derived
def _scores(at_start: Evaluation, at_best: Evaluation) -> TestScores:
    assert at_start.rollouts
    assert at_best.rollouts
    start_score, best_score = paired_scores([at_start.rollouts, at_best.rollouts], None)
    return TestScores(
        start=start_score,
        best=best_score,
        start_metrics=at_start.task_metrics.get("test", {}),
        best_metrics=at_best.task_metrics.get("test", {}),
    )


def _describe(run: Run, data: Data, checkpoint: Checkpoint) -> Stage[Evaluation]:
    config, samples = run.config, data.splits.file("test")
    measured = read_once(lambda folder: measure(folder / "test.parquet", samples, config))

    def compute(workspace: Workspace) -> None:
        max_tokens, seed_parts = config.prompt.max_completion_tokens, (config.seed, run.round)
        requests = plan_groups(stream_samples(samples), "test", config.select, max_tokens, seed_parts)
        write_wave(workspace.output / "test.parquet", Shards(run, data, checkpoint, workspace), requests)
        run.tracking.log_metrics(workspace.mlflow_run, measured(workspace.output).metrics("test"))

    def read(folder: Path) -> Evaluation:
        return measured(folder).model_copy(update={"rollouts": folder / "test.parquet"})

    inputs = rollout_inputs(run, run.placer.inference(config), checkpoint, data.start.model)
    inputs |= {"test samples": run.digests.file(samples), "select": config.select.sampling_inputs()}
    return Stage(3, inputs, compute, read)


test_start = stage("test", "start")(_describe)
test_best = stage("test", "best")(_describe)
