"""Whole loops on clusters give what this machine alone gives, whatever befalls them."""

import json
import re
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

from clusters.network import ADDRESSES, Network
from clusters.ray_nodes import VARIABLES, start_ray
from clusters.slurm import Slurm
from clusters.ssh import start_ssh, start_sshd
from common import USER_CODE, rows_of, weights_of
from filterloop.launch.servers.services import Address, prefect_environment, start_prefect
from shell import Shell, are_gone, prefect_states, serving, wait_for

pytestmark = pytest.mark.loop

SHORT = ["baseline.enabled=false", "test.enabled=false", "recovery.retry_seconds=1", "infer.chunk_size=2"]
LONG_ENOUGH = 1500


@pytest.fixture
def network(tmp_path):
    with closing(Network(tmp_path)) as network, network.from_the_head():
        yield network


@pytest.fixture
def shell(network, tmp_path):
    """On the head, with a Prefect server that the nodes reach."""
    address = Address.free(ADDRESSES["head"])
    with start_prefect(tmp_path / "prefect", address, tmp_path / "prefect.log", with_ui=False) as server:
        server.wait_until_healthy(f"{address.url}/api")
        yield Shell(
            tmp_path, prefect_environment(tmp_path / "prefect", f"{address.url}/api"), prefix=network.prefix("head")
        )


def options(*overrides):
    return [part for item in overrides for part in ("--set", item)]


def held_training(gate):
    """The loop's training stops in its third step for as long as the gate is there."""
    reward = {"name": f"{USER_CODE}/rewards.py:held", "options": {"gate": str(gate), "after": 13}}
    settings = [f"reward={json.dumps(reward)}", "grading.timeout_seconds=2000", "recovery.checkpoint_minutes=0"]
    return [*SHORT, *settings, "rounds=1", "compute.device=cpu"]


def close_gate(gate):
    shutil.rmtree(gate, ignore_errors=True)
    gate.mkdir()


def wait_at(gate, run, shell):
    graded = gate / "graded"
    wait_for(lambda: run.poll() is not None or (graded.exists() and len(graded.read_text().split()) > 13), LONG_ENOUGH)
    assert run.poll() is None, shell.output()


def ended(run, shell):
    assert run.wait(LONG_ENOUGH) == 0, shell.output()
    return shell("status", "--json")


def assert_same_as_alone(result, shell, *overrides):
    alone = shell.with_variables(FILTERLOOP_HOME=str(shell.folder / "alone")).run("smoke", *overrides)
    assert not alone.stages("cached")
    assert result.json["state"] == alone.json["state"] == "completed"
    for ours, theirs in zip(result.json["rounds"], alone.json["rounds"], strict=True):
        assert weights_of(ours["path"]) == weights_of(theirs["path"])
        for stage, file in (("infer", "train.parquet"), ("filter", "pool.parquet")):
            made, expected = (rows_of(run.folder(ours["round"], stage) / file) for run in (result, alone))
            assert made == expected != []


