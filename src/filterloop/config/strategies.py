"""Which training strategy the settings ask for, and what is taken from a DeepSpeed file of the user's."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from filterloop.config.compute import ComputeConfig
from filterloop.errors import BadInput

StrategyName = Literal["ddp", "zero2", "zero3", "fsdp2"]

_ZERO = "zero_optimization"
_STAGES: dict[str, StrategyName] = {"2": "zero2", "3": "zero3"}
_LOGGING = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "comms_logger", "dump_state")
# These round weights or gradients, delay the update, or divide the weights otherwise than once over all processes.
_UNSUPPORTED = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
    "zeropp_loco_param",
    "zenflow",
    "cpu_offload",
    "cpu_offload_param",
)
_GROUP_SIZES = ("zero_hpz_partition_size", "mics_shard_size")


@dataclass(frozen=True)
class DeepSpeedFile:
    zero: dict[str, Any] = field(default_factory=dict)
    """The file's `zero_optimization` block, without its `auto` values."""
    logging: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    """The file's other keys that are in effect. filterloop's own settings decide the update."""

    def offloads(self, what: Literal["optimizer", "param"]) -> bool:
        return bool(self.zero.get(f"offload_{what}", {}).get("device", "none") != "none")


def strategy_of(compute: ComputeConfig) -> StrategyName:
    """Raise BadInput if the settings contradict each other."""
    strategy: StrategyName = "ddp" if compute.strategy == "auto" else compute.strategy
    if compute.deepspeed:
        file = read_deepspeed_file(compute.deepspeed)
        if "stage" in file.zero:
            strategy = _STAGES[str(file.zero["stage"])]
        _check_agreement(compute, file, strategy)
    if compute.offload != "none" and strategy == "ddp":
        raise BadInput(f"compute.offload is {compute.offload}, which needs compute.strategy zero2, zero3 or fsdp2.")
    if compute.offload == "all" and strategy == "zero2":
        raise BadInput("ZeRO-2 cannot offload weights. Set compute.offload to optimizer, or compute.strategy to zero3.")
    return strategy


def read_deepspeed_file(path: str) -> DeepSpeedFile:
    try:
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise BadInput(f"compute.deepspeed: cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise BadInput(f"compute.deepspeed: {path} is not JSON: {error}.") from error
    if not isinstance(content, dict) or not isinstance(content.get(_ZERO), dict):
        raise BadInput(f"compute.deepspeed: {path} has no {_ZERO} block.")
    given = _without_auto(content)
    zero = given.pop(_ZERO)
    if problem := _why_unsupported(zero):
        raise BadInput(f"compute.deepspeed: in {path}, {_ZERO}.{problem}.")
    logging = {name: given.pop(name) for name in _LOGGING if name in given}
    return DeepSpeedFile(zero, logging, [name for name in given if _says_something(content[name])])


def _without_auto(block: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_auto(value) if isinstance(value, dict) else value
        for name, value in block.items()
        if value not in ("auto", None)
    }


def _says_something(value: object) -> bool:
    return value.get("enabled") not in (False, "auto") if isinstance(value, dict) else bool(value)


def _why_unsupported(zero: dict[str, Any]) -> str | None:
    if "stage" in zero and str(zero["stage"]) not in _STAGES:
        return f"stage is {zero['stage']!r}, and must be 2 or 3"
    for name in ("offload_optimizer", "offload_param"):
        block = zero.get(name, {})
        if not isinstance(block, dict) or block.get("device", "none") not in ("none", "cpu"):
            return f"{name} must be a block whose device is cpu or none"
        if block.get("ratio", 1) != 1 or block.get("super_offload"):
            return f"{name} cannot have a ratio or super_offload"
    if zero.get("compute_grad_norm") is False:
        return "compute_grad_norm cannot be off"
    used = [name for name in _UNSUPPORTED if zero.get(name)]
    used += [name for name in _GROUP_SIZES if zero.get(name, 1) not in (-1, 0, 1)]
    return f"{used[0]} is not supported" if used else None


def _check_agreement(compute: ComputeConfig, file: DeepSpeedFile, strategy: StrategyName) -> None:
    if compute.strategy not in ("auto", strategy):
        raise BadInput(
            f"compute.strategy is {compute.strategy}, but {compute.deepspeed} has ZeRO stage {file.zero['stage']}."
        )
    if strategy not in _STAGES.values():
        raise BadInput(f"{compute.deepspeed} names no ZeRO stage, so compute.strategy must be zero2 or zero3.")
    if strategy == "zero2" and file.offloads("param"):
        raise BadInput(f"{compute.deepspeed} has offload_param, which needs ZeRO stage 3.")
    wanted = (True, compute.offload == "all")
    is_stated = "offload_optimizer" in file.zero or "offload_param" in file.zero
    if compute.offload != "none" and is_stated and (file.offloads("optimizer"), file.offloads("param")) != wanted:
        raise BadInput(f"compute.offload is {compute.offload}, but {compute.deepspeed} says otherwise. Use only one.")
