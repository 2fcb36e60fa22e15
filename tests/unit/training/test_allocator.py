import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes
from filterloop.training.allocator import keep_freed_memory

heap_end = ctypes.CDLL(None).sbrk
heap_end.restype = ctypes.c_size_t
keep_freed_memory()
before = heap_end(ctypes.c_long(0))
blocks = [bytearray(8 << 20) for _ in range(10)]
del blocks
print(heap_end(ctypes.c_long(0)) - before > 70 << 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    "tuning", [{}, {"MALLOC_TRIM_THRESHOLD_": "131072"}, {"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=131072"}]
)
def test_freed_memory_is_kept_unless_the_user_has_tuned_malloc(tuning):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | tuning, text=True)
    assert printed.split() == [str(not tuning)]
