"""Baseline: the starting model's validation score, and if asked its rollouts on the training samples."""

from filterloop.tasks.infer import describe_inference
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Data, Inference


@stage("baseline")
def baseline(run: Run, data: Data) -> Stage[Inference]:
    return describe_inference(run, data, data.start, data.splits.first_pool, will_filter=run.config.baseline.score_pool)
