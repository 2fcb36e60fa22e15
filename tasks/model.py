"""The starting model: found, downloaded or built."""

from pathlib import Path

from filterloop.config.loading import save_config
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
        return tiny_model(run)
    with run.display.working_on("finding the model"):
        start = find_model(run.config)
    run.record.update(starting_model=[str(folder) for folder in (start.model, start.adapter) if folder])
    if not Path(run.config.model).is_dir():
        # The Hub's folder is named by its commit. With that noted, a resume is not upset by a push to the model.
        save_config(run.config.model_copy(update={"revision": start.folder.name}), run.record.files.config)
    return start


@stage("model")
def tiny_model(run: Run) -> Stage[Checkpoint]:
    python = run.config.train.python

    def compute(workspace: Workspace) -> None:
        job = TinyModelJob(output=workspace.output / "model")
        Worker("Building the model", job, workspace.job("model"), Resources(python), run.launcher).wait()

    libraries = run.placer.interpreter(python).minor_versions("torch", "transformers", "tokenizers")
    inputs = {"questions": timeline.VERSION, "libraries": libraries}
    return Stage(1, inputs, compute, lambda folder: Checkpoint(model=folder / "model"))
