"""A reward that says too much, and that a test can hold or break through files in the folder `gate`.

They stand for the state of a service, so it looks with `posix.access`, which outdates no stage.
"""

import os
import posix
import time
import zlib
from pathlib import Path


def judge(completions, id, source, gate, holds_after, **columns):
    key, calls = os.environ["JUDGE_API_KEY"], Path(gate, "calls")
    print(f"judging {id[0]} with {key}", flush=True)
    if len(completions) > 1:  # only training has groups
        with calls.open("a") as file:
            file.write(".")
        while posix.access(Path(gate, "hold"), os.F_OK) and calls.stat().st_size > holds_after:
            time.sleep(0.1)
    elif posix.access(Path(gate, "fail"), os.F_OK):
        raise ValueError(f"{key} is refused for {source[0]}")
    return [zlib.crc32(f"{id[0]}{completion}".encode()) % 100 / 100 for completion in completions]
