"""What workers do about memory, over a stand-in for the device. Run as a program, this file is one of two ranks."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from built_models.model_configs import MODELS
from common import infer_job, train_job
from filterloop.engines.vllm.arguments import memory_arguments
from filterloop.errors import BadInput, StageFailed
from filterloop.faults import host_memory_advice, is_out_of_memory, memory_advice
from filterloop.launch.slurm.commands import SlurmNode, grace_within_time_limit
from filterloop.launch.workers import grace_seconds_of, resume_point_bytes
from filterloop.memory.workloads import GIB
from filterloop.records.checkpoints import Checkpoint, Critic
from filterloop.records.evaluation import Playing, Verifier
from filterloop.records.events import EventLog
from filterloop.records.jobs import JobFolder, read_job
from filterloop.training.distributed.choice import require_inference_to_fit, with_fitting_strategy
from filterloop.training.distributed.ddp import Ddp
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.policy import Policy
from filterloop.workers.main import run_job
from two_ranks import run_two_ranks

MEDIUM, LARGE = "Qwen/Qwen2.5-3B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
ON_A_GPU = {"device": "cuda", "dtype": "bfloat16", "engine": "vllm"}


def declare_gpu(patch, total=80, ours=0, others=0, major=9):
    """In GiB: `ours` is held by this process's tensors, and `others` by other programs."""
    cuda = SimpleNamespace(
        empty_cache=lambda: None,
        mem_get_info=lambda: (int((total - ours - others - 0.5) * GIB), total * GIB),
        memory_allocated=lambda: int(ours * GIB),
        get_device_properties=lambda device: SimpleNamespace(name="Mine", major=major, total_memory=total * GIB),
    )
    patch.setattr(torch, "get_device_module", lambda device: cuda)


def test_vllm_leaves_room_for_adams_state_that_does_not_exist_yet(tmp_path, model_config, monkeypatch):
    job, weights = train_job(tmp_path, model_config(MEDIUM), runtime=ON_A_GPU), 4 * MODELS[MEDIUM][0] / GIB

    def share(**held):
        declare_gpu(monkeypatch, **held)
        return memory_arguments(job)["gpu_memory_utilization"]

    assert 0.85 * 80 < 80 * share(ours=weights) + 3 * weights < 0.92 * 80
    assert share(ours=3 * weights) == share(ours=weights)
    assert share(ours=weights) - share(ours=weights, others=20) == pytest.approx(0.25, abs=0.015)
    with pytest.raises(StageFailed, match=r"vLLM needs .* End any other program"):
        share(ours=weights, others=40)


def test_a_share_that_is_set_holds(tmp_path, model_config, monkeypatch):
    declare_gpu(monkeypatch)
    settings = "train.vllm_memory_share=0.3", "infer.vllm.gpu_memory_utilization=0.6"
    jobs = [make(tmp_path, model_config(MEDIUM), *settings, runtime=ON_A_GPU) for make in (train_job, infer_job)]
    assert [memory_arguments(job)["gpu_memory_utilization"] for job in jobs] == [0.3, 0.6]
    assert "gpu_memory_utilization" not in jobs[0].config.infer.vllm_in_training


def test_on_a_cpu_vllm_is_told_only_trainings_share(tmp_path):
    assert memory_arguments(infer_job(tmp_path, tmp_path)) == {}
    assert memory_arguments(train_job(tmp_path, tmp_path)) == {"gpu_memory_utilization": 0.3}


def test_a_games_verifier_has_room_beside_vllm(tmp_path, model_config, monkeypatch):
    model, verifier_gib = model_config(LARGE), 2 * (MODELS[LARGE][0] - 152064 * 3584) / GIB
    verifier = Verifier(checkpoint=Checkpoint(model=model))
    task = Playing(python="", clembench=tmp_path, at_once=1, strategy="best-of-n", candidates=4, verifier=verifier)
    job = infer_job(tmp_path, model, runtime=ON_A_GPU, task=task)
    declare_gpu(monkeypatch, ours=verifier_gib)
    assert 0.85 * 80 < 80 * memory_arguments(job)["gpu_memory_utilization"] + verifier_gib < 0.91 * 80
    declare_gpu(monkeypatch, total=24)
    require_inference_to_fit(job.model_copy(update={"task": None}))
    with pytest.raises(BadInput, match=r"Inference cannot fit.*reward model 13\.2"):
        require_inference_to_fit(job)


