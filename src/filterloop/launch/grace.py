"""How long a job that is being ended may take. Training has to write a resume point in that time."""

import math
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from filterloop.config.operation import Grace, RecoveryConfig
from filterloop.config.training import LoraConfig
from filterloop.records.jobs import FitJob, Job, TinyModelJob, TrainJob

LEAST_GRACE_SECONDS = 60.0
# The speed of a shared file system behind a gigabit link. A job that is faster exits sooner.
_BYTES_PER_SECOND = 125e6
# A trained weight and Adam's two moments, in float32.
_BYTES_PER_PARAMETER = 12


def recovery_of(job: Job) -> RecoveryConfig:
    return job.recovery if isinstance(job, TinyModelJob) else job.config.recovery


def grace_seconds_of(job: Job, setting: Grace | None = None) -> float:
    """`setting` replaces the job's own."""
    grace = recovery_of(job).grace_seconds if setting is None else setting
    return LEAST_GRACE_SECONDS + round(resume_point_bytes(job) / _BYTES_PER_SECOND) if grace == "auto" else grace


def resume_point_bytes(job: Job) -> int:
    """From the headers of the weights' files, since the orchestrator cannot build a model. Frozen towers count too."""
    if not isinstance(job, TrainJob | FitJob):
        return 0
    models = [job.checkpoint.model, *([job.checkpoint.critic.model] if job.checkpoint.critic else [])]
    return _BYTES_PER_PARAMETER * sum(_trained_parameters(folder, job.config.train.lora) for folder in models)


def _trained_parameters(folder: Path, lora: LoraConfig | None) -> int:
    shapes: list[list[int]] = []
    for file in folder.glob("*.safetensors"):
        # The worker explains a broken file.
        with suppress(OSError, SafetensorError), safe_open(file, "np") as tensors:
            shapes += [tensors.get_slice(name).get_shape() for name in tensors.keys()]  # noqa: SIM118
    if lora:
        return lora.rank * sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes if len(shape) > 1)
    # A pickled weight takes two bytes at the least.
    return sum(map(math.prod, shapes)) or sum(file.stat().st_size for file in folder.glob("pytorch_model*.bin")) // 2
