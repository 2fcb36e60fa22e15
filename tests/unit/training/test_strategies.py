"""Every strategy gives the update of one rank."""

import shutil
from contextlib import closing
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from built_models.random_models import random_model
from common import USER_CODE, rows_of, run_worker, timeline_samples, train_job
from devices import NEEDS_A_GPU
from filterloop.errors import BadInput, RetryableError, StageFailed
from filterloop.launch.protocol import Resources
from filterloop.records.checkpoints import Checkpoint, TrainFolder, TrainReport, TrialReport
from filterloop.records.jobs import JobFolder, TrialJob
from filterloop.records.samples import write_samples
from filterloop.training.distributed.units import require_experts_in_one_module
from strategies import (
    NEEDS_DEEPSPEED,
    SHARDED,
    WITH_AUTOS,
    WITH_NUMBERS,
    DeepSpeedLauncher,
    assert_same_update,
    case,
    deepspeed_file,
    each_sharded,
    settings_of,
)

VARIED = f"reward={USER_CODE}/rewards.py:varied"
COMMON = (
    VARIED,
    "train={steps: 2, prompts_per_step: 3, group_size: 4, order: pool, carry: {optimizer: true}}",
    "train={learning_rate: 0.0001, weight_decay: 0.1, betas: [0.8, 0.9], max_grad_norm: 0.05}",
)
# With four samples, the ranks have two groups and one in the first step, and one and none in the second.
WAYS = {
    "kl": ("train={micro_batch_tokens: 60, passes: 2, gradient_checkpointing: true, loss: {kl_weight: 0.1}}",),
    "plain": ("train={micro_batch_tokens: 200, share_prompt: false, max_grad_norm: null}",),
    "lora": ("train={lora: {rank: 3}, gradient_checkpointing: true, loss: {kl_weight: 0.1}}",),
    "idle": (f"reward={USER_CODE}/rewards.py:flat_on_odd_samples", "train.prompts_per_update=1"),
}


class Run:
    def __init__(self, job, folder, launcher, processes=1):
        self.steps = run_worker(
            job, folder, Resources(processes=processes, threads=1, device=job.runtime.device), launcher
        )
        self.output, self.log = TrainFolder(job.output), JobFolder(folder / "job").log.read_text()

    def assert_equals(self, other, tolerance=1e-4):
        last = len(other.steps)
        assert rows_of(self.output.rollouts(last)) == rows_of(other.output.rollouts(last))
        assert_same_update(self.output, other.output, last, tolerance=tolerance)
        for step, expected in zip(self.steps, other.steps, strict=True):
            for name in {"grad_norm", "kl", "loss", "trained_tokens", "skipped_groups"} & expected.keys():
                assert step[name] == pytest.approx(expected[name], rel=10 * tolerance, abs=tolerance / 10), name


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    with closing(DeepSpeedLauncher(tmp_path_factory.mktemp("links"))) as own:
        yield own


@pytest.fixture(scope="module")
def train(tiny_model, launcher, tmp_path_factory):
    def run(*overrides, processes=2, model=tiny_model, **changes):
        folder = tmp_path_factory.mktemp("train")
        return Run(train_job(folder, model, *COMMON, *overrides, samples=4, **changes), folder, launcher, processes)

    return run


@pytest.fixture(scope="module")
def one_rank(train):
    return cache(lambda way: train(*WAYS[way], processes=1))


@pytest.mark.parametrize(
    ("strategy", "way"), [case(strategy, way, slow=way != "kl") for strategy in SHARDED for way in WAYS]
)
def test_two_ranks_give_the_update_of_one(train, one_rank, tmp_path, strategy, way):
    train(*WAYS[way], *settings_of(strategy, tmp_path)).assert_equals(one_rank(way))


FAILING_ON_ONE_RANK = """
import os
from filterloop.models import dense_layers
dense_layers._why_it_differs = lambda *arguments: "one GPU was full" if os.environ["RANK"] == "1" else None
"""


