"""Intake: samples with stable ids, in three splits, and the rows that were set aside."""

from pathlib import Path

from filterloop.config.task import GENERATED, HeldOut, Sources
from filterloop.data import timeline
from filterloop.launch.local import Resources
from filterloop.launch.workers import Worker
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import IntakeJob
from filterloop.records.samples import Splits
from filterloop.report.intake import describe_intake
from filterloop.store.cache import Workspace
from filterloop.store.user_code import fingerprint
from filterloop.tasks.keys import reward_inputs
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Data


@stage("intake")
def intake(run: Run, start: Checkpoint) -> Stage[Data]:
    config, data = run.config, run.config.data

    def content(spec: Sources | HeldOut | None) -> object:
        if not isinstance(spec, list):
            return spec
        return [
            [name, timeline.VERSION] if name.startswith(GENERATED) else run.digests.file(Path(name)) for name in spec
        ]

    def compute(workspace: Workspace) -> None:
        job = IntakeJob(config=config, tokenizer=start.model, output=workspace.output)
        Worker("Intake", job, workspace.job("intake"), Resources(config.train.python), run.launcher).wait(
            on_poll=run.halt_if_due
        )
        report = Splits(workspace.output).report
        counts = {"train": report.train, "validation": sum(report.validation.values()), "test": report.test}
        run.tracking.log_metrics(workspace.mlflow_run, counts | {"set_aside": len(report.set_aside)})

    def read(folder: Path) -> Data:
        report = Splits(folder).report
        run.record.update(set_aside=len(report.set_aside))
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
        "libraries": run.placer.interpreter(config.train.python).minor_versions("transformers", "tokenizers"),
    }
    return Stage(1, inputs, compute, read)
