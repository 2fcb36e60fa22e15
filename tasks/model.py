"""The starting model: found, downloaded or built."""

from filterloop.data import timeline
from filterloop.launch.local import Resources
from filterloop.launch.workers import Worker
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import TinyModelJob
from filterloop.store.cache import Workspace
from filterloop.store.hub import TINY_MODEL, find_model
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage


def starting_model(run: Run) -> Checkpoint:
    if run.config.model == TINY_MODEL:
        return _tiny_model(run)
    with run.display.working_on("finding the model"):
        return find_model(run.config)


@stage("model")
def _tiny_model(run: Run) -> Stage[Checkpoint]:
    python = run.config.train.python

    def compute(workspace: Workspace) -> None:
        job = TinyModelJob(output=workspace.output / "model")
        Worker("Building the model", job, workspace.job("model"), Resources(python), run.launcher).wait()

    libraries = run.placer.interpreter(python).minor_versions("torch", "transformers", "tokenizers")
    inputs = {"questions": timeline.VERSION, "libraries": libraries}
    return Stage(1, inputs, compute, lambda folder: Checkpoint(model=folder / "model"))
