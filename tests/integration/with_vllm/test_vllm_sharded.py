"""Real vLLM beside a sharded trainer."""

import pytest

from common import USER_CODE, run_worker, train_job
from filterloop.launch.protocol import Resources
from filterloop.launch.workers import Worker
from filterloop.records.jobs import JobFolder
from shell import wait_for

pytestmark = pytest.mark.vllm

MOVING = (
    "train={steps: 3, prompts_per_step: 4, learning_rate: 0.02, temperature: 0.8, loss: {kl_weight: 0.001, kl: abs}}"
)


def assert_sampled_from_the_updated_weights(steps):
    # With stale weights, vLLM would be as far from the trainer as the trainer is from its first weights.
    assert min(step["kl"] for step in steps[1:]) > 0.05
    assert max(step["engine_gap"] for step in steps) < 1e-3


@pytest.mark.slow
def test_under_zero3_vllm_samples_from_the_updated_weights_also_after_a_resume(tiny_model, tmp_path, vllm):
    def job(stalls_after):
        options = f"{{log: {tmp_path}/graded, stalls_after: {stalls_after}}}"
        reward = f"reward={{name: '{USER_CODE}/rewards.py:logged', options: {options}}}"
        return train_job(tmp_path, tiny_model, reward, MOVING, "compute.strategy=zero3", runtime={"engine": "vllm"})

    resources, graded = Resources(vllm.python, processes=2, threads=1), tmp_path / "graded"
    graded.touch()
    worker = Worker("Training", job(8), JobFolder(tmp_path / "first"), resources, vllm.launcher)
    try:
        wait_for(lambda: worker.has_finished() or len(graded.read_text().split()) > 8, seconds=600)
    finally:
        worker.cancel()
    steps = run_worker(job("null"), tmp_path, resources, vllm.launcher)
    assert "continues after step 2 of 3" in JobFolder(tmp_path / "job").log.read_text()
    assert_sampled_from_the_updated_weights(steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "lora", "processes"), [("zero3", "{}", 1), ("fsdp2", "{}", 2), ("zero2", "null", 1)]
)
def test_so_it_does_with_adapters_and_other_strategies(tiny_model, tmp_path, vllm, strategy, lora, processes):
    settings = (f"reward={USER_CODE}/rewards.py:varied", MOVING, f"train.lora={lora}", f"compute.strategy={strategy}")
    job = train_job(tmp_path, tiny_model, *settings, runtime={"engine": "vllm"})
    assert_sampled_from_the_updated_weights(
        run_worker(job, tmp_path, Resources(vllm.python, processes, threads=1), vllm.launcher)
    )
