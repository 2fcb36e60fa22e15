"""Score: each sample's task score, how sure it is, and its status."""

from pathlib import Path

from filterloop.curriculum.policies import policy_of
from filterloop.records.ledger import ScoreFolder
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, stage
from filterloop.runtime.state import Data, Inference, Scores
from filterloop.store.cache import Workspace


@stage("score", parts=["round"])
def score(run: Run, data: Data, inference: Inference) -> Stage[Scores]:
    policy, history = policy_of(run.config), inference.history

    def compute(workspace: Workspace) -> None:
        files = inference.train_rollouts, inference.scored_ids, data.splits.first_pool
        run.tracking.log_metrics(
            workspace.mlflow_run, policy.write_scores(ScoreFolder(workspace.output), history, *files)
        )

    def read(folder: Path) -> Scores:
        files = ScoreFolder(folder)
        return Scores(files, policy.evidence_after(history, files))

    inputs: dict[str, object] = {
        "rollouts": run.digests.file(inference.train_rollouts),
        "training rollouts": [run.digests.file(file) for file in history.training_rollouts],
        "ids": run.digests.file(inference.scored_ids),
        "all ids": run.digests.file(data.splits.first_pool),
        "round": run.round,
    }
    return Stage(2, inputs | policy.score_inputs(run.digests.file, history), compute, read)
