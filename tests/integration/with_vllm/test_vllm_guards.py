"""A vLLM that computes something else than transformers fails its stage. These break the real one on purpose."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from built_models.vllm_families import build_family
from common import USER_CODE, infer, run_worker, train_job
from filterloop.errors import StageFailed
from filterloop.launch.protocol import Resources
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.events import EventLog
from filterloop.records.jobs import JobFolder

pytestmark = pytest.mark.vllm

VARIED = f"reward={USER_CODE}/rewards.py:varied"
VLLM = {"engine": "vllm"}


@pytest.fixture(scope="module")
def llama(tiny_model, tmp_path_factory):
    return build_family("Llama", tiny_model, tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("worker", "steps_taken", "cause"),
    [
        ("Transposing", 0, "on a probe with the trainer's weights"),
        ("Skipping", 0, "it ignores 1 of the weights, such as model.layers.1.mlp.down_proj.weight"),
        pytest.param("TransposingLater", 1, "on a probe with the trainer's weights", marks=pytest.mark.slow),
    ],
)
def test_a_broken_copy_fails_training_before_it_is_sampled_from(llama, tmp_path, vllm, worker, steps_taken, cause):
    broken = f"infer.vllm.worker_cls=broken_workers.{worker}"
    job = train_job(tmp_path, llama, VARIED, broken, "train={steps: 2, top_k: 5}", runtime=VLLM)
    with pytest.raises(StageFailed, match=f"this llama model rightly: {cause}.* Set train.engine to transformers"):
        run_worker(job, tmp_path, Resources(vllm.python), vllm.launcher)
    events = EventLog(JobFolder(tmp_path / "job").events).read_new()
    assert sum(event.kind == "progress" for event in events) == steps_taken


def test_a_broken_load_fails_inference_before_its_first_rollout(llama, tmp_path, vllm):
    broken = "infer.vllm.worker_cls=broken_workers.LoadingWrongly"
    with pytest.raises(StageFailed, match=r"this llama model rightly: on a probe.* Set infer\.engine to transformers"):
        infer(tmp_path, llama, vllm.launcher, broken, python=vllm.python, runtime=VLLM)
    assert "Published chunk" not in (tmp_path / "job/worker.log").read_text()


@pytest.mark.slow
def test_top_k_and_top_p_open_a_gap_that_is_no_fault(llama, tmp_path, vllm):
    for name, truncation in (("k", "top_k: 3"), ("p", "top_p: 0.3")):
        (folder := tmp_path / name).mkdir()
        job = train_job(folder, llama, VARIED, f"train={{steps: 1, {truncation}}}", runtime=VLLM)
        [step] = run_worker(job, folder, Resources(vllm.python), vllm.launcher)
        assert step["engine_gap"] > 1


def adapter_on_tied_embeddings(model, folder):
    """It cannot be merged, so vLLM applies it."""
    torch.manual_seed(0)
    settings = LoraConfig(target_modules=["q_proj", "v_proj", "down_proj", "embed_tokens"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return Checkpoint(model=model, adapter=folder)


@pytest.mark.slow
def test_an_adapter_that_cannot_be_merged_is_applied_by_vllm(llama, tmp_path, launcher, vllm):
    adapted = adapter_on_tied_embeddings(llama, tmp_path / "adapter")
    theirs = infer(tmp_path / "vllm", llama, vllm.launcher, python=vllm.python, runtime=VLLM, checkpoint=adapted)
    assert not (tmp_path / "vllm/merged-weights").exists()
    assert infer(tmp_path / "plain", llama, launcher) != theirs
    assert infer(tmp_path / "ours", llama, launcher, checkpoint=adapted) == theirs


@pytest.mark.slow
def test_a_module_of_an_adapter_that_vllm_would_skip_is_an_error(tiny_model, tmp_path, vllm):
    """vLLM 0.32 has this family's layers under a prefix that the adapter lacks."""
    model = build_family("Qwen3.5", tiny_model, tmp_path / "model", tie_word_embeddings=True)
    adapted, runtime = adapter_on_tied_embeddings(model, tmp_path / "adapter"), VLLM | {"dtype": "bfloat16"}
    with pytest.raises(StageFailed, match=r"qwen3_5 model rightly: it would ignore 5 of the adapter's modules"):
        infer(tmp_path, model, vllm.launcher, python=vllm.python, runtime=runtime, checkpoint=adapted)
