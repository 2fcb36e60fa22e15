"""The part of intake that only beliefs need: what the training samples have in common."""

from dataclasses import replace

from filterloop.launch.local import Resources
from filterloop.launch.workers import Worker
from filterloop.records.jobs import SimilarityJob
from filterloop.store.cache import Workspace
from filterloop.store.user_code import fingerprint
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Data

_FILE = "similarity.parquet"


@stage("intake", "similarity")
def with_similarity(run: Run, data: Data) -> Stage[Data]:
    config, samples = run.config, data.splits.file("train")

    def compute(workspace: Workspace) -> None:
        job = SimilarityJob(config=config, samples=samples, output=workspace.output / _FILE)
        resources = Resources(config.train.python, gpus=run.placer.training(config).gpus[:1])
        worker = Worker("Comparing the samples", job, workspace.job("similarity"), resources, run.launcher)
        worker.wait(on_poll=run.halt_if_due)

    settings = config.filter.similar
    embedding = settings.embedding and fingerprint(settings.embedding, run.digests)
    inputs = {"samples": run.digests.file(samples), "similar": settings.keyed() | {"embedding": embedding}}
    return Stage(1, inputs, compute, lambda folder: replace(data, similarity=folder / _FILE))
