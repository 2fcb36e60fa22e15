"""Conversions that several systems need: data sets, trackers, DeepSpeed files and the launchers' flags."""

import re
from pathlib import Path

from filterloop.config.strategies import read_deepspeed_file
from filterloop.errors import BadInput
from filterloop.files import expand_home
from filterloop.launch.hosts import read_hostfile
from filterloop.migration.table import Row, Settings, Values, mapped, needless, unsupported

IN_THE_STORE = "Everything goes to the store, and `filterloop export` copies it out"
OWN_KERNELS = "filterloop chooses its own kernels"
NO_CURRICULUM = (
    "No sample is filtered, as before. To turn the curriculum on, set this to `adaptive`, with `train.order: shuffled`."
)
_TRACKERS = ("tensorboard", "wandb", "mlflow", "all")
_COUNTS = ("num_processes", "nproc_per_node", "num_gpus")
_NODES = ("nnodes", "num_nodes", "num_machines")


def trackers(flag: str) -> Row:
    def convert(values: Values) -> Settings:
        names = [name for name in values[flag] or () if name not in ("console", "none")]
        if any(name not in _TRACKERS for name in names):
            values.refuse(flag, "Curves go only to MLflow, TensorBoard and W&B")
        known = [name for name in names if name in _TRACKERS]
        return {"report_to": known} if known else {}

    return Row("mapped", {flag: list}, "`report_to`. The console and MLflow are always on", convert)


def dataset_sources(values: Values, name: str, subset: str | None, split: str | None, files: list[str]) -> list[str]:
    """Return the sources that `datasets.load_dataset` would read for these arguments."""
    if name in ("json", "csv", "parquet", "arrow") and files:
        return files
    is_local = expand_home(name).exists() or Path(owner := name.partition("/")[0]).is_dir()
    if not is_local and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and owner not in ("data", "dataset", "datasets"):
        values.note(f"There is no folder {name} here, so it is taken for a data set on the Hub.")
        name = f"hf://datasets/{name}"
    if files:
        return [
            file if file.startswith(("/", "~")) or "://" in file else f"{name.rstrip('/')}/{file}" for file in files
        ]
    if expand_home(name).is_file():
        return [name]
    folder = f"{name}/{subset}" if subset and subset != "default" else name
    if split and not re.fullmatch(r"\w+", split):
        raise BadInput("A split must be a plain name, such as train. For a part of it, set data.limit afterwards.")
    return [f"{folder}#{split}" if split else folder]


def deepspeed_settings(values: Values, flag: str) -> Settings:
    """Name the DeepSpeed file if it is here. Otherwise its name must say which strategy it has."""
    if not (name := values[flag]):
        return {}
    if expand_home(name).is_file():
        try:
            read_deepspeed_file(str(expand_home(name)))
        except BadInput as error:
            values.refuse(flag, str(error).removeprefix("compute.deepspeed: ").rstrip("."))
            return {}
        return {"compute.deepspeed": name}
    if not (stage := re.search(r"(?:zero|stage|(?<![a-z])z)_?([0-3])", Path(name).name.lower())):
        values.refuse(flag, "Its file is not here. Set compute.deepspeed to it, or set compute.strategy")
        return {}
    if values.is_given(flag):
        values.note(f"The file of --{flag} is not here, so the strategy follows from its name.")
    return zero_settings(int(stage[1]), offloads="offload" in Path(name).name)


def zero_settings(stage: int, *, offloads: bool) -> Settings:
    if stage < 2:
        return {"compute.strategy": "ddp"}
    offload = {"compute.offload": "all" if stage == 3 else "optimizer"} if offloads else {}
    return {"compute.strategy": f"zero{stage}", **offload}


def process_count(values: Values, assumed: int) -> int:
    """Return the number of training processes, by which a per-device batch size is multiplied."""
    if count := _stated_processes(values):
        return count
    values.note(
        f"The batch sizes are for {assumed} {'process' if assumed == 1 else 'processes'}, since the arguments give no "
        "count. For another, convert again with --num_processes N."
    )
    return assumed


def note_several_nodes(values: Values) -> None:
    values.note("The script runs on several nodes. Set compute.launcher to hostfile, ray or slurm.")


def _stated_processes(values: Values) -> int | None:
    if values["num_processes"]:
        return int(values["num_processes"])
    nodes = next((values[flag] for flag in _NODES if values[flag]), None)
    # torchrun also takes `auto` and `gpu`, which say nothing of the count.
    if each := next((int(values[flag]) for flag in _COUNTS if str(values[flag]).isdecimal()), None):
        return each * (nodes or 1)
    if values["hostfile"] and expand_home(values["hostfile"]).is_file():
        slots = list(read_hostfile(expand_home(values["hostfile"])).values())[:nodes]
        return sum(filter(None, slots)) if all(slots) else None
    return None


@mapped(
    {"num_processes": int, "nproc_per_node": str, "num_gpus": int, **dict.fromkeys(_NODES, int), "hostfile": str},
    "`compute.processes`, `compute.hostfile`. Several nodes without a hostfile need a [launcher](clusters.md)",
)
def _processes(values: Values) -> Settings:
    settings: Settings = {"compute.processes": count} if (count := _stated_processes(values)) else {}
    if values["hostfile"]:
        return settings | {"compute.launcher": "hostfile", "compute.hostfile": values["hostfile"]}
    if any((values[flag] or 1) > 1 for flag in _NODES):
        note_several_nodes(values)
    return settings


LAUNCHER_ROWS = (
    _processes,
    needless(
        "master_addr master_port node_rank machine_rank main_process_ip main_process_port rdzv_* standalone local_rank "
        "multi_gpu",
        "filterloop starts the processes, and they find each other",
    ),
    unsupported("include exclude gpu_ids", "Choose GPUs with CUDA_VISIBLE_DEVICES, and hosts with a hostfile"),
)
