"""The memory plan's arithmetic, on shapes that are read from real configs."""

import json
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from built_models.model_configs import MODELS
from common import config_with
from filterloop.memory.cures import cures, why_it_cannot_fit
from filterloop.memory.plan import plan_memory
from filterloop.memory.state import trained_parameters
from filterloop.memory.vllm_budget import vllm_needs
from filterloop.memory.workloads import GIB, Hardware, UnknownShape, Workload
from filterloop.models.shapes import read_shape
from filterloop.records.jobs import Runtime

SMALL, MEDIUM, LARGE = (f"Qwen/Qwen2.5-{size}B-Instruct" for size in ("0.5", "3", "7"))
LENGTHS = ("prompt.max_completion_tokens=512", "train={prompts_per_step: 64, group_size: 8}")
KL = "train.loss.kl_weight=0.1"


@pytest.fixture
def work(model_config):
    def make(name, *settings, gpus=1, gb=80, kind="train", engine="vllm", deepspeed=False, prompt=512, **changes):
        shape = read_shape(model_config(name)) if isinstance(name, str) else name
        runtime, hardware = Runtime(device="cuda", dtype="bfloat16", engine=engine), Hardware(gpus, gb * GIB, deepspeed)
        return Workload(kind, config_with(*LENGTHS, *settings), runtime, hardware, shape, prompt, **changes)

    return make


def shape_of_family(family, folder, **sizes):
    AutoConfig.for_model(family, **sizes).save_pretrained(folder)
    return read_shape(folder)


@pytest.mark.parametrize("name", MODELS)
def test_a_shape_has_the_published_number_of_parameters(model_config, name):
    assert read_shape(model_config(name)).parameters == MODELS[name][0]


@pytest.mark.parametrize("modules", ["all-linear", ["q_proj", "self_attn.v_proj"]])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_adapters_are_counted_as_peft_makes_them(tmp_path, family, modules):
    shape = shape_of_family(family, tmp_path, num_hidden_layers=2)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
        made = get_peft_model(model, LoraConfig(r=16, target_modules=modules)).get_nb_trainable_parameters()[0]
    settings = config_with(f"train.lora.modules={modules}").train
    assert trained_parameters(shape, settings, shape.parameters) == made


def test_a_config_that_cannot_be_built_has_no_shape(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "of-next-year"}))
    with pytest.raises(UnknownShape, match=r"cannot build .* from its config"):
        read_shape(tmp_path)


@pytest.mark.parametrize("validates", ["train.eval_steps=5", "train.checkpoint=best"])
def test_generation_has_room_for_the_larger_of_a_step_and_a_validation(work, validates):
    def decoding(*settings, kind="train"):
        return plan_memory(work(SMALL, *settings, kind=kind, engine="transformers")).phases["generation"]["activations"]

    small, long = "train.prompts_per_step=1", "train.max_completion_tokens=30000"
    assert decoding(small) < decoding(small, validates) == decoding(kind="infer")
    assert decoding(long) == decoding(long, validates) > decoding(kind="infer")


def test_the_plan_is_near_the_peak_of_the_h100(work):
    """docs/results.md has the measurement, which counts torch's tensors and so no overhead."""
    settings = "prompt.max_completion_tokens=20", "train.prompts_per_step=1"
    plan = plan_memory(work(MEDIUM, *settings, engine="transformers", prompt=8192))
    update = plan.phases["update"]
    assert plan.peak / GIB == pytest.approx(47.4, rel=0.15)
    assert (update["weights"] + update["optimizer"]) / GIB == pytest.approx(34.6, rel=0.01)
    assert update["gradients"] / GIB == pytest.approx(11.5, rel=0.01)


@pytest.mark.parametrize(
    ("compute", "state", "reference"),
    [
        ("{strategy: ddp}", 16, 2),
        ("{strategy: zero2}", 2 + 16 / 8, 2),
        ("{strategy: zero2, offload: optimizer}", 2, 2),
        ("{strategy: zero3}", 18 / 8, 2 / 8),
        ("{strategy: fsdp2}", 16 / 8, 2 / 8),
        ("{strategy: fsdp2, offload: optimizer}", 8 / 8, 2 / 8),
    ],
)
def test_bytes_for_each_weight(work, compute, state, reference):
    update = plan_memory(work(LARGE, KL, f"compute={compute}", gpus=8)).phases["update"]
    assert (update["weights"] + update["gradients"] + update["optimizer"]) / MODELS[LARGE][0] == pytest.approx(state)
    assert update["reference"] / MODELS[LARGE][0] == pytest.approx(reference)


def test_lora_and_a_frozen_tower_have_no_state_for_what_they_leave(work):
    def update(*settings):
        return plan_memory(work("Qwen/Qwen2.5-VL-7B-Instruct", KL, *settings, has_media=True)).phases["update"]

    whole, frozen, lora = update(), update("train.freeze_vision=true"), update("train.lora={}")
    # The tower has 676,550,144 parameters, of which 44,574,464 are its merger's.
    assert whole["optimizer"] - frozen["optimizer"] == 8 * (676_550_144 - 44_574_464)
    assert frozen["activations"] < whole["activations"]
    assert (lora["optimizer"], lora["reference"]) == (8 * 40_370_176, 0)


