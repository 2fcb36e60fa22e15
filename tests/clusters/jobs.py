"""Jobs whose workers only note what they were given, and wait to be told how to end."""

import sys

from filterloop.config.compute import ComputeConfig
from filterloop.launch.placement import Placement
from filterloop.launch.protocol import Resources
from filterloop.launch.workers import Worker
from filterloop.records.jobs import JobFolder, Runtime, TinyModelJob
from shell import wait_for
from support import USER_CODE

PYTHON = str(USER_CODE / "stand_in_worker.sh")


def stage_with(**settings):
    env = {"REAL_PYTHON": sys.executable, "FILTERLOOP_DEVICE_LOCKS": None} | settings.pop("env", {})
    return ComputeConfig(env=env, **settings).of_stage("train")


def placement_on(launcher, workers=1, devices_each=1, **settings):
    survey = launcher.survey(PYTHON, stage := stage_with(**settings))
    each = Resources(PYTHON, device=survey.reserved, devices_each=devices_each, stage=stage)
    runtime = Runtime(device="cpu", dtype="float32", engine="transformers")
    return Placement(runtime, survey.interpreter, {}, survey.nodes, each, workers)


class StandIn(Worker):
    def __init__(self, folder, resources, launcher):
        self.path, self._count = folder, resources.processes
        super().__init__("The job", TinyModelJob(output=folder), JobFolder(folder), resources, launcher)

    def environments(self, attempt=0):
        """Of each rank, once all have begun."""
        files = [self.path / f"env.{rank}.{attempt}" for rank in range(self._count)]
        wait_for(lambda: self.has_finished() or all(file.exists() for file in files))
        return [dict(line.partition("=")[::2] for line in file.read_text().splitlines()) for file in files]

    def finish(self):
        (self.path / "go").touch()
        self.wait()

    def kept(self):
        return len(list(self.path.glob("kept.*")))
