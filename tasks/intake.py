"""Intake: samples with stable ids, in three splits, and the rows that were set aside."""

from pathlib import Path

from filterloop.config.task import GENERATED, HeldOut, Sources
from filterloop.data.generated import generated_version
from filterloop.data.sources import find_files
from filterloop.media.cache import MediaCache
from filterloop.media.models import family_of
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import IntakeJob
from filterloop.records.media import MediaAccess, read_media_files
from filterloop.records.samples import Splits
from filterloop.report.intake import describe_intake
from filterloop.store.cache import Workspace
from filterloop.store.user_code import fingerprint
from filterloop.tasks.keys import media_inputs, reward_inputs
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Data
from filterloop.tasks.workers import run_worker


@stage("intake")
def intake(run: Run, start: Checkpoint) -> Stage[Data]:
    config, data, placement = run.config, run.config.data, run.placer.intake(run.config)
    if family_of(start.model):
        run.placer.require_media_libraries(config)

    new_sources = [source for _, source in data.sources() if source not in run.data_files]
    run.data_files.update(find_files(new_sources, run.home.downloads))

    def digest(source: str) -> object:
        digests = [run.digests.file(file) for file in run.data_files[source]]
        return digests[0] if len(digests) == 1 else digests

    def content(spec: Sources | HeldOut | None) -> object:
        if not isinstance(spec, list):
            return spec
        return [[name, generated_version(name)] if name.startswith(GENERATED) else digest(name) for name in spec]

    def compute(workspace: Workspace) -> None:
        media = MediaAccess(cache=run.home.media_cache)
        job = IntakeJob(
            config=config, tokenizer=start.model, output=workspace.output, media=media, files=run.data_files
        )
        run_worker(run, workspace, "Intake", "intake", job, placement.together())
        report = Splits(workspace.output).report
        counts = {"train": report.train, "validation": sum(report.validation.values()), "test": report.test}
        run.tracking.log_metrics(workspace.mlflow_run, counts | report.left_out)

    def read(folder: Path) -> Data:
        report = Splits(folder).report
        run.record.update(**report.left_out)
        for line in describe_intake(report):
            run.display.say(line)
        return Data(Splits(folder), report, start)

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
        "training_completion_tokens": config.train.max_completion_tokens,
        "reward": reward_inputs(run),
        "libraries": placement.interpreter.minor_versions("transformers", "tokenizers"),
        **media_inputs(run, start.model, placement),
    }
    return Stage(3, inputs, compute, read, lambda folder: _changed_medium(run, Splits(folder)))


def _changed_medium(run: Run, splits: Splits) -> str | None:
    if not splits.media_files.exists():
        return None
    cache, folders = MediaCache(run.home.media_cache), run.config.data.media_folders()
    for (source, location), before in read_media_files(splits.media_files).items():
        run.halt_if_due()
        if (now := cache.digest(file := folders[source] / location)) != before:
            return f"{file} {'is gone' if now is None else 'has changed' if before else 'is there now'}"
    return None