def test_the_critic_and_the_reward_model_take_from_vllms_share(work):
    alone = work(SMALL, "train.algorithm=ppo", gb=24)
    plan = plan_memory(replace(alone, critic=alone.model, reward_models=(alone.model,)))
    generation, count = plan.phases["generation"], MODELS[SMALL][0]
    assert (generation["critic"], generation["reward_model"]) == (12 * count, 2 * count)
    assert plan_memory(alone).vllm.share - plan.vllm.share == pytest.approx(14 * count / (24 * GIB), abs=0.011)


@pytest.mark.parametrize(
    ("name", "deepspeed", "gb", "strategy"),
    [(SMALL, True, 80, "ddp"), (LARGE, True, 80, "zero2"), (LARGE, False, 80, "fsdp2"), (LARGE, True, 48, "fsdp2")],
)
def test_auto_takes_the_fastest_strategy_that_fits(work, name, deepspeed, gb, strategy):
    plan = plan_memory(work(name, KL, gpus=8, gb=gb, deepspeed=deepspeed))
    assert (plan.strategy, plan.fits) == (strategy, True)


def test_auto_stays_ddp_where_nothing_else_can_help(work):
    large = work(LARGE, gpus=8)
    assert plan_memory(replace(large, hardware=Hardware(8))).strategy == "ddp"
    assert plan_memory(replace(large, hardware=Hardware(1, 80 * GIB))).strategy == "ddp"
    assert plan_memory(replace(large, model=large.model.model_copy(update={"can_be_sharded": False}))).strategy == "ddp"


@pytest.mark.parametrize(
    ("name", "settings", "changes", "first"),
    [
        (LARGE, ["compute.strategy=ddp"], {"gpus": 8}, "compute.strategy=auto"),
        (LARGE, ["train.vllm_memory_share=0.1"], {"gpus": 8}, "train.vllm_memory_share=auto"),
        (MEDIUM, ["train.vllm_memory_share=0.9"], {}, "train.vllm_memory_share=auto"),
        (MEDIUM, ["train.gradient_checkpointing=false"], {}, "train.gradient_checkpointing=true"),
        (MEDIUM, ["train.micro_batch_tokens=200000"], {}, "train.micro_batch_tokens=4096"),
        (LARGE, [], {}, "train.lora={}"),
        (LARGE, ["compute.processes=2", KL], {"gpus": 2, "gb": 48}, "train.lora={}"),
        (LARGE, [], {"kind": "infer", "gb": 16}, "compute.tensor_parallel=2"),
        (LARGE, ["infer.vllm.gpu_memory_utilization=0.1"], {"kind": "infer"}, "infer.vllm.gpu_memory_utilization=null"),
        (LARGE, [], {"kind": "infer", "gb": 24, "engine": "transformers", "prompt": 8000}, "infer.batch_size=8"),
    ],
)
def test_each_cure_fits_when_it_is_typed_in(work, name, settings, changes, first):
    refused = work(name, *settings, **changes)
    found = cures(refused)
    assert found[0].overrides == [first]
    assert first in why_it_cannot_fit(plan_memory(refused))
    for cure in found:
        gpus = cure.change.devices or refused.hardware.processes
        assert plan_memory(work(name, *settings, *cure.overrides, **changes | {"gpus": gpus})).fits


def test_a_refusal_names_the_need_and_each_kind_of_cure(work):
    said = why_it_cannot_fit(plan_memory(work(LARGE, kind="sft")))
    assert said.startswith("SFT cannot fit: its update needs")
    lora, offload, more = said.splitlines()[2:]
    assert "--set 'align.sft.lora={}'" in lora
    assert "--set compute.offload=optimizer" in offload
    assert "GPUs" in more
    assert why_it_cannot_fit(plan_memory(work(LARGE, gb=2))).endswith("Use a smaller model, or larger GPUs.")


def test_quantized_weights_fit_where_whole_ones_do_not(work):
    assert not plan_memory(work(LARGE, kind="infer", gb=16)).fits
    assert plan_memory(work(LARGE, "infer.vllm.quantization=fp8", kind="infer", gb=16)).fits


def test_a_hybrid_model_gets_no_more_sequences_than_it_has_state_for(work, tmp_path):
    shape = shape_of_family("qwen3_5", tmp_path)
    # Three layers in four are recurrent, each with 32 heads of 128 x 128 and a convolution over 8,192 channels.
    assert (shape.full_layers, shape.state_size) == (8, 24 * (32 * 128 * 128 + 8192 * 4))
    hybrid = work(shape, kind="infer", gb=32)
    plan = plan_memory(hybrid)
    cache = plan.vllm.share * 32 * GIB - vllm_needs(hybrid).engine
    assert 16 <= plan.vllm.max_num_seqs <= cache / (2 * 4 * shape.state_size) < 256


def test_vllm_gets_no_more_sequences_than_its_batch_has_tokens(work):
    assert plan_memory(work(SMALL, kind="infer")).vllm.max_num_seqs == 1024
    assert plan_memory(work(SMALL, "infer.vllm.max_num_batched_tokens=100", kind="infer")).vllm.max_num_seqs == 100


@pytest.mark.parametrize(("share", "gb"), [(0.92, 22.5), (0.95, 15.6), (0.99, 80)])
def test_a_users_share_in_inference_is_not_refused_for_an_allowance(work, share, gb):
    settings = f"infer.vllm.gpu_memory_utilization={share}", "compute.tensor_parallel=2"
    assert plan_memory(work(SMALL, *settings, gb=gb, kind="infer")).fits
