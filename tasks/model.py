"""The starting model: found, downloaded or built."""

from pathlib import Path

from filterloop.config.loading import save_config
from filterloop.config.schema import Config
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import TinyModelJob
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, stage
from filterloop.runtime.workers import run_worker
from filterloop.store.cache import Workspace
from filterloop.store.hub import TINY_MODELS, TINY_VIDEO_MODEL, find_model
from filterloop.toys import clips, timeline


def starting_model(run: Run) -> Checkpoint:
    if run.config.model in TINY_MODELS:
        return tiny_model(run)
    with run.display.working_on("finding the model"):
        start = find_model(run.config, weights=run.config.infer.engine != "openai")
    run.record.update(starting_model=[str(folder) for folder in (start.model, start.adapter) if folder])
    if run.executor.computes and not Path(run.config.model).is_dir():
        # The Hub's folder is named by its commit. With that noted, a resume is not upset by a push to the model.
        save_config(run.config.model_copy(update={"revision": start.folder.name}), run.record.files.config)
    return start


@stage("model", parts=["loop", "evaluation"])
def tiny_model(run: Run) -> Stage[Checkpoint]:
    placement, sees_video = run.placer.intake(run.config), run.config.model == TINY_VIDEO_MODEL

    def compute(workspace: Workspace) -> None:
        job = TinyModelJob(output=workspace.output / "model", sees_video=sees_video, config=run.config)
        run_worker(run, workspace, "Building the model", "model", job, placement.as_one_job())

    libraries = placement.interpreter.minor_versions("torch", "transformers", "tokenizers")
    inputs = {"libraries": libraries} | ({"clips": clips.VERSION} if sees_video else {"questions": timeline.VERSION})
    return Stage(1, inputs, compute, lambda folder: Checkpoint(model=folder / "model"))


def language_model(run: Run, config: Config, *, weights: bool = True) -> Checkpoint:
    if config.model in TINY_MODELS:
        return tiny_model(run.seeing(config))
    with run.display.working_on("finding the model"):
        found = find_model(config, weights=weights)
    folders = (str(folder) for folder in (found.model, found.adapter) if folder)
    # The folders are recorded so that `gc` keeps another run's checkpoint.
    run.record.update(starting_model=[*run.record.summary.starting_model, *folders])
    return found
