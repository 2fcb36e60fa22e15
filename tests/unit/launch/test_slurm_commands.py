"""The variables that SLURM's commands get. The commands are stand-ins that print them."""

import os
import subprocess

import pytest

from filterloop.errors import BadInput, RetryableError
from filterloop.launch.slurm.commands import ask_slurm, environment_for, nodes_of, outside_our_allocation

CONNECTION = {
    "SLURM_CONF": "/etc/other.conf",
    "SLURM_CONF_SERVER": "127.0.0.1:6817",
    "SLURM_CLUSTERS": "dawn",
    "SLURM_JWT": "made.up.token",
}


@pytest.fixture
def command(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH"))]:
        monkeypatch.delenv(name)
    for name, value in (CONNECTION | {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "3"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def install(name, script="env"):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return name

    return install


def slurms_variables(printed):
    return dict(line.split("=", 1) for line in printed.splitlines() if line.startswith("SLURM"))


@pytest.mark.parametrize("program", ["sbatch", "squeue", "sinfo", "scancel", "scontrol"])
def test_a_command_is_told_where_to_ask_and_nothing_of_our_job(command, program):
    assert slurms_variables(ask_slurm(command(program))) == CONNECTION


def test_so_is_the_sbatch_that_submitit_runs(command):
    with outside_our_allocation(also_without=set()):
        assert slurms_variables(subprocess.check_output([command("sbatch")], text=True)) == CONNECTION
    assert os.environ["SLURM_JOB_ID"] == "7"


def test_a_step_goes_to_the_allocations_cluster_without_the_token(command, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "dawn,dusk")
    monkeypatch.setenv("SLURM_CLUSTER_NAME", "dusk")
    assert environment_for("srun")["SLURM_CLUSTERS"] == environment_for("scontrol")["SLURM_CLUSTERS"] == "dusk"
    assert "SLURM_JWT" not in environment_for("srun")


def test_jobs_are_looked_for_where_sbatch_sends_them(command, monkeypatch):
    monkeypatch.delenv("SLURM_CLUSTERS")
    monkeypatch.setenv("SBATCH_CLUSTERS", "dusk")
    assert slurms_variables(ask_slurm(command("squeue")))["SLURM_CLUSTERS"] == "dusk"


@pytest.mark.parametrize("clusters", ["dawn,dusk", "all"])
def test_several_clusters_are_refused(command, monkeypatch, clusters):
    monkeypatch.setenv("SLURM_CLUSTERS", clusters)
    with pytest.raises(BadInput, match=f"SLURM_CLUSTERS is {clusters}.*Set it to the one"):
        ask_slurm(command("scancel"), "7")


def test_a_line_that_names_the_cluster_is_no_node(command):
    command("sinfo", "echo 'CLUSTER: dawn'; echo 'a|4|main*|gpu:2|infinite|n/a'")
    assert [(node.name, node.devices) for node in nodes_of(None)] == [("a", {"cuda": 2})]


def test_an_error_names_the_token_and_never_shows_it(command):
    with pytest.raises(RetryableError, match=r"(?s)with \[SLURM_JWT\].*has expired") as failure:
        ask_slurm(command("squeue", 'echo "Zero Bytes were transmitted with $SLURM_JWT" >&2; exit 1'))
    assert CONNECTION["SLURM_JWT"] not in str(failure.value)
