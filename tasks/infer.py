"""Infer: a checkpoint's graded rollouts on validation, and on the samples that the filter will choose from."""

from itertools import chain
from pathlib import Path

import pyarrow.compute as pc

from filterloop.curriculum.adaptive.waves import budget, scoring_plan
from filterloop.curriculum.evaluation import measure, overall_score
from filterloop.records.checkpoints import Checkpoint, TrainFolder
from filterloop.records.compute import Compute
from filterloop.records.ledger import History
from filterloop.records.rollouts import ROLLOUT_SCHEMA, plan_groups
from filterloop.records.samples import read_ids, stream_samples
from filterloop.records.stored import Document, read_table, writing_table
from filterloop.runtime.keys import history_inputs, rollout_inputs, sampling_inputs
from filterloop.runtime.run import Run
from filterloop.runtime.shards import Shards
from filterloop.runtime.stage import Stage, read_once, stage
from filterloop.runtime.state import Data, Inference, Pool
from filterloop.runtime.waves import adaptive_inputs, score_adaptively
from filterloop.store.cache import Workspace

_REPORT = "report.json"


class _Report(Document):
    scoring: Compute


@stage("infer")
def infer(run: Run, data: Data, candidate: Checkpoint, pool: Pool) -> Stage[Inference]:
    trained = TrainFolder.holding(candidate)
    history = History(
        similarity=data.similarity,
        evidence=pool.evidence,
        training_rollouts=trained.all_rollouts(),
        first_step=candidate.steps - trained.step_of(candidate),
        step=candidate.steps,
    )
    return describe_inference(run, data, candidate, pool, history)


def describe_inference(
    run: Run, data: Data, checkpoint: Checkpoint, pool: Pool, history: History | None
) -> Stage[Inference]:
    """Without a history no filter follows, and only validation is scored."""
    config, splits = run.config, data.splits
    plan, most_rollouts = scoring_plan(config) if history else None, budget(config, pool.size)
    ids = splits.first_pool if config.score.over == "all" else pool.to_score or pool.file
    measured = read_once(lambda folder: measure(folder / "validation.parquet", splits.file("validation"), config))

    def compute(workspace: Workspace) -> None:
        max_tokens, seed_parts = config.prompt.max_completion_tokens, (config.seed, run.round)
        requests = plan_groups(
            stream_samples(splits.file("validation")), "validation", config.select, max_tokens, seed_parts
        )
        if plan == "fixed":
            samples = stream_samples(splits.file("train"), read_table(ids, ["id"])["id"])
            requests = chain(requests, plan_groups(samples, "train", config.score, max_tokens, seed_parts))
        on_second_try = read_ids(pool.to_score)[pool.size :] if pool.to_score else []
        with (
            writing_table(workspace.output / "train.parquet", ROLLOUT_SCHEMA) as keep_scored,
            writing_table(workspace.output / "validation.parquet", ROLLOUT_SCHEMA) as keep_validation,
            Shards(run, data, checkpoint, workspace, on_second_try) as shards,
        ):
            for rollouts in shards.wave(requests, more_to_come=most_rollouts * (plan == "adaptive")):
                is_scored = pc.equal(rollouts["split"], "train")
                keep_scored(rollouts.filter(is_scored))
                keep_validation(rollouts.filter(pc.invert(is_scored)))
            if history and plan == "adaptive":
                score_adaptively(run, data, history, most_rollouts, shards, keep_scored)
        _Report(scoring=shards.scoring).write(workspace.output / _REPORT)
        metrics = measured(workspace.output).metrics("validation")
        run.tracking.log_metrics(workspace.mlflow_run, metrics | {"rollouts": shards.rollouts} | dict(shards.scoring))

    def read(folder: Path) -> Inference:
        all_sets = measured(folder)
        score = overall_score(all_sets.sets, config.select.sets)
        validation = all_sets.model_copy(update={"score": score, "rollouts": folder / "validation.parquet"})
        spent = _Report.read(folder / _REPORT).scoring
        return Inference(ids, folder / "train.parquet", validation, history or History(), spent)

    scored = {"samples": run.digests.file(splits.file("train")), "ids": run.digests.file(ids)}
    inputs = rollout_inputs(run, run.placer.inference(config), checkpoint, data.start.model) | {
        "validation samples": run.digests.file(splits.file("validation")),
        "select": sampling_inputs(config.select),
        "pool": scored if plan == "fixed" else None,
        "score": sampling_inputs(config.score) if plan == "fixed" else None,
    }
    if history and plan == "adaptive" and most_rollouts:
        inputs["pool"] = {"samples": scored["samples"], "beliefs": history_inputs(run, history)}
        inputs["score"] = adaptive_inputs(config, most_rollouts)
    return Stage(3, inputs, compute, read)
