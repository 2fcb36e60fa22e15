"""The worker that builds `generated:tiny`."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("command", ["check", pytest.param("run", marks=pytest.mark.loop)])
def test_building_the_model_heeds_the_recovery_settings(command, cold_shell):
    # Less than the time between two beats, so that any worker stalls.
    settings = ["--set=recovery.stall_minutes=0.001", "--set=recovery.retries=0"]
    failed = cold_shell(command, "smoke", *settings, status=1)
    assert "Building the model made no progress for 0.001 min" in failed.stderr


@pytest.mark.lengthy
def test_saving_a_model_does_not_load_deepspeed(tmp_path):
    script = """
import importlib.util, pathlib, sys
from filterloop.models.tiny import build_tiny_model
build_tiny_model(pathlib.Path.cwd())
print(bool(importlib.util.find_spec("deepspeed")), "deepspeed" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split() == ["True", "False"]
    assert (tmp_path / "model.safetensors").stat().st_size
