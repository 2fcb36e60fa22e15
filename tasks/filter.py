"""Filter: the next round's pool, and the ledger: a decision with a reason for every training sample."""

from pathlib import Path

import numpy as np

from filterloop.curriculum.policies import policy_of
from filterloop.curriculum.rules import count_dropped
from filterloop.records.ledger import FilterFolder
from filterloop.records.rollouts import derive_seed
from filterloop.records.stored import read_table
from filterloop.runtime.reads import leave_own_notes
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, read_once, stage
from filterloop.runtime.state import Data, Pool, Scores
from filterloop.store.cache import Workspace
from filterloop.store.user_code import fingerprint


@stage("filter", parts=["round"])
def filter_pool(run: Run, data: Data, scores: Scores) -> Stage[Pool]:
    config, settings, scored = run.config, run.config.filter, scores.files
    counted = read_once(_count_decisions)

    def compute(workspace: Workspace) -> None:
        seed = derive_seed(config.seed, run.round, "filter")
        policy_of(config).write_decisions(
            FilterFolder(workspace.output), scored, data.similarity, data.splits.first_pool, seed
        )
        leave_own_notes(settings.policy, workspace.output)
        kept, dropped = counted(workspace.output)
        run.tracking.log_metrics(workspace.mlflow_run, {"kept": kept, **dropped})

    def read(folder: Path) -> Pool:
        files = FilterFolder(folder)
        to_score = files.to_score if files.to_score.exists() else None
        return Pool(files.pool, *counted(folder), scored.scores, to_score, scores.evidence)

    inputs = {
        "scores": [run.digests.file(file) for file in (scored.scores, scored.all_samples) if file.exists()],
        "ids": run.digests.file(data.splits.first_pool),
        "filter": {"policy": fingerprint(settings.policy, run.digests), **settings.keyed()},
        "libraries": {"numpy": ".".join(np.__version__.split(".")[:2])},
        "seed": config.seed,
        "round": run.round,
    }
    return Stage(3, inputs | policy_of(config).filter_inputs(run.digests.file, data.similarity), compute, read)


def _count_decisions(folder: Path) -> tuple[int, dict[str, int]]:
    decisions = read_table(FilterFolder(folder).decisions, ["kept", "reason"]).to_pandas()
    return int(decisions["kept"].sum()), count_dropped(decisions)
