"""All that differs between kinds of accelerator. A kind's name is its device type in torch."""

from dataclasses import dataclass
from typing import Literal

DeviceType = Literal["cpu", "cuda", "npu"]
DeviceChoice = Literal["auto", DeviceType]


@dataclass(frozen=True)
class Accelerator:
    noun: str
    visibility: str
    """The variable that lists the devices which a process may use."""
    collectives: str
    """torch.distributed's backend."""
    driver_files: tuple[str, ...]
    """A machine that has none of these has no such device."""
    ray_resource: str
    slurm_gres: str
    torch_plugin: str | None = None
    """The module that teaches torch the device type."""
    vllm_plugin: str | None = None


ACCELERATORS: dict[DeviceType, Accelerator] = {
    "cuda": Accelerator(
        "GPU", "CUDA_VISIBLE_DEVICES", "nccl", ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"), "GPU", "gpu"
    ),
    "npu": Accelerator(
        "NPU", "ASCEND_RT_VISIBLE_DEVICES", "hccl", ("/dev/davinci_manager",), "NPU", "npu", "torch_npu", "vllm-ascend"
    ),
}


def collectives_of(device: DeviceType) -> str:
    return ACCELERATORS[device].collectives if device in ACCELERATORS else "gloo"
