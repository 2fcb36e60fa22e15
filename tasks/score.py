"""Score: each sample's task score, how sure it is, and its status."""

from pathlib import Path

import pyarrow as pa

from filterloop.curriculum.scores import ROLLOUT_COLUMNS, score_samples
from filterloop.records.samples import read_ids
from filterloop.records.stored import read_table, write_table
from filterloop.store.cache import Workspace
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Inference


@stage("score")
def score(run: Run, inference: Inference) -> Stage[Path]:
    def compute(workspace: Workspace) -> None:
        rollouts = read_table(inference.train_rollouts, ROLLOUT_COLUMNS).to_pandas()
        scores = score_samples(rollouts, read_ids(inference.scored_ids))
        write_table(workspace.output / "scores.parquet", pa.Table.from_pandas(scores, preserve_index=False))
        counts = {str(status): float(count) for status, count in scores["status"].value_counts().items()}
        run.tracking.log_metrics(workspace.mlflow_run, counts)

    inputs = {
        "rollouts": run.digests.file(inference.train_rollouts),
        "ids": run.digests.file(inference.scored_ids),
        "round": run.round,
    }
    return Stage(1, inputs, compute, lambda folder: folder / "scores.parquet")