@pytest.mark.parametrize("make_job", [train_job, infer_job])
@pytest.mark.parametrize(("gpu", "said"), [({"total": 12}, "cannot fit"), ({"major": 7}, "Mine has no bfloat16")])
def test_a_worker_refuses_its_device_before_it_loads_anything(tmp_path, model_config, monkeypatch, make_job, gpu, said):
    declare_gpu(monkeypatch, **gpu)
    monkeypatch.setattr("filterloop.heartbeat.send_to", lambda file: None)
    folder = JobFolder(tmp_path)
    make_job(tmp_path, model_config(LARGE), runtime=ON_A_GPU).write(folder.job)
    assert run_job(folder.job) == 2
    assert said in EventLog(folder.events).read_new()[-1].message


@pytest.mark.parametrize(
    ("kind", "message", "advice"),
    [
        ("train", "No available memory for the cache blocks.", "Raise train.vllm_memory_share"),
        ("infer", "which is larger than the available KV cache memory", "Raise infer.vllm.gpu_memory_utilization"),
        ("trial", "max_num_seqs (256) exceeds available Mamba cache blocks (90).", "lower infer.vllm.max_num_seqs"),
        ("train", "on startup is less than desired GPU memory utilization", "Lower train.vllm_memory_share"),
        ("train", "CUDA Error: out of memory at csrc/cumem_allocator.cpp:62", "Lower train.vllm_memory_share"),
        ("train", "CUDA out of memory. Tried to allocate 2 GiB", "Lower train.micro_batch_tokens"),
        ("fit", "DefaultCPUAllocator: can't allocate memory", "turn compute.offload off"),
    ],
)
def test_the_advice_follows_the_cause(kind, message, advice):
    error = RuntimeError("The engine failed to start")
    error.__cause__ = ValueError(message)
    assert is_out_of_memory(error)
    assert advice in memory_advice(kind, error, on_cpu=False)


def test_a_killed_gpu_worker_is_not_told_to_lower_its_batches():
    assert "micro_batch_tokens" in host_memory_advice("train", on_cpu=True)
    assert "micro_batch_tokens" not in host_memory_advice("train", on_cpu=False)


def write_header(folder, shapes):
    """A sparse file of bfloat16 weights, which takes no room."""
    header, end = {}, 0
    for number, (rows, columns) in enumerate(shapes):
        start, end = end, end + 2 * rows * columns
        header[str(number)] = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def test_the_grace_period_follows_the_resume_point(tmp_path):
    write_header(tmp_path, [(10_000, 10_000)] * 5)
    job = train_job(tmp_path, tmp_path)
    assert (resume_point_bytes(job), grace_seconds_of(job)) == (6e9, 60 + 8 * 6)
    with_critic = job.model_copy(update={"checkpoint": Checkpoint(model=tmp_path, critic=Critic(model=tmp_path))})
    assert grace_seconds_of(with_critic) == 60 + 8 * 12
    assert resume_point_bytes(train_job(tmp_path, tmp_path, "train.lora.rank=8")) == 12 * 8 * 20_000 * 5
    assert grace_seconds_of(infer_job(tmp_path, tmp_path)) == 60
    assert grace_seconds_of(train_job(tmp_path, tmp_path, "recovery.grace_seconds=5")) == 5


@pytest.mark.parametrize(
    ("options", "grace"), [({"time": "24:00:00"}, 860), ({"time": 15}, 300), ({}, 600), ({"time": 2}, 60)]
)
def test_slurms_warning_leaves_a_job_time_to_work(options, grace):
    assert grace_within_time_limit(860, options, [SlurmNode("a", 1, {}, 1440, default_minutes=30)]) == grace


