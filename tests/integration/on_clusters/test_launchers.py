"""Every launcher gives the same ranks, surroundings, logs, failures and cancelling."""

import tempfile
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from clusters.jobs import PYTHON, declare_gpus, placement_on, stage_with, stand_in_for_cuda
from clusters.network import Network
from clusters.ray_nodes import VARIABLES, start_ray
from clusters.slurm import Slurm
from clusters.ssh import start_ssh
from filterloop.config.compute import ComputeConfig
from filterloop.errors import BadInput, StageFailed
from filterloop.launch.launchers import Launchers
from shell import wait_for

TOKEN = "a-secret-for-the-workers"
ALLOCATIONS = {"allocation": "--nodes=2 --gpus=8", "heterogeneous": "--gres=gpu:3 -w node-a : --gres=gpu:5"}


@pytest.fixture(scope="module", params=["local", "forked", "hostfile", "slurm", *ALLOCATIONS, "ray"])
def cluster(request, tmp_path_factory):
    """A launcher with 8 GPUs: on this machine, or 3 on one host and 5 on another."""
    folder, kind = tmp_path_factory.mktemp(request.param), request.param
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("TEST_TOKEN", TOKEN)
        settings = {}
        if kind == "forked":
            stand_in_for_cuda(patch)
        if is_local := kind in ("local", "forked"):
            declare_gpus(patch, "here", {"l": 8})
        else:
            network = stack.enter_context(closing(Network(folder)))
            stack.enter_context(network.from_the_head())
        if kind in ("hostfile", *ALLOCATIONS):
            declare_gpus(patch, "on_nodes", {"a": 3, "b": 5})
        if kind == "hostfile":
            settings = start_ssh(network, slots=(3, 5))
        elif kind == "ray":
            for name, value in VARIABLES.items():
                patch.setenv(name, value)
            settings = start_ray(network, stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        elif not is_local:
            settings, slurm = {"launcher": "slurm"}, Slurm(network)
            patch.setenv("SLURM_CONF", slurm.variables["SLURM_CONF"])
        if kind in ALLOCATIONS:
            for name, value in slurm.allocate(*ALLOCATIONS[kind].split()).items():
                patch.setenv(name, value)
        yield stack.enter_context(closing(Launchers(folder / "links"))).get(ComputeConfig(**settings))


def test_ranks_fill_uneven_nodes_in_the_stages_surroundings(cluster, stand_in, tmp_path):
    surroundings = {"env": {"NCCL_DEBUG": "it's $HOME", "TEST_TOKEN": None}, "setup": ["export SET_UP=$NCCL_DEBUG"]}
    job = stand_in(tmp_path, placement_on(cluster, 8, **surroundings).as_one_job(), cluster)
    ranks = job.environments()
    job.finish()
    per_host = Counter(rank["HOST"] for rank in ranks)
    assert sorted(per_host.values()) in ([8], [3, 5])
    assert [(rank["RANK"], rank["WORLD_SIZE"]) for rank in ranks] == [(str(n), "8") for n in range(8)]
    assert all(int(rank["LOCAL_WORLD_SIZE"]) == per_host[rank["HOST"]] for rank in ranks)
    devices = {(rank["HOST"], rank["CUDA_VISIBLE_DEVICES"].split(",")[int(rank["LOCAL_RANK"])]) for rank in ranks}
    assert len(devices) == 8
    assert {(rank["SET_UP"], rank["TEST_TOKEN"]) for rank in ranks} == {("it's $HOME", TOKEN)}
    [meeting] = {rank["FILTERLOOP_RENDEZVOUS"] for rank in ranks}
    assert meeting.startswith("file:" if len(per_host) == 1 else "tcp:")
    assert ranks[0].get("GLOO_SOCKET_IFNAME") == ("lo" if len(per_host) == 1 else None)
    logs = "".join(log.read_text() for log in tmp_path.glob("worker*.log"))
    assert logs.count("was given [TEST_TOKEN]") == 8
    ours = (file for file in tmp_path.rglob("*") if file.is_file() and not file.name.startswith("env."))
    assert not [file for file in ours if TOKEN.encode() in file.read_bytes()]


def test_a_failure_shows_the_log_of_its_host_and_the_others_keep_their_progress(cluster, stand_in, tmp_path):
    job = stand_in(tmp_path, placement_on(cluster, 6).as_one_job(), cluster)
    job.environments()
    (tmp_path / "fail.5").touch()
    with pytest.raises(StageFailed, match=r"(?s)exited with status 3.*the last words of rank 5"):
        job.wait()
    assert job.kept() == 5


def test_shards_have_devices_of_their_own_and_a_job_with_none_left_waits(cluster, stand_in, tmp_path):
    placement = placement_on(cluster, devices_each=3, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"})
    shards = [stand_in(tmp_path / str(n), one, cluster) for n, one in enumerate(placement.as_separate_jobs(2))]
    given = [shard.environments()[0] for shard in shards]
    assert len({(one["HOST"], name) for one in given for name in one["CUDA_VISIBLE_DEVICES"].split(",")}) == 6
    never, later = (stand_in(tmp_path / name, placement.as_separate_jobs(1)[0], cluster) for name in ("never", "later"))
    wait_for(lambda: never.is_waiting and later.is_waiting)
    never.cancel()
    assert not list(tmp_path.glob("*er/env.*"))
    for shard in shards:
        shard.cancel()
        assert shard.kept() == 1
    later.finish()
    assert not list(tmp_path.glob("never/env.*"))


def test_a_set_up_that_fails_is_named_before_any_job(cluster):
    with pytest.raises(BadInput, match="This set-up command failed: modul load cuda"):
        cluster.survey(PYTHON, stage_with(setup="modul load cuda"))