def workers_in(folder):
    """On any host: this machine sees the processes of all."""
    commands = {process: " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])}
    return [process for process, command in commands.items() if f"filterloop.workers {folder}" in command]


def assert_cancelled_and_retried(shell, up, cluster, is_idle=lambda: True):
    """A deployment's run, through Prefect and in mid-training."""
    close_gate(gate := shell.folder / "gate")
    shell = shell.with_variables(PREFECT_API_URL=re.search(r"PREFECT_API_URL=(\S+)", shell.output())[1])
    parameters = ["-p", "config=smoke", "-p", f"overrides={json.dumps([*held_training(gate), cluster])}"]
    shell("deployment", "run", "filter-loop/filter-loop", *parameters, program="prefect")
    wait_at(gate, up, shell)
    workers = workers_in(shell.folder)
    assert len(workers) >= 2
    flow_run = shell("status", "--json").json["flow_run"]
    shell("flow-run", "cancel", flow_run, program="prefect")
    wait_for(lambda: prefect_states(shell, flow_run)[0] == "Cancelled")
    wait_for(lambda: are_gone(workers) and is_idle())

    shutil.rmtree(gate)
    shell("flow-run", "retry", flow_run, program="prefect")
    wait_for(lambda: prefect_states(shell, flow_run)[0] in ("Completed", "Failed", "Cancelled"), LONG_ENOUGH)
    assert shell("status", "--json").json["state"] == "completed"
    assert "Training continues after step 2" in shell("logs").stdout


@pytest.mark.slow
def test_a_hostfile_launch_survives_the_loss_of_a_host(network, shell, tmp_path):
    settings, gate = [*held_training(tmp_path / "gate"), "infer.shards=3"], tmp_path / "gate"
    cluster = f"compute={json.dumps(start_ssh(network, slots=(1, 2)))}"
    close_gate(gate)
    run = shell.start("run", "smoke", *options(*settings, cluster, "recovery={retry_seconds: 20, grace_seconds: 5}"))
    wait_at(gate, run, shell)
    network.kill("node-b")
    wait_for(lambda: "Retry 1" in shell.output() or run.poll() is not None, LONG_ENOUGH)
    shutil.rmtree(gate)
    network.add_node("node-b")
    start_sshd(network, "node-b")
    result = ended(run, shell)
    for text in ("training has 1 + 2 processes", "ssh lost gpu-node-b", "Training continues after step 2"):
        assert text in shell.output()
    assert "shard-2: Process" in shell("logs", "--workers").stdout
    assert_same_as_alone(result, shell, *settings, "compute.processes=3")


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
@pytest.mark.slow
def test_a_sharded_model_trains_across_uneven_hosts(network, shell, strategy):
    settings = [*SHORT, "rounds=1", "train.steps=3", "filter.policy=none", f"reward={USER_CODE}/rewards.py:varied"]
    cluster = f"compute={json.dumps(start_ssh(network, slots=(1, 2)))}", f"compute.strategy={strategy}"
    result = shell.run("smoke", *settings, *cluster)
    assert "training has 1 + 2 processes" in result.stderr
    alone = shell.with_variables(FILTERLOOP_HOME=str(shell.folder / "alone")).run("smoke", *settings)
    start, ours, theirs = (
        load_file(Path(folder, "model.safetensors"))
        for folder in (result.folder(None, "model") / "model", *(r.json["rounds"][0]["path"] for r in (result, alone)))
    )
    moved, apart = (sum(abs(theirs[name] - other[name]).sum() for name in theirs) for other in (start, ours))
    assert apart < 1e-3 * moved


@pytest.mark.slow
def test_a_worker_that_fails_on_ray_is_a_failed_task_with_its_cause(network, shell):
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as temporary:
        cluster = f"compute={json.dumps(start_ray(network, temporary))}"
        refused = shell.with_variables(**VARIABLES).run("smoke", cluster, "prompt.max_tokens=1", status=2)
    assert "longer than 1 tokens" in refused.stderr
    assert "model: computed" in refused.stderr
    flow_run = shell("status", "--json").json["flow_run"]
    # The flow, and for each of the two stages its task and its worker's.
    wait_for(lambda: sorted(prefect_states(shell, flow_run)) == ["Completed"] * 2 + ["Failed"] * 3, seconds=30)


@pytest.mark.slow
def test_ray_gives_the_pools_of_a_local_run_with_a_node_killed_during_inference(network, shell, tmp_path):
    settings = [*SHORT, f"infer.engine={USER_CODE}/engines.py:HeldOnOneHost", "train.engine=transformers"]
    hold, shell = tmp_path / "hold", shell.with_variables(**VARIABLES)
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as temporary:
        cluster = [f"compute={json.dumps(start_ray(network, temporary))}", "infer.shards=auto"]
        refused = shell.run("smoke", *cluster, "compute.processes=9", status=2)
        assert "GPUs visible: 8, on 2 nodes with up to 5 each" in refused.stderr
        run = shell.start(
            "run", "smoke", *options(*settings, *cluster, f"per_round.1.compute.infer.env.FILTERLOOP_TEST_HOLD={hold}")
        )
        wait_for(lambda: hold.exists() or run.poll() is not None, LONG_ENOUGH)
        network.kill("node-b")
        result = ended(run, shell)
    assert "training has 3 + 5 processes on cpu, and inference up to 8 shards" in shell.output()
    assert "round 1 infer: Ray lost the task of shard-" in shell.output()
    states = prefect_states(shell, result.json["flow_run"])
    assert "Crashed" in states
    assert not {"Running", "Pending"} & set(states)
    assert_same_as_alone(result, shell, *settings, "compute.processes=8")


@pytest.mark.slow
def test_slurm_training_is_cancelled_found_again_and_requeued(network, shell, tmp_path):
    slurm, gate = Slurm(network), tmp_path / "gate"
    settings, shell = [*held_training(gate), "compute.processes=2"], shell.with_variables(**slurm.variables)
    cluster = "compute={launcher: slurm, train: {sbatch: {nodes: 2, job-name: training}}}"

    close_gate(gate)
    run = shell.start("run", "smoke", *options(*settings, cluster))
    wait_at(gate, run, shell)
    shell("stop")
    assert ended(run, shell).json["state"] == "stopped"
    assert not slurm.jobs(states="pending,running")

    (gate / "graded").write_text("train\n" * 6)
    run = shell.start("resume")
    wait_at(gate, run, shell)
    assert "Training continues after step 2" in shell.output()
    run.kill()
    run.wait()
    [job] = slurm.jobs(states="running")

    run = shell.start("resume")
    wait_for(lambda: "goes on in the job that an earlier run submitted" in shell.output() or run.poll() is not None)
    slurm("scontrol", "requeue", job)
    wait_for(lambda: slurm.jobs()[job] == "PENDING")
    shutil.rmtree(gate)
    slurm.release_requeued(job)
    result = ended(run, shell)
    assert "Training continues after step 3" in shell.output()
    assert "Retry" not in shell.output()
    assert list(slurm.jobs("training").items())[1:] == [(job, "COMPLETED")]
    assert not list(result.folder(0, "train").rglob("*.pkl"))
    assert_same_as_alone(result, shell, *settings)


@pytest.mark.slow
def test_a_trial_and_prefects_cancel_and_retry_reach_slurm(network, tmp_path):
    slurm = Slurm(network)
    shell = Shell(tmp_path, slurm.variables, prefix=network.prefix("head"))
    cluster = "compute={launcher: slurm, processes: 2, train: {sbatch: {nodes: 2, job-name: training}}}"
    shell("check", "smoke", "--trial", *options("compute.device=cpu", cluster))
    assert list(slurm.jobs("training").values()) == ["COMPLETED"]
    with serving(shell) as up:
        assert_cancelled_and_retried(shell, up, cluster, is_idle=lambda: not slurm.jobs(states="pending,running"))


@pytest.mark.slow
def test_a_trial_and_prefects_cancel_and_retry_reach_the_hosts_of_a_hostfile(network, tmp_path):
    shell = Shell(tmp_path, {}, prefix=network.prefix("head"))
    cluster = f"compute={json.dumps(start_ssh(network, slots=(1, 1)))}"
    shell("check", "smoke", "--trial", *options("compute.device=cpu", cluster))
    with serving(shell) as up:
        assert_cancelled_and_retried(shell, up, cluster)


@pytest.mark.slow
def test_a_trial_and_prefects_cancel_and_retry_reach_ray(network, tmp_path):
    shell = Shell(tmp_path, VARIABLES, prefix=network.prefix("head"))
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as temporary,
        serving(shell, "--host", ADDRESSES["head"]) as up,
    ):
        # Each node declares one CPU, so training is on both.
        cluster = f"compute={json.dumps(start_ray(network, temporary) | {'processes': 2})}"
        shell("check", "smoke", "--trial", *options("compute.device=cpu", cluster))
        assert_cancelled_and_retried(shell, up, cluster)