@NEEDS_DEEPSPEED
@pytest.mark.slow
def test_zero2s_ranks_all_do_without_dense_layers_if_one_must(tiny_model, one_rank, tmp_path, monkeypatch):
    expected = one_rank("kl")
    (tmp_path / "sitecustomize.py").write_text(FAILING_ON_ONE_RANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    job = train_job(tmp_path, tiny_model, *COMMON, *WAYS["kl"], "compute.strategy=zero2", samples=4)
    run = Run(job, tmp_path, launcher=None, processes=2)
    run.assert_equals(expected)
    assert run.log.count("because one GPU was full") >= 2


@each_sharded
@pytest.mark.parametrize("processes", [1, 3])
def test_so_do_one_rank_and_three_that_divide_no_weight_evenly(train, one_rank, strategy, processes):
    train(*WAYS["kl"], f"compute.strategy={strategy}", processes=processes).assert_equals(one_rank("kl"))


@pytest.mark.parametrize(
    ("strategy", "offload"),
    [case(strategy, "optimizer", slow=True) for strategy in SHARDED]
    + [case(strategy, "all", slow=True) for strategy in ("zero3", "fsdp2")],
)
def test_offloading_changes_no_update(train, one_rank, strategy, offload):
    train(*WAYS["kl"], f"compute={{strategy: {strategy}, offload: {offload}}}").assert_equals(one_rank("kl"))


@NEEDS_DEEPSPEED
@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "ignored"), [(WITH_AUTOS, ": optimizer."), (WITH_NUMBERS, "gradient_clipping, fp16.")]
)
def test_a_deepspeed_file_changes_no_update_and_is_told_so(train, one_rank, tmp_path, content, ignored):
    run = train(*WAYS["kl"], deepspeed_file(tmp_path, content))
    run.assert_equals(one_rank("kl"))
    assert ignored in run.log


@NEEDS_DEEPSPEED
@pytest.mark.slow
def test_a_key_that_deepspeed_does_not_know_is_bad_input(train, tmp_path):
    with pytest.raises(BadInput, match=r"DeepSpeed refuses zero_optimization\.overlap_com:"):
        train(deepspeed_file(tmp_path, {"zero_optimization": {"stage": 2, "overlap_com": True}}), processes=1)


@NEEDS_DEEPSPEED
@pytest.mark.slow
def test_deepspeed_takes_no_rank_from_mpi_or_slurm(tiny_model, one_rank, tmp_path, monkeypatch):
    for name in ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "SLURM_LOCALID"):
        monkeypatch.setenv(name, "5")
    for name in ("OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS", "PMI_SIZE"):
        monkeypatch.setenv(name, "8")
    job = train_job(tmp_path, tiny_model, *COMMON, *WAYS["kl"], "compute.strategy=zero3", samples=4)
    Run(job, tmp_path, launcher=None).assert_equals(one_rank("kl"))


@pytest.mark.parametrize(
    ("strategy", "family", "way"),
    [case(strategy, "qwen2_5_vl", "{}", slow=strategy != "fsdp2") for strategy in SHARDED]
    + [
        case(strategy, family, way, slow=True)
        for strategy in SHARDED
        for family, way in [("qwen3_vl", "{}"), ("qwen2_vl", "{freeze_vision: true}"), ("smolvlm", "{lora: {}}")]
    ],
)
def test_ranks_may_see_different_numbers_of_pictures_or_none(mixed_media, launcher, tmp_path, strategy, family, way):
    settings = (*COMMON, "train={prompts_per_step: 2, gradient_checkpointing: true, loss: {kl_weight: 0.1}}")
    runs = []
    for processes, compute in ((1, []), (2, settings_of(strategy, tmp_path))):
        (folder := tmp_path / str(processes)).mkdir()
        job = mixed_media(family).train_job(folder, *settings, f"train={way}", *compute)
        runs.append(Run(job, folder, launcher, processes))
    runs[1].assert_equals(runs[0], tolerance=1e-3)


