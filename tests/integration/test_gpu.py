"""The paths that only a GPU takes. They need neither Prefect, MLflow nor a download."""

import sys

import pytest

from built_models.vision_models import VISION_FAMILIES
from common import USER_CODE, infer, run_worker, train_job
from devices import NEEDS_A_GPU
from filterloop.config.compute import StageCompute
from filterloop.launch.protocol import Resources
from filterloop.records.checkpoints import TrainFolder, TrainReport
from filterloop.records.jobs import JobFolder

pytestmark = NEEDS_A_GPU

VARIED = f"reward={USER_CODE}/rewards.py:varied"


def assert_no_slower_path(folder):
    log = JobFolder(folder / "job").log.read_text()
    signs = "not replayed", "own copy of the prompt", "backward pass is not used"
    signs += "imports its libraries again", "imports vLLM for itself"
    assert not [words for words in signs if words in log]


@pytest.fixture(params=["transformers", "vllm"])
def runtime(request, launcher):
    if request.param == "vllm" and launcher.survey(None, StageCompute()).interpreter.why_vllm_cannot_run("cuda"):
        pytest.skip(f"needs vLLM in {sys.executable}")
    return {"device": "cuda", "dtype": "bfloat16", "engine": request.param}


@pytest.mark.parametrize("lora", ["null", "{}"])
def test_training_moves_the_weights_that_are_sampled_from(tiny_model, tmp_path, runtime, lora):
    settings = "train={steps: 3, learning_rate: 0.02, loss: {kl_weight: 0.001, kl: abs}}"
    job = train_job(tmp_path, tiny_model, VARIED, settings, f"train.lora={lora}", runtime=runtime)
    *_, last = run_worker(job, tmp_path, Resources(device="cuda"))
    assert TrainReport.read(TrainFolder(job.output).report_file).shared_prompt
    assert last["kl"] > max(0.05, 3 * last.get("engine_gap", 0))
    assert_no_slower_path(tmp_path)


def test_greedy_rollouts_agree_with_a_cpus(tiny_model, tmp_path, launcher, runtime):
    on_cpu = infer(tmp_path / "cpu", tiny_model, launcher)
    on_gpu = infer(tmp_path / "gpu", tiny_model, launcher, device="cuda", runtime=runtime | {"dtype": "float32"})
    assert on_gpu == on_cpu


@pytest.mark.parametrize("way", ["{}", "{freeze_vision: true}", "{lora: {}}"], ids=["all", "frozen", "lora"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_vision_model_trains_on_a_shared_prompt(mixed_media, tmp_path, launcher, family, way):
    settings = "train={steps: 2, learning_rate: 0.003, loss: {kl_weight: 0.001, kl: abs}}"
    runtime = {"device": "cuda", "dtype": "bfloat16"}
    job = mixed_media(family).train_job(tmp_path, VARIED, settings, f"train={way}", runtime=runtime)
    first, second = run_worker(job, tmp_path, Resources(device="cuda"), launcher)
    assert TrainReport.read(TrainFolder(job.output).report_file).shared_prompt
    assert first["kl"] < 0.02 < second["kl"]
    assert_no_slower_path(tmp_path)
