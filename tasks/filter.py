"""Filter: the next round's pool, and a decision with a reason for every training sample."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from filterloop.curriculum.filtering import count_dropped, filter_samples
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import read_ids, write_pool
from filterloop.records.stored import read_table, write_table
from filterloop.store.cache import Workspace
from filterloop.store.user_code import fingerprint
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Data, Pool


@stage("filter")
def filter_pool(run: Run, data: Data, scores: Path) -> Stage[Pool]:
    settings = run.config.filter

    def compute(workspace: Workspace) -> None:
        seed = derive_seed(run.config.seed, run.round, "filter")
        pool, decisions = filter_samples(
            read_table(scores).to_pandas(), read_ids(data.splits.first_pool), settings, seed
        )
        write_pool(workspace.output / "pool.parquet", pool)
        write_table(workspace.output / "decisions.parquet", pa.Table.from_pandas(decisions, preserve_index=False))
        run.tracking.log_metrics(workspace.mlflow_run, {"kept": len(pool), **count_dropped(decisions)})

    def read(folder: Path) -> Pool:
        decisions = read_table(folder / "decisions.parquet").to_pandas()
        return Pool(folder / "pool.parquet", int(decisions["kept"].sum()), count_dropped(decisions), scores)

    inputs = {
        "scores": run.digests.file(scores),
        "ids": run.digests.file(data.splits.first_pool),
        "filter": {"policy": fingerprint(settings.policy, run.digests), **settings.keyed()},
        "libraries": {"numpy": ".".join(np.__version__.split(".")[:2])},
        "seed": run.config.seed,
        "round": run.round,
    }
    return Stage(1, inputs, compute, read)
