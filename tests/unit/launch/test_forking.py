"""GPU workers of this machine are forked where that is safe. test_launchers.py holds them to what all launchers do."""

import os
import re
import sys
from contextlib import closing

import pytest

from clusters.jobs import PYTHON, declare_gpus, placement_on, stage_with, stand_in_for_cuda
from common import USER_CODE, infer, infer_job, run_worker, train_job
from filterloop.errors import RetryableError, StageFailed
from filterloop.launch.local.forking import can_be_forked, is_forked_with_vllm
from filterloop.launch.local.launcher import LocalLauncher
from filterloop.launch.protocol import Resources
from filterloop.records.evaluation import Verifying
from filterloop.records.jobs import JobFolder, TinyModelJob
from filterloop.records.machines import Device
from shell import wait_for

VLLM = {"engine": "vllm"}


@pytest.fixture
def one_gpu(tmp_path, monkeypatch):
    # Another test may have imported DeepSpeed into this process, which sets it.
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    declare_gpus(monkeypatch, "here", {"l": 1})
    stand_in_for_cuda(monkeypatch)
    with closing(LocalLauncher(tmp_path / "links")) as launcher:
        yield launcher


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        (Resources(device="cuda"), True),
        (Resources(sys.executable, device="cuda"), True),
        (Resources(PYTHON, device="cuda"), False),
        (Resources("no-such-python", device="cuda"), False),
        (Resources(device="cuda", stage=stage_with(setup=["export CACHE=$LOCAL_RANK"])), False),
        (Resources(device="npu"), False),
        (Resources(PYTHON, stage=stage_with(setup=["true"])), True),
    ],
    ids=["gpu", "named", "wrapped", "missing", "set-up", "npu", "cpu"],
)
def test_which_workers_are_forked(resources, expected):
    assert can_be_forked(resources) == expected


def test_the_real_imports_leave_the_driver_alone_and_a_lost_server_is_replaced(one_gpu, stand_in, tmp_path):
    resources = placement_on(one_gpu).as_one_job()
    first = stand_in(tmp_path / "first", resources, one_gpu)
    [environment] = first.environments()
    assert environment["FORKED"] == "yes"
    assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in environment
    second = stand_in(tmp_path / "second", resources, one_gpu)
    wait_for(lambda: second.is_waiting)
    one_gpu.close()
    first.finish()
    with pytest.raises(RetryableError, match="was killed"):
        second.wait()
    third = stand_in(tmp_path / "third", resources, one_gpu)
    assert third.environments()[0]["FORKED"] == "yes"
    third.finish()


@pytest.mark.parametrize("fault", ["calls the driver", pytest.param("keeps the count", marks=pytest.mark.slow)])
def test_a_library_that_spoils_forking_costs_only_time(one_gpu, tmp_path, fault):
    resources = Resources(device="cuda", stage=stage_with(env={"A_LIBRARY": fault}))
    run_worker(TinyModelJob(output=tmp_path / "model"), tmp_path, resources, one_gpu)
    assert "imports its libraries again" in JobFolder(tmp_path / "job").log.read_text()
    assert (tmp_path / "model" / "config.json").exists()


@pytest.mark.parametrize(
    ("make_job", "engine", "models", "expected"),
    [
        (infer_job, "vllm", [], True),
        (train_job, "vllm", ["H100", "H100"], True),
        (infer_job, "vllm", ["H100", "A100"], False),
        (infer_job, "transformers", ["H100"], False),
        (train_job, "vllm-server", ["H100"], False),
    ],
)
def test_which_workers_are_forked_with_vllm(tmp_path, make_job, engine, models, expected):
    job = make_job(tmp_path, tmp_path, runtime={"engine": engine})
    devices = [Device(name=str(n), identity=str(n), model=model) for n, model in enumerate(models)]
    assert is_forked_with_vllm(job, devices) == expected


def test_a_verifier_is_not_forked_with_vllm(tmp_path):
    job = infer_job(tmp_path, tmp_path, runtime=VLLM).model_copy(update={"task": Verifying.model_construct()})
    assert not is_forked_with_vllm(job, [])


@pytest.fixture
def environment_beside_vllm(one_gpu, stand_in):
    """Of a worker in whose interpreter is a stand-in for vLLM."""

    def run(folder, job, **variables):
        variables["PYTHONPATH"] = str(USER_CODE.parent / "clusters" / "stand_in_libraries")
        worker = stand_in(folder, placement_on(one_gpu, env=variables).as_one_job(), one_gpu, job)
        [environment] = worker.environments()
        worker.finish()
        assert environment["FORKED"] == "yes"
        return environment

    return run


def test_vllm_is_imported_before_the_fork_and_what_its_import_has_set_lasts(environment_beside_vllm, tmp_path):
    def environment(name, job):
        return environment_beside_vllm(tmp_path / name, job, VLLM_ENABLE_V1_MULTIPROCESSING="1")

    for name, make_job in {"infer": infer_job, "train": train_job}.items():
        found = environment(name, make_job(tmp_path, tmp_path, runtime=VLLM))
        assert found["VLLM_WAS_IMPORTED"] == found["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
        assert found["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0"
        assert found["CUDA_VISIBLE_DEVICES"] == "0"
    assert "VLLM_WAS_IMPORTED" not in environment("transformers", infer_job(tmp_path, tmp_path))


def test_on_gpus_of_several_models_vllm_is_left_to_the_worker(environment_beside_vllm, tmp_path, monkeypatch):
    declare_gpus(monkeypatch, "here", {"l": 2}, models=["H100", "A100"])
    job = infer_job(tmp_path, tmp_path, runtime=VLLM)
    assert "VLLM_WAS_IMPORTED" not in environment_beside_vllm(tmp_path, job)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("calls the driver", "CUDA does not start"),
        pytest.param("is broken", "its import failed", marks=pytest.mark.slow),
    ],
)
def test_workers_are_still_forked_if_vllm_cannot_be_imported_first(environment_beside_vllm, tmp_path, fault, cause):
    job = infer_job(tmp_path, tmp_path, runtime=VLLM)
    assert "VLLM_WAS_IMPORTED" not in environment_beside_vllm(tmp_path, job, THIS_VLLM=fault)
    assert f"Each worker imports vLLM for itself, because {cause}" in JobFolder(tmp_path).log.read_text()


@pytest.mark.lengthy
def test_inference_starts_as_in_a_fresh_process_even_if_trl_is_broken(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "trl.py").write_text("import numpy.random, os; os.environ['SET_BY_TRAINING'] = '1'; raise OSError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    told = []
    with closing(LocalLauncher(tmp_path / "links")) as launcher:
        for name in ("first", "second"):
            (folder := tmp_path / name).mkdir()
            with pytest.raises(StageFailed, match="told: ") as raised:
                infer(folder, tiny_model, launcher, runtime={"engine": f"{USER_CODE}/engines.py:Telling"})
            told.append(re.search(r"told: (\d\S+) (\S+) (\S+)", str(raised.value)).groups())
    by_numpy, by_torch, variable = map(set, zip(*told, strict=True))
    assert (len(by_numpy), len(by_torch), variable) == (2, 2, {"None"})
