"""Train by an outside trainer. Its stage has the outputs of ours, so no other stage knows the difference."""

from collections.abc import Callable
from pathlib import Path

from filterloop.config.outside import filled
from filterloop.curriculum.outside import describe_unheeded, passed_settings
from filterloop.data.source_rows import write_source_rows
from filterloop.records.checkpoints import Checkpoint, TrainFolder
from filterloop.records.events import Event
from filterloop.records.jobs import OutsideJob
from filterloop.records.outside import OutsideFolder
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import read_ids
from filterloop.records.stored import Document
from filterloop.runtime.keys import rollout_inputs
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage
from filterloop.runtime.state import Data, Pool
from filterloop.runtime.workers import start_worker
from filterloop.store.cache import Workspace
from filterloop.store.user_code import command_fingerprint

_CHOICE = "outside.json"
_SEEDS = 2**31


class _Choice(Document):
    """`train.outside.result` is kept out of the key, so that naming another saved model does not train again."""

    result: str | None


def describe_outside_training(
    run: Run,
    data: Data,
    start: Checkpoint,
    pool: Pool,
    ordered_pool: Callable[[Path], Path],
    relay: Callable[[Workspace, Event], None],
) -> Stage[Checkpoint]:
    config, settings, digests = run.config, run.config.train.outside, run.digests
    placement = run.placer.training(config)
    is_original = settings.data == "original"
    assert settings.command
    assert run.round is not None
    values = passed_settings(config) | {
        "processes": placement.processes,
        "round": run.round,
        "seed": derive_seed(config.seed, run.round) % _SEEDS,
        "steps": config.train.steps_in_round(pool.size),
    }

    def compute(workspace: Workspace) -> None:
        if TrainFolder(workspace.output).report_file.exists():
            return  # an earlier attempt ended between training and publishing
        run.stop_if_due()
        if warning := describe_unheeded(config):
            run.display.say(warning)
        _Choice(result=settings.result).write(workspace.output / _CHOICE)
        folder, in_order = OutsideFolder(workspace.folder / "outside"), ordered_pool(workspace.folder)
        job = OutsideJob(
            config=config,
            runtime=placement.runtime,
            checkpoint=start,
            checkpoint_digest=digests.weights(start),
            tokenizer=data.start.model,
            longest_prompt_tokens=data.report.longest_prompt_tokens,
            media=data.splits.media_access(run.home.media_cache),
            samples=data.splits.file("train"),
            pool=in_order,
            data=_original_rows(run, data, in_order, folder) if is_original else None,
            values=values,
            folder=folder.folder,
            output=workspace.output,
        )
        worker = start_worker(run, workspace, "Training", "train", job, placement.as_one_job())
        worker.wait(lambda event: relay(workspace, event), run.stop_if_due)

    def read(folder: Path) -> Checkpoint:
        steps = TrainFolder(folder).report.steps
        return Checkpoint(model=TrainFolder(folder).weights(steps), steps=start.steps + steps)

    def outdated_by(folder: Path) -> str | None:
        return None if _Choice.read(folder / _CHOICE).result == settings.result else "train.outside.result has changed"

    sources = [file for source in config.data.train for file in run.data_files.get(source, [])]
    inputs = rollout_inputs(run, placement, start, data.start.model, trains=True) | {
        "command": command_fingerprint(settings, filled(settings.command, values), digests),
        # Rows hold more than samples do.
        "rows": [digests.file(file) for file in sources] if is_original else None,
        "samples": digests.file(data.splits.file("train")),
        "pool": digests.file(pool.file),
        "order": config.train.order == "easiest-first" and [pool.scores and digests.file(pool.scores)],
        "launch": settings.launch,
    }
    return Stage(2, inputs, compute, read, outdated_by)


def _original_rows(run: Run, data: Data, pool: Path, folder: OutsideFolder) -> Path:
    """An earlier attempt's file is kept, since its job may still be reading it."""
    written = next(folder.data.glob("train.*"), None)
    return written or write_source_rows(
        read_ids(pool), data.splits, run.config.data, run.data_files, folder.data / "train"
    )
