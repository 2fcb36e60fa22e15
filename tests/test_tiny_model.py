"""The worker that builds `generated:tiny`."""

import pytest


@pytest.mark.parametrize("command", ["check", pytest.param("run", marks=pytest.mark.loop)])
def test_building_the_model_heeds_the_recovery_settings(command, cold_shell):
    # Less than the time between two beats, so that any worker stalls.
    settings = ["--set=recovery.stall_minutes=0.001", "--set=recovery.retries=0"]
    failed = cold_shell(command, "smoke", *settings, status=1)
    assert "Building the model made no progress for 0.001 min" in failed.stderr
