"""Intake: samples with stable ids, in three splits, and the rows that were set aside."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from filterloop.config.schema import Config
from filterloop.config.task import DataConfig, ValidationSet, is_generated
from filterloop.data.generated import generated_version
from filterloop.data.io.sources import find_files
from filterloop.files.hashing import digest_of
from filterloop.media.cache import MediaCache
from filterloop.media.models import family_of
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import Splits
from filterloop.records.jobs import IntakeJob, Replies
from filterloop.records.media import MediaAccess, read_media_files
from filterloop.report.intake import describe_intake
from filterloop.runtime.kept_rounds import ForkedData, forked_data
from filterloop.runtime.keys import rendering_inputs, reward_inputs, tool_inputs
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, stage
from filterloop.runtime.state import Data
from filterloop.runtime.workers import run_worker
from filterloop.store.cache import Workspace
from filterloop.store.tracking.trackers import usable_trackers
from filterloop.store.user_code import fingerprint

T = TypeVar("T")


@stage("intake")
def intake(run: Run, start: Checkpoint) -> Stage[Data]:
    def read(folder: Path) -> Data:
        report = Splits(folder).report
        run.record.update(**report.left_out)
        for line in describe_intake(report):
            run.display.say(line)
        return Data(Splits(folder), report, start)

    forked = forked_data(run) if run.config.data.held_out_sizes() else None
    return describe_reading(run, run.config, start, read, forked=forked)


def describe_reading(
    run: Run,
    config: Config,
    start: Checkpoint,
    read: Callable[[Path], T],
    replies: Replies | None = None,
    forked: ForkedData | None = None,
) -> Stage[T]:
    """Describe the intake of the files in `config.data`. In a fork, `forked` decides which samples may be held out."""
    usable_trackers(config.report_to)  # A run that Prefect starts has not passed the command's checks.
    data, placement = config.data, run.placer.intake(config)
    if family_of(start.model):
        run.placer.require_media_libraries(config)

    new_sources = [source for _, source in data.sources() if source not in run.data_files]
    run.data_files.update(find_files(new_sources, run.home.downloads))

    def digest(source: str) -> object:
        digests = [run.digests.file(file) for file in run.data_files[source]]
        return digests[0] if len(digests) == 1 else digests

    def content(spec: ValidationSet | None) -> object:
        if not isinstance(spec, list):
            return spec
        return [[name, generated_version(name)] if is_generated(name) else digest(name) for name in spec]

    def compute(workspace: Workspace) -> None:
        media = MediaAccess(cache=run.home.media_cache)
        job = IntakeJob(
            config=config,
            tokenizer=start.model,
            output=workspace.output,
            media=media,
            files=run.data_files,
            replies=replies,
            pairs=run.pairs and run.pairs.folder,
            trained=forked.trained if forked else [],
            forked_splits=forked.splits.folder if forked else None,
            resized_sets=forked.resized_sets if forked else [],
        )
        run_worker(run, workspace, "Intake", "intake", job, placement.as_one_job())
        report = Splits(workspace.output).report
        counts = {"train": report.train, "validation": sum(report.validation.values()), "test": report.test}
        run.tracking.log_metrics(workspace.mlflow_run, counts | report.left_out)

    def log_and_read(folder: Path) -> T:
        if run.record.summary.mlflow_run:  # A dry run has none.
            from filterloop.store.tracking.datasets import dataset_inputs

            with run.unless_mlflow_fails():
                run.tracking.log_inputs(run.mlflow_run, dataset_inputs(data, Splits(folder), run.digests))
        return read(folder)

    inputs = {
        "data": {
            "train": content(data.train),
            "validation": [[name, content(spec)] for name, spec in data.validation.items()],
            "test": content(data.test),
            "format": fingerprint(data.format, run.digests),
            **data.keyed(),
        },
        "tokenizer": run.digests.model(start.model),
        "trust_remote_code": config.trust_remote_code,
        "prompt": config.prompt.keyed(),
        "libraries": placement.interpreter.minor_versions("transformers", "tokenizers"),
        **rendering_inputs(run, start.model, placement),
    }
    if replies:
        inputs |= {"replies": replies.model_dump(exclude={"setting"}), "prompt": given_prompt_inputs(config)}
    else:
        inputs |= {"training_completion_tokens": config.train.max_completion_tokens, "reward": reward_inputs(run)}
        inputs |= tool_inputs(run, config)
    if run.pairs and config.align:
        inputs["pairs"] = [run.digests.file(run.pairs.file(split)) for split in ("train", "test")]
        inputs["evaluated prompts"] = None if replies else config.align.evaluated_prompts
    if forked:
        inputs["samples that the kept rounds trained on"] = list(map(run.digests.file, forked.trained))
        # A published folder never changes, so its name stands for its content.
        inputs["splits of the kept rounds"] = digest_of(forked.splits.folder.name)
    return Stage(7, inputs, compute, log_and_read, lambda folder: _changed_medium(run, data, Splits(folder)))


def given_prompt_inputs(config: Config) -> dict[str, object]:
    """Return the prompt settings that matter to a stage which generates nothing."""
    return {
        name: value for name, value in config.prompt.keyed().items() if name not in ("max_completion_tokens", "stop")
    }


def _changed_medium(run: Run, data: DataConfig, splits: Splits) -> str | None:
    if not splits.media_files.exists():
        return None
    cache, folders = MediaCache(run.home.media_cache), data.media_folders()
    for (source, location), before in read_media_files(splits.media_files).items():
        run.stop_if_due()
        if (now := cache.digest(file := folders[source] / location)) != before:
            return f"{file} {'is gone' if now is None else 'has changed' if before else 'is there now'}"
    return None
