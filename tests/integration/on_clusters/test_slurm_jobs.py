"""What only submitted jobs go through, on a real SLURM."""

import os
import shutil
from contextlib import closing

import pytest

from clusters.jobs import placement_on
from clusters.network import Network
from clusters.slurm import Slurm
from common import config_with
from filterloop.errors import BadInput, StageFailed
from filterloop.launch.launchers import cancel_left_jobs
from filterloop.launch.placement import Placer
from filterloop.launch.slurm.jobs import SlurmLauncher
from filterloop.records.jobs import JobFolder
from shell import wait_for


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with closing(Network(tmp_path_factory.mktemp("slurm"))) as network, pytest.MonkeyPatch.context() as patch:
        slurm = Slurm(network)
        patch.setenv("SLURM_CONF", slurm.variables["SLURM_CONF"])
        with network.from_the_head():
            yield slurm


@pytest.fixture
def submit(slurm, stand_in, tmp_path):
    """Gives a running job, and its id."""

    def submit_with(**sbatch):
        launcher = SlurmLauncher(tmp_path)
        job = stand_in(tmp_path / "jobs/train", placement_on(launcher, 2, sbatch=sbatch).as_one_job(), launcher)
        return job, job.environments()[0]["SLURM_JOB_ID"]

    return submit_with


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("compute.processes=9", "GPUs visible: 8, on 2 nodes with up to 5 each"),
        ("compute={processes: 6, train: {sbatch: {nodes: 1}}}", "SLURM refused `sbatch`.*not available"),
        ("compute.infer.sbatch.time=3:00:00", "the partition allows 120 minutes"),
        ("compute.sbatch.partition=mian", "no partition 'mian'"),
        ("compute.intake.sbatch.acount=ours", "unrecognized option '--acount"),
        ("compute.device=npu", "the partition has no NPU"),
    ],
)
def test_what_can_never_run_is_refused_before_anything_is_submitted(slurm, tmp_path, setting, message):
    before = slurm.jobs().keys()
    with pytest.raises(BadInput, match=f"(?s){message}"):
        Placer(tmp_path).require_all_rounds(config_with("compute.launcher=slurm", setting))
    assert slurm.jobs().keys() == before


def test_another_orchestrator_finds_the_job_whatever_its_options(slurm, submit, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "10")
    job, job_id = submit(**{"job-name": "my job", "comment": "it's mine", "time": 90})
    described = slurm("scontrol", "show", "job", job_id)
    for text in ("JobName=my job", "Comment=it's mine", "TimeLimit=01:30:00", "NumNodes=1 "):
        assert text in described
    restarted = SlurmLauncher(tmp_path)
    assert restarted.attach(JobFolder(tmp_path / "jobs/train.2"), None, 10) is None
    assert cancel_left_jobs(tmp_path, restarted, grace_seconds=10) == 1
    assert job.kept() == 2
    assert job_id not in slurm.jobs(states="pending,running")


def test_a_token_for_the_controller_stays_out_of_a_jobs_steps_and_files(submit, tmp_path, monkeypatch):
    """This SLURM takes no tokens, so a wrapper puts one where sbatch would have: in the job's environment."""
    (wrapper := tmp_path / "bin/sbatch").parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("sbatch")} --export=ALL,SLURM_JWT="$GIVEN" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(wrapper.parent), prepend=os.pathsep)
    monkeypatch.setenv("GIVEN", "made.up.token")
    job, _ = submit()
    assert "SLURM_JWT" not in job.environments()[0]
    job.finish()


def test_a_job_that_someone_cancels_is_not_submitted_again(slurm, submit):
    job, job_id = submit()
    slurm("scancel", job_id)
    with pytest.raises(StageFailed, match=f"SLURM job {job_id} ended as CANCELLED") as failure:
        job.wait()
    assert type(failure.value) is StageFailed
    assert job.kept() == 2


def test_a_preempted_job_continues(slurm, submit):
    job, job_id = submit()
    slurm("srun", "--partition=urgent", "--nodes=2", "--gpus=8", "--exclusive", "true")
    assert (slurm.jobs()[job_id], job.kept()) == ("PREEMPTED", 2)
    wait_for(lambda: job.environments()[0]["SLURM_JOB_ID"] != job_id or job.has_finished())
    job.finish()


@pytest.mark.parametrize("cause", ["scontrol requeue", pytest.param("scancel --signal=USR2", id="time limit")])
def test_a_requeued_job_keeps_its_progress_and_its_ranks_meet_anew(slurm, submit, cause):
    job, job_id = submit()
    slurm(*cause.split(), job_id)
    slurm.release_requeued(job_id)
    assert job.kept() == 2
    before, after = job.environments()[0], job.environments(attempt=1)[0]
    assert after["SLURM_JOB_ID"] == job_id
    assert after["FILTERLOOP_RENDEZVOUS"] != before["FILTERLOOP_RENDEZVOUS"]
    job.finish()
