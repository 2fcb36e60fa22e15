"""Helpers that several test files share."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from filterloop.config.loading import load_config
from filterloop.data.formats import to_sample
from filterloop.data.timeline import timeline_rows
from filterloop.launch.local import LocalLauncher, Resources
from filterloop.launch.workers import Worker
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import InferJob, JobFolder, Runtime, TrainJob
from filterloop.records.samples import write_pool, write_samples
from filterloop.records.stored import read_table

REPOSITORY = Path(__file__).parent.parent
SHARED = REPOSITORY.parent / "shared"
USER_CODE = Path(__file__).parent / "user_code"


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return SHARED / name


def vectors(name, **wanted):
    """The recorded cases of an original system, without those that record one of its faults."""
    cases = json.loads(shared(f"vectors/{name}.json").read_text())["cases"]
    chosen = [case for case in cases if "upstream_fault" not in case and wanted.items() <= case.items()]
    assert chosen
    return chosen


def config_with(*overrides):
    return load_config("smoke", overrides)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def timeline_samples(count, set_name="train"):
    return [to_sample(row, set_name) for row in timeline_rows(count, set_name)]


def rows_of(path):
    return read_table(Path(path)).to_pylist()


def _rollout_job_fields(model, overrides, runtime):
    return {
        "config": config_with(*overrides),
        "runtime": Runtime(**{"device": "cpu", "dtype": "float32", "engine": "transformers"} | (runtime or {})),
        "checkpoint": Checkpoint(model=model),
        "checkpoint_digest": "digest",
        "tokenizer": model,
        "longest_prompt_tokens": 120,
    }


def infer_job(folder, model, *overrides, runtime=None, **changes):
    fields = _rollout_job_fields(model, overrides, runtime) | {"queue": folder / "queue", "shard": 0}
    return InferJob(**fields | changes)


def train_job(folder, model, *overrides, samples=8, runtime=None, **changes):
    pool = timeline_samples(samples)
    write_samples(folder / "train.parquet", pool)
    write_pool(folder / "pool.parquet", [sample.id for sample in pool])
    fields = _rollout_job_fields(model, overrides, runtime) | {
        "round": 0,
        "reference": Checkpoint(model=model),
        "samples": folder / "train.parquet",
        "pool": folder / "pool.parquet",
        "validation": None,
        "output": folder / "output",
    }
    return TrainJob(**fields | changes)


def run_worker(job, folder, resources=None, launcher=None):
    """Runs a job in a real worker, and returns the metrics of its steps."""
    events = []
    with closing(LocalLauncher(folder / "links")) as own:
        Worker("The worker", job, JobFolder(folder / "job"), resources or Resources(), launcher or own).wait(
            events.append
        )
    return [event.metrics for event in events if event.kind == "progress"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


def are_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def listening_addresses(pid):
    """Where a process and its descendants accept connections."""
    found = set()
    for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
        try:
            found |= {link.laddr for link in process.net_connections("inet") if link.status == psutil.CONN_LISTEN}
        except psutil.NoSuchProcess:
            continue
    return found


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def stages(self, state):
        return [(stage["round"], stage["name"]) for stage in self.json["stages"] if stage["state"] == state]

    def folder(self, round_number, name):
        stages = self.json["stages"]
        return Path(next(stage["path"] for stage in stages if (stage["round"], stage["name"]) == (round_number, name)))


@dataclass
class Shell:
    """Runs the command line as a user does, in a folder of its own."""

    folder: Path
    variables: dict
    python: str = sys.executable

    @property
    def environment(self):
        ours = ("FILTERLOOP_HOME", "PREFECT_API_URL", "PREFECT_HOME", "MLFLOW_TRACKING_URI")
        return {name: value for name, value in os.environ.items() if name not in ours} | self.variables

    def command(self, *arguments, program="filterloop"):
        return [str(Path(self.python).with_name(program)), *map(str, arguments)]

    def __call__(self, *arguments, status=0, program="filterloop"):
        command = self.command(*arguments, program=program)
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True, timeout=1800
        )
        assert done.returncode == status, done.stdout + done.stderr
        return Result(done.returncode, done.stdout, done.stderr)

    def run(self, config, *overrides, status=0):
        return self("run", config, "--json", *(part for item in overrides for part in ("--set", item)), status=status)

    def start(self, *arguments):
        """In the background, with its output in output.txt."""
        with (self.folder / "output.txt").open("w") as output:
            command = self.command(*arguments)
            return subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=output, stderr=output)

    def output(self):
        return (self.folder / "output.txt").read_text()
