"""CUDA starts in a forked process, and heeds its choice of GPUs, only if the parent has never called the driver."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from filterloop.devices import ACCELERATORS

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_MOST_TRIAL_SECONDS = 60


@contextmanager
def leaving_cuda_untouched() -> Iterator[None]:
    """Libraries ask torch whether there is a GPU while they are imported. It then asks NVML, and not the driver."""
    is_ours = _ASK_NVML not in os.environ
    os.environ.setdefault(_ASK_NVML, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_ASK_NVML]


def cuda_starts_after_a_fork() -> bool:
    """Tried in a child, since any version of any library may have called the driver. It takes no GPU memory."""
    if (child := os.fork()) == 0:
        try:
            import torch

            signal.alarm(_MOST_TRIAL_SECONDS)
            visibility = ACCELERATORS["cuda"].visibility
            os.environ[visibility] = os.environ.get(visibility, "0").partition(",")[0]
            torch.cuda.init()
            os._exit(0 if torch.cuda.device_count() == 1 else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