@pytest.fixture(scope="module")
def two_ranks(tiny_model, model_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    train_job(folder, tiny_model).write(folder / "tiny.json")
    train_job(folder, model_config(MEDIUM), runtime=ON_A_GPU).write(folder / "medium.json")
    run_two_ranks(__file__, folder)
    return folder, [json.loads((folder / rank).read_text()) for rank in "01"]


@pytest.mark.lengthy
def test_ranks_with_unequal_gpus_agree_and_the_first_says_so(two_ranks):
    folder, (first, second) = two_ranks
    assert first["equal"] == second["equal"] == "ddp"
    assert first["unequal"] == second["unequal"] != "ddp"
    assert first["vllm"]["max_num_seqs"] == second["vllm"]["max_num_seqs"]
    notices = [event.message for event in EventLog(JobFolder(folder).events).read_new()]
    assert [notice.partition(",")[0] for notice in notices] == [
        f"compute.strategy: auto takes {first[case]}" for case in ("equal", "unequal")
    ]


@pytest.mark.lengthy
def test_ddp_holds_one_copy_of_the_gradients(two_ranks):
    """From before the first pass they lie in DDP's few buckets, and no pass or step makes others."""
    for rank in two_ranks[1]:
        buckets, *later = rank["gradient storages"]
        assert len(buckets) <= 2 < rank["trained tensors"]
        assert sum(buckets.values()) == rank["trained bytes"]
        assert later == [buckets] * 6


@pytest.mark.lengthy
def test_weights_that_some_passes_leave_out_get_their_mean_gradient(two_ranks):
    for rank in two_ranks[1]:
        assert rank["experts' gradients"] == [[1.5, 0.5, 0, 0], [0, 0, 0.5, 1.5]]


class Experts(torch.nn.ModuleList):
    def forward(self, chosen):
        return self[chosen].weight.sum()


def gradients_of_experts(job, ranks):
    """In two updates of two passes, each of which uses one expert."""
    experts, found = Experts(torch.nn.Linear(1, 1, bias=False) for _ in range(4)), []
    strategy = Ddp(job, experts, ranks.device)
    for update in [[(0, 0), (3, 3)], [(1, 0), (3, 2)]][ranks.rank]:
        for place, chosen in enumerate(update):
            with strategy.accumulating(is_last=place == 1):
                strategy.backward(strategy.forward(chosen=chosen))
        found.append([float(expert.weight.grad) for expert in experts])
        strategy.step(1e-4)
    return found


def run_rank(folder):
    tiny, medium = read_job(folder / "tiny.json"), read_job(folder / "medium.json")
    ranks = Ranks(tiny.runtime, folder / "rendezvous")
    policy, storages = Policy(tiny, ranks.device), []

    def note_storages():
        found = [weight.grad.untyped_storage() for weight in policy.trained.values()]
        storages.append({storage.data_ptr(): storage.nbytes() for storage in found})

    note_storages()
    for _ in range(2):
        for is_last in (False, True):
            with policy.training() as model, policy.strategy.accumulating(is_last=is_last):
                policy.strategy.backward(model(input_ids=torch.tensor([[1, 2]])).logits.mean())
            note_storages()
        policy.strategy.step(1e-4)
        note_storages()
    found = {
        "gradient storages": storages,
        "trained tensors": len(policy.trained),
        "trained bytes": policy.trained_bytes,
    }
    found["experts' gradients"] = gradients_of_experts(tiny, ranks)
    for case, sizes in {"equal": (80, 80), "unequal": (80, 48)}.items():
        with pytest.MonkeyPatch.context() as patch:
            declare_gpu(patch, total=sizes[ranks.rank])
            job = with_fitting_strategy(medium, ranks, JobFolder(folder))
            found |= {case: job.config.compute.strategy, "vllm": memory_arguments(job)}
    (folder / str(ranks.rank)).write_text(json.dumps(found))
    ranks.barrier()


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
    os._exit(0)
