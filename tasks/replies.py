"""Intake of given replies: preference pairs, and the examples that SFT or PPO's PTX imitates."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from filterloop.config.align_defaults import pairs_data
from filterloop.config.schema import Config
from filterloop.config.task import DataConfig
from filterloop.config.training import PTX_FILES
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import Splits
from filterloop.records.jobs import Replies
from filterloop.report.intake import describe_replies
from filterloop.runtime.run import Run
from filterloop.runtime.stage import Stage, stage
from filterloop.runtime.state import Data
from filterloop.tasks.intake import describe_reading


@stage("preferences")
def preferences(run: Run, start: Checkpoint) -> Stage[Splits]:
    """Take in the preference pairs. The held-out pairs become the test split."""
    return _describe(run, start, pairs_data(run.config), "pairs", "align.preferences")


@stage("examples")
def examples(run: Run, start: Checkpoint, data: DataConfig, setting: str) -> Stage[Splits]:
    """Take in examples to imitate. `setting` is the one in which the user has named their files."""
    return _describe(run, start, data, "examples", setting)


def _describe(
    run: Run, start: Checkpoint, data: DataConfig, kind: Literal["pairs", "examples"], setting: str
) -> Stage[Splits]:
    def read(folder: Path) -> Splits:
        for line in describe_replies(Splits(folder).report, kind):
            run.display.say(line)
        return Splits(folder)

    return describe_reading(
        run, run.config.model_copy(update={"data": data}), start, read, replies_of(run.config, kind, setting)
    )


def replies_of(config: Config, kind: Literal["pairs", "examples"], setting: str) -> Replies:
    return Replies(kind=kind, setting=setting, max_tokens=config.align.max_tokens if config.align else None)


@stage("examples", "ptx")
def with_ptx(run: Run, data: Data) -> Stage[Data]:
    reading = examples.describe(run, data.start, run.config.train.ppo.ptx.as_data(run.config.data), PTX_FILES)
    return Stage(
        reading.version,
        reading.inputs,
        reading.compute,
        lambda folder: replace(data, ptx=reading.read(folder)),
        reading.outdated_by,
    )