@each_sharded
def test_a_model_with_experts_and_an_output_layer_of_its_own(train, tiny_model, tmp_path, strategy):
    folder, model = shutil.copytree(tiny_model, tmp_path / "model"), random_model("qwen3_moe")
    model.resize_token_embeddings(AutoModelForCausalLM.from_pretrained(tiny_model).config.vocab_size)
    model.save_pretrained(folder)
    assert not model.config.tie_word_embeddings
    expected = train(*WAYS["kl"], model=folder, processes=1)
    train(*WAYS["kl"], *settings_of(strategy, tmp_path), model=folder).assert_equals(expected, tolerance=1e-3)


def test_experts_that_are_modules_of_their_own_are_refused():
    model = random_model("qwen3_moe")
    require_experts_in_one_module(model)
    model.model.layers[1].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(2, 2)])
    with pytest.raises(BadInput, match=r"layers\.1\.mlp\.experts has a module for each expert"):
        require_experts_in_one_module(model)


@each_sharded
@pytest.mark.parametrize("way", ["kl", "lora"])
def test_a_round_carries_on_the_optimizer_and_the_reference_of_another_strategy(
    train, one_rank, tiny_model, tmp_path, strategy, way
):
    first = one_rank(way).output
    weights = {"model": tiny_model, "adapter": first.weights(2)} if way == "lora" else {"model": first.weights(2)}
    start = Checkpoint(**weights, steps=2, optimizer=first.optimizer(2))
    write_samples(tmp_path / "validation", timeline_samples(3, "validation"))
    changes = {"round": 1, "checkpoint": start, "reference": start, "validation": tmp_path / "validation"}
    found, expected = (
        train(*WAYS[way], "train.checkpoint=best", *settings_of(strategy, tmp_path), **changes),
        train(*WAYS[way], "train.checkpoint=best", processes=1, **changes),
    )
    found.assert_equals(expected)
    assert rows_of(found.output.validation(2)) == rows_of(expected.output.validation(2))
    assert sorted(file.name for file in found.output.weights(2).iterdir()) == sorted(
        file.name for file in first.weights(2).iterdir()
    )


@each_sharded
def test_a_tower_that_was_frozen_starts_its_own_count_of_steps(mixed_media, launcher, tmp_path, strategy):
    def run(name, *settings, processes=1, **changes):
        (folder := tmp_path / name).mkdir()
        return Run(
            mixed_media("qwen2_vl").train_job(folder, *COMMON, *settings, **changes), folder, launcher, processes
        )

    first = run("first", "train.freeze_vision=true").output
    start = Checkpoint(model=first.weights(2), optimizer=first.optimizer(2))
    found = run("found", f"compute.strategy={strategy}", processes=2, checkpoint=start)
    found.assert_equals(run("expected", checkpoint=start), tolerance=1e-3)
    assert {int(t) for key, t in load_file(found.output.optimizer(2)).items() if key.endswith("/step")} == {2, 4}


@each_sharded
@pytest.mark.parametrize("lora", ["null", "{}"])
def test_in_bfloat16_the_gradient_is_one_ranks_and_small_updates_are_kept(train, tmp_path, strategy, lora):
    settings = [
        f"train={{steps: 1, learning_rate: 1e-6, micro_batch_tokens: 60, lora: {lora}, loss: {{kl_weight: 0.1}}}}"
    ]
    expected = train(*settings, processes=1, runtime={"dtype": "bfloat16"})
    found = train(*settings, *settings_of(strategy, tmp_path), runtime={"dtype": "bfloat16"})
    assert TrainReport.read(found.output.report_file).shared_prompt
    assert_same_update(found.output, expected.output, 1, tolerance=0.05)
    ours, theirs = (load_file(next(run.output.weights(1).glob("*.safetensors"))) for run in (found, expected))
    # Each moves by at most the rate. Rounding to bfloat16 would move most by far more.
    assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < 3e-6


