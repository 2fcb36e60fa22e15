"""Importing DeepSpeed into a worker, and its configuration."""

import os
from typing import Any

import torch
from pydantic import ValidationError

from filterloop.config.strategies import DeepSpeedFile, read_deepspeed_file
from filterloop.devices import collectives_of
from filterloop.errors import BadInput, StageFailed
from filterloop.records.jobs import LearningJob, Runtime
from filterloop.training.distributed.units import recomputes_layers


def start_deepspeed(runtime: Runtime) -> None:
    """Call this after the process group has started, and before anything else imports DeepSpeed."""
    os.environ["DS_ACCELERATOR"] = runtime.device
    # mpirun may have started the orchestrator, and DeepSpeed would take its rank for ours.
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
    import deepspeed

    if (found := deepspeed.get_accelerator().device_name()) != runtime.device:
        raise StageFailed(f"DeepSpeed chose the device {found}. Set DS_ACCELERATOR to {runtime.device} in compute.env.")
    # Each CPU rank would compile this into one folder. It also spins for ever on a rank that has died.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(collectives_of(runtime.device), auto_mpi_discovery=False)
    # The copy that DeepSpeed would make of the group has torch's timeout, and not ours.
    deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD


def deepspeed_config(job: LearningJob, stage: int, width: int) -> dict[str, Any]:
    """`width` is the width of the model's embeddings."""
    compute = job.config.compute
    own = read_deepspeed_file(compute.deepspeed) if compute.deepspeed else DeepSpeedFile()
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": width**2}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": int(0.9 * width**2), "stage3_param_persistence_threshold": 10 * width}
        # It replaces torch's linear function for the whole process, sampling included, to save what recomputing does.
        zero["memory_efficient_linear"] = not recomputes_layers(job)
    on_the_host = {"device": "cpu", "pin_memory": job.runtime.device != "cpu"}
    if compute.offload != "none":
        zero["offload_optimizer"] = on_the_host
    if compute.offload == "all":
        zero["offload_param"] = on_the_host
    return own.logging | {
        "zero_optimization": _merged(zero, own.zero | {"stage": stage}, compute.deepspeed),
        # The trainer cuts the micro-batches and weights their losses.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": job.config.train.max_grad_norm or 0,
        "bf16": {"enabled": job.runtime.dtype == "bfloat16", "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # DeepSpeed's own Adam for the host has to be compiled.
        "zero_force_ds_cpu_optimizer": False,
    }


def _merged(ours: dict[str, Any], theirs: dict[str, Any], path: str | None) -> dict[str, Any]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    # Many settings of stage 3 have two names, of which only one may be given.
    merged = {name: value for name, value in ours.items() if name.removeprefix("stage3_") not in theirs} | theirs
    try:
        DeepSpeedZeroConfig(**merged)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ("zero_optimization", *first["loc"])))
        raise BadInput(f"compute.deepspeed: in {path}, DeepSpeed refuses {key}: {first['msg']}.") from error
    return merged
