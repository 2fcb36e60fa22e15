"""Keeping freed memory for the next step on a CPU, as torch does by itself on a GPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _NEVER = -1, -1
_M_MMAP_THRESHOLD, _HIGHEST = -3, 32 << 20


def keep_freed_memory() -> None:
    """Keep freed CPU memory, as torch does on a GPU. Otherwise each step would fault all its pages in again.

    The setting holds for the rest of the process. A user's own tuning of malloc is left alone.
    """
    is_tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_TRIM_THRESHOLD, _NEVER)
        # Setting either stops glibc from raising this one, and every large tensor would be mapped anew.
        set_option(_M_MMAP_THRESHOLD, _HIGHEST)
