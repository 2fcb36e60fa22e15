"""The part of intake that only a policy with a posterior needs: what the training samples have in common."""

from dataclasses import replace

from filterloop.records.jobs import SimilarityJob
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, stage
from filterloop.runtime.state import Data
from filterloop.runtime.workers import run_worker
from filterloop.store.cache import Workspace
from filterloop.store.user_code import fingerprint

_FILE = "similarity.parquet"


@stage("intake", "similarity")
def with_similarity(run: Run, data: Data) -> Stage[Data]:
    config, samples = run.config, data.splits.file("train")

    def compute(workspace: Workspace) -> None:
        job = SimilarityJob(
            config=config, settings=config.filter.similar, samples=samples, output=workspace.output / _FILE
        )
        placement = run.placer.intake(config, with_device=bool(config.filter.similar.embedding))
        run_worker(run, workspace, "Comparing the samples", "similarity", job, placement.as_one_job())

    settings = config.filter.similar
    embedding = settings.embedding and fingerprint(settings.embedding, run.digests)
    inputs = {"samples": run.digests.file(samples), "similar": settings.keyed() | {"embedding": embedding}}
    return Stage(3, inputs, compute, lambda folder: replace(data, similarity=folder / _FILE))
