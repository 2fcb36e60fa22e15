"""Intake of the supervised examples that PPO mixes in."""

from dataclasses import replace

from filterloop.config.ppo import PTX_FILES
from filterloop.tasks.replies import examples
from filterloop.tasks.run import Run
from filterloop.tasks.stage import Stage, stage
from filterloop.tasks.state import Data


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