@each_sharded
def test_in_bfloat16_a_frozen_tower_is_saved_as_it_was(mixed_media, launcher, tmp_path, strategy):
    taken, settings = mixed_media("qwen2_5_vl"), ("train.freeze_vision=true", f"compute.strategy={strategy}")
    job = taken.train_job(tmp_path, *COMMON, *settings, runtime={"dtype": "bfloat16"})
    saved = load_file(Run(job, tmp_path, launcher, processes=2).output.weights(2) / "model.safetensors")
    first = load_file(taken.model / "model.safetensors")
    unchanged = {name for name in first if torch.equal(first[name], saved[name])}
    assert unchanged == {name for name in first if "visual" in name and "merger" not in name}


@each_sharded
def test_a_gradient_that_is_not_finite_fails_the_training(train, tiny_model, tmp_path, strategy):
    broken = shutil.copytree(tiny_model, tmp_path / "reference")
    weights = load_file(broken / "model.safetensors")
    save_file({name: weight * torch.nan for name, weight in weights.items()}, broken / "model.safetensors")
    settings = ("train.loss={kl_weight: 0.1, kl: k2}", f"compute.strategy={strategy}")
    with pytest.raises(StageFailed, match="The gradient is not finite"):
        train(*settings, reference=Checkpoint(model=broken), runtime={"dtype": "bfloat16"})


@each_sharded
def test_a_trial_counts_the_whole_model(tiny_model, launcher, tmp_path, strategy):
    job = train_job(tmp_path, tiny_model, *COMMON, f"compute.strategy={strategy}")
    trial = TrialJob(**{name: getattr(job, name) for name in TrialJob.model_fields if name != "kind"})
    run_worker(trial, tmp_path, Resources(processes=2, threads=1), launcher)
    weights = load_file(tiny_model / "model.safetensors").values()
    assert TrialReport.read(trial.output).trained_bytes == sum(weight.nbytes for weight in weights)


@pytest.mark.parametrize(
    ("strategy", "offload"),
    [case(strategy, offload) for strategy in SHARDED for offload in ("none", "optimizer")]
    + [case(strategy, "all") for strategy in ("zero3", "fsdp2")],
)
@pytest.mark.parametrize("lora", [pytest.param(lora, marks=NEEDS_A_GPU) for lora in ("null", "{}")])
def test_up_to_two_gpus_give_the_gradient_of_one(train, strategy, offload, lora):
    settings = f"train={{steps: 1, lora: {lora}, micro_batch_tokens: 60, loss: {{kl_weight: 0.1}}}}"
    runtime = {"device": "cuda", "dtype": "bfloat16"}
    expected = train(settings, processes=1, runtime=runtime)
    compute = f"compute={{strategy: {strategy}, offload: {offload}}}"
    found = train(settings, compute, processes=min(2, torch.cuda.device_count()), runtime=runtime)
    assert_same_update(found.output, expected.output, 1, tolerance=0.05)


@each_sharded
@pytest.mark.loop
def test_a_whole_loop_keeps_the_samples_that_one_rank_does(cold_shell, smoke, strategy):
    result = cold_shell.run("smoke", f"compute.strategy={strategy}", "compute.processes=2")
    assert result.json["state"] == "completed"
    for name in ("pool", "kept", "dropped", "validation"):
        found, expected = ([each[name] for each in run.json["rounds"]] for run in (result, smoke))
        assert found == expected, name
    assert (
        AutoModelForCausalLM.from_pretrained(result.json["best"]["path"])(torch.tensor([[1]])).logits.isfinite().all()
    )


@pytest.mark.slow
def test_a_rank_waits_no_longer_than_the_collective_timeout(tiny_model, tmp_path, launcher):
    settings = "grading.timeout_seconds=600", "compute.train.collective_timeout_minutes=0.2", "recovery.grace_seconds=2"
    job = train_job(tmp_path, tiny_model, f"reward={USER_CODE}/rewards.py:stalls_on_the_second_rank", *settings)
    with pytest.raises(RetryableError, match=r"12000 ?ms"):
        Run(job, tmp_path, launcher, processes=2)
