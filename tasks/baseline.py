"""Baseline: the starting model's validation score, and if asked its rollouts on the training samples."""

from filterloop.records.checkpoints import Checkpoint
from filterloop.records.ledger import History
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, stage
from filterloop.runtime.state import Data, Inference
from filterloop.tasks.infer import describe_inference


@stage("baseline")
def baseline(run: Run, data: Data) -> Stage[Inference]:
    history = History(similarity=data.similarity) if run.config.baseline.score_pool else None
    return describe_inference(run, data, data.start, data.whole_pool, history)


def _describe_validation(run: Run, data: Data, checkpoint: Checkpoint) -> Stage[Inference]:
    return describe_inference(run, data, checkpoint, data.whole_pool, None)


# A fork that changes how validation is measured needs new scores to judge its rounds against.
revalidate_current = stage("baseline", "current")(_describe_validation)
revalidate_best = stage("baseline", "best")(_describe_validation)
