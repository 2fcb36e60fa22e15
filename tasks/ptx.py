"""Intake of the supervised examples that PPO mixes in."""

from dataclasses import replace

from filterloop.config.loading import every_round
from filterloop.config.ppo import PTX_FILES
from filterloop.config.schema import Config
from filterloop.tasks.replies import examples
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Data


def needs_ptx(config: Config) -> bool:
    return any(settings.train.mixes_in_ptx for settings in every_round(config))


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