@pytest.mark.slow
def test_slurm_shards_are_found_again_or_stopped(network, shell, tmp_path):
    slurm, hold = Slurm(network), tmp_path / "hold"
    settings = [*SHORT, "rounds=1", "compute.device=cpu", "infer.shards=2", "train.engine=transformers"]
    settings += [f"infer.engine={USER_CODE}/engines.py:HeldOnOneHost"]
    cluster = (
        f"compute={{launcher: slurm, sbatch: {{nodelist: node-a}}, infer: {{env: {{FILTERLOOP_TEST_HOLD: {hold}}}}}}}"
    )
    shell = shell.with_variables(**slurm.variables)

    def kill_once_both_shards_run(run):
        wait_for(lambda: len(slurm.jobs(states="running")) == 2 or run.poll() is not None, LONG_ENOUGH)
        assert run.poll() is None, shell.output()
        run.kill()
        run.wait()

    kill_once_both_shards_run(shell.start("run", "smoke", *options(*settings, cluster)))
    assert "2 of its jobs had not" in shell("stop").stderr
    assert not slurm.jobs(states="pending,running")
    kill_once_both_shards_run(shell.start("resume"))
    submitted = slurm.jobs().keys()
    run = shell.start("resume")
    wait_for(lambda: shell.output().count("goes on in the job") == 2 or run.poll() is not None)
    hold.touch()
    result = ended(run, shell)
    assert slurm.jobs().keys() == submitted
    assert_same_as_alone(result, shell, *settings)


@pytest.mark.slow
def test_a_loop_runs_inside_an_allocation_of_two_nodes(network, shell):
    slurm, settings = Slurm(network), [*SHORT, "rounds=1", "infer.shards=2"]
    inside = shell.with_variables(**slurm.allocate("--nodes=2", "--gpus=8"))
    result = inside.run("smoke", *settings, "compute.launcher=slurm")
    assert "training has 1 + 1 processes" in result.stderr
    assert len(slurm.jobs()) == 1
    assert_same_as_alone(result, shell, *settings, "compute.processes=2")
