"""The paths that only a GPU takes. They need neither Prefect, MLflow nor a download."""

import sys

import pytest

from devices import NEEDS_A_GPU
from filterloop.launch.local import Resources
from filterloop.launch.placement import Placer
from filterloop.records.checkpoints import TrainFolder, TrainReport
from support import USER_CODE, infer, run_worker, train_job

pytestmark = NEEDS_A_GPU


@pytest.fixture(params=["transformers", "vllm"])
def runtime(request, launcher):
    if request.param == "vllm" and Placer(launcher).interpreter(None).why_vllm_cannot_run("cuda"):
        pytest.skip(f"needs vLLM in {sys.executable}")
    return {"device": "cuda", "dtype": "bfloat16", "engine": request.param}


@pytest.fixture
def gpus(launcher):
    return Placer(launcher).interpreter(None).gpus[:1]


@pytest.mark.parametrize("lora", ["null", "{}"])
def test_training_moves_the_weights_that_are_sampled_from(tiny_model, tmp_path, runtime, gpus, lora):
    settings = "train={steps: 3, learning_rate: 0.02, loss: {kl_weight: 0.001, kl: abs}}"
    reward = f"reward={USER_CODE}/rewards.py:varied"
    job = train_job(tmp_path, tiny_model, reward, settings, f"train.lora={lora}", runtime=runtime)
    *_, last = run_worker(job, tmp_path, Resources(gpus=gpus))
    assert TrainReport.read(TrainFolder(job.output).report_file).shared_prompt
    assert last["kl"] > max(0.05, 3 * last.get("engine_gap", 0))


def test_greedy_rollouts_agree_with_a_cpus(tiny_model, tmp_path, launcher, runtime, gpus):
    on_cpu = infer(tmp_path / "cpu", tiny_model, launcher)
    on_gpu = infer(tmp_path / "gpu", tiny_model, launcher, gpus=gpus, runtime=runtime | {"dtype": "float32"})
    assert on_gpu == on_cpu
