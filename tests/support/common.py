"""Helpers that several test files share."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from filterloop.config.loading import load_config
from filterloop.data.formats.samples import to_sample
from filterloop.launch.local.launcher import LocalLauncher
from filterloop.launch.protocol import Resources
from filterloop.launch.workers import Worker
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.chunks import ChunkQueue
from filterloop.records.jobs import InferJob, JobFolder, Runtime, TrainJob
from filterloop.records.rollouts import plan_groups
from filterloop.records.samples import write_pool, write_samples
from filterloop.records.stored import read_table
from filterloop.toys.timeline import timeline_rows

REPOSITORY = Path(__file__).parents[2]
SHARED = REPOSITORY.parent / "shared"
CASES = Path(__file__).parent / "cases"
USER_CODE = Path(__file__).parent / "user_code"


def import_path():
    """For a program that imports tests or their helpers. Other tests leave users' folders on sys.path."""
    return os.pathsep.join(
        path for path in sys.path if Path(path).is_relative_to(REPOSITORY / "tests") or path == str(REPOSITORY / "src")
    )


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


def weights_of(folder):
    return [file.read_bytes() for file in sorted(Path(folder).glob("*.safetensors"))] or pytest.fail("no weights")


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
        "resume_points": folder / "resume",
    }
    return TrainJob(**fields | changes)


def run_worker(job, folder, resources=None, launcher=None):
    """Runs a job in a real worker, and returns the metrics of its steps."""
    events = []
    with closing(LocalLauncher(folder / "links")) as own:
        Worker("The worker", job, JobFolder(folder / "job"), resources or Resources(), launcher or own).wait(
            events.append
        )
    # A step is reported again with its validation.
    return [*{event.done: event.metrics for event in events if event.kind == "progress"}.values()]


def infer(folder, model, launcher, *overrides, python=None, device="cpu", max_tokens=8, **changes):
    """The rollouts that a real worker makes of eight samples, as the config's `score` block plans them."""
    job = infer_job(folder, model, *overrides, **changes)
    queue = ChunkQueue(job.queue)
    queue.open()
    chunks = queue.post(plan_groups(timeline_samples(8), "train", job.config.score, max_tokens, (0,)), chunk_size=3)
    queue.close()
    run_worker(job, folder, Resources(python, device=device), launcher)
    return [row for name in chunks for row in queue.read_result(name).to_pylist()]
