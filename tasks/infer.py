"""Infer: a checkpoint's graded rollouts on validation, and on the samples that the filter will choose from."""

from pathlib import Path

import pyarrow.compute as pc

from filterloop.curriculum.evaluation import measure
from filterloop.curriculum.policies import load_policy
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.rollouts import plan_groups
from filterloop.records.samples import read_ids, read_samples
from filterloop.records.stored import write_table
from filterloop.store.cache import Workspace
from filterloop.tasks.keys import rollout_inputs, sampling_inputs
from filterloop.tasks.run import Run
from filterloop.tasks.shards import Shards
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Data, Inference, Pool


@stage("infer")
def infer(run: Run, data: Data, checkpoint: Checkpoint, pool: Pool) -> Stage[Inference]:
    ids = data.splits.first_pool if run.config.score.over == "all" else pool.file
    return describe_inference(run, data, checkpoint, ids, will_filter=True)


def describe_inference(
    run: Run, data: Data, checkpoint: Checkpoint, ids: Path, *, will_filter: bool
) -> Stage[Inference]:
    config, splits = run.config, data.splits
    scores_pool = will_filter and load_policy(config.filter.policy).reads_scores

    def compute(workspace: Workspace) -> None:
        max_tokens, occasion = config.prompt.max_completion_tokens, (config.seed, run.round)
        requests = plan_groups(
            read_samples(splits.file("validation")), "validation", config.select, max_tokens, occasion
        )
        if scores_pool:
            samples = read_samples(splits.file("train"), read_ids(ids))
            requests += plan_groups(samples, "train", config.score, max_tokens, occasion)
        with Shards(run, data, checkpoint, workspace) as shards:
            rollouts = shards.wave(requests)
        for split in ("train", "validation"):
            write_table(workspace.output / f"{split}.parquet", rollouts.filter(pc.field("split") == split))
        metrics = measure(workspace.output / "validation.parquet", splits.file("validation"), config).metrics(
            "validation"
        )
        run.tracking.log_metrics(workspace.mlflow_run, metrics | {"rollouts": len(rollouts)})

    def read(folder: Path) -> Inference:
        validation = measure(folder / "validation.parquet", splits.file("validation"), config, config.select.sets)
        return Inference(ids, folder / "train.parquet", validation)

    pool = {"samples": run.digests.file(splits.file("train")), "ids": run.digests.file(ids)}
    inputs = rollout_inputs(run, run.placer.inference(config), checkpoint, data.start.model) | {
        "validation samples": run.digests.file(splits.file("validation")),
        "select": sampling_inputs(config.select),
        "pool": pool if scores_pool else None,
        "score": sampling_inputs(config.score) if scores_pool else None,
    }
    return Stage(1, inputs, compute, read)
