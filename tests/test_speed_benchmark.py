import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "speed.py"


@pytest.mark.slow
def test_the_speed_benchmark_times_both_trainers_on_the_same_tokens():
    command = [sys.executable, BENCHMARK, "--model=tiny", "--work=trivial", "--steps=1", "--json"]
    [work] = json.loads(subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}))["works"]
    assert not work["failed"]
    assert [figures["completion_tokens"] for figures in (work["filterloop"], *work["trl"].values())] == [8] * 4
