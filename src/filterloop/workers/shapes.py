"""The shapes of models, for the orchestrator's memory plan."""

from filterloop.memory.workloads import UnknownShape
from filterloop.models.shapes import read_shape
from filterloop.records.jobs import JobFolder, ShapesJob
from filterloop.records.machines import Shapes


def run(job: ShapesJob, folder: JobFolder) -> None:
    found, failures = {}, {}
    for model in job.models:
        try:
            found[str(model)] = read_shape(model, job.config.trust_remote_code)
        except UnknownShape as error:
            failures[str(model)] = str(error)
    Shapes(found=found, failures=failures).write(job.output)
