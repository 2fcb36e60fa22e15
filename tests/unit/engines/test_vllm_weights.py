"""What is sent to vLLM, and the guards around it, as far as they need no vLLM."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from built_models.random_models import random_model
from built_models.vllm_families import build_family
from common import USER_CODE, config_with, timeline_samples, train_job
from filterloop.engines.vllm.agreement import Disagreement, gap_beyond_truncation
from filterloop.engines.vllm.weights import UnreadWeights
from filterloop.errors import BadInput
from filterloop.kernels.layers.rounding import round_stochastically
from filterloop.launch.vllm_support import require_vllm_support
from filterloop.models import fused_layers
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import Runtime
from filterloop.rollouts.reward_models import grader_for
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.policy import Policy
from filterloop.training.stepper import StepRunner

CPU = torch.device("cpu")


@pytest.mark.parametrize("lora", ["null", "{}"])
@pytest.mark.parametrize("family", ["Llama", "Qwen3-MoE", "Mixtral", "Qwen3.5", "Gemma 3, 4B and up"])
def test_an_untrained_policy_sends_its_checkpoints_text_weights(tiny_model, tmp_path, family, lora):
    model = build_family(family, tiny_model, tmp_path / "model")
    stored = load_file(model / "model.safetensors")
    expected = {name: one for name, one in stored.items() if "vis" not in name and "projector" not in name}
    policy = Policy(train_job(tmp_path, model, f"train.lora={lora}"), CPU)
    torch.testing.assert_close(dict(policy.checkpoint_weights(text_only=True)), expected, rtol=0, atol=0)


def test_an_adapter_on_experts_is_merged_and_the_policy_stays_as_it_was(tiny_model, tmp_path):
    model = build_family("Mixtral", tiny_model, tmp_path / "model")
    policy, tokens = Policy(train_job(tmp_path, model, "train.lora={}"), CPU), torch.tensor([[3, 4, 5]])
    for weight in policy.trained.values():
        weight.data.normal_(0, 0.05)
    before, stored = policy.model(tokens).logits, load_file(model / "model.safetensors")
    sent = dict(policy.checkpoint_weights())
    assert not [name for name in sent if ".experts." in name and torch.equal(sent[name], stored[name])]
    assert torch.equal(policy.model(tokens).logits, before)
    merged = type(policy.model.get_base_model()).from_pretrained(None, config=policy.model.config, state_dict=sent)
    torch.testing.assert_close(merged(tokens).logits, before, atol=1e-4, rtol=1e-4)


def test_a_small_adapter_survives_the_merge_into_bfloat16(tiny_model, tmp_path):
    policy = Policy(train_job(tmp_path, tiny_model, "train.lora={}", runtime={"dtype": "bfloat16"}), CPU)
    torch.manual_seed(0)
    for name, weight in policy.trained.items():
        if "lora_B" in name:
            weight.data.normal_(0, 5e-5)
    sent = dict(policy.checkpoint_weights())
    layers = {name: one for name, one in policy.model.get_base_model().named_modules() if hasattr(one, "base_layer")}
    base = torch.cat([layer.base_layer.weight.flatten() for layer in layers.values()]).float()
    delta = torch.cat([layer.get_delta_weight("default").flatten() for layer in layers.values()]).detach()

    def share_kept(merged):
        return float((merged.float() - base) @ delta / delta.square().sum())

    assert share_kept((base + delta).bfloat16()) < 0.4
    assert share_kept(torch.cat([sent[f"{name}.weight"].flatten() for name in layers])) == pytest.approx(1, abs=0.05)


def test_stochastic_rounding_picks_a_neighbour_without_bias_and_repeats():
    exact = torch.tensor([1 + 2**-9, -1 - 2**-9, 0.5, 0]).repeat(100_000, 1)
    rounded = round_stochastically(exact, seed=1)
    assert [set(column) for column in rounded.T.tolist()] == [{1, 1 + 2**-7}, {-1, -1 - 2**-7}, {0.5}, {0}]
    torch.testing.assert_close(rounded.double().mean(0), exact[0].double(), atol=5e-5, rtol=0)
    assert torch.equal(rounded, round_stochastically(exact, seed=1))


def test_only_weights_whose_values_are_read_count_as_taken():
    stack, target = torch.ones(4, 2, 2), torch.zeros(2, 2)
    with UnreadWeights() as unread:
        weights = dict(unread.watch((name, stack[number] * 1) for number, name in enumerate("abcd")))
        target.copy_(weights["a"].T)
        target.copy_(torch.cat([weights["b"]]).exp())
        weights["c"].narrow(0, 0, 1)
    assert unread.names == {"c", "d"}


@pytest.mark.parametrize(
    ("excess", "top_k", "top_p", "unexplained"),
    [(1, 0, 1, 1), (1, 50, 1, 0), (0.25, 50, 1, 0.75), (1, 0, 0.5, 1 - 0.6931), (0.25, 0, 0.5, 0.75)],
)
def test_truncation_explains_only_what_it_can_add(excess, top_k, top_p, unexplained):
    assert gap_beyond_truncation(1, excess, top_k, top_p) == pytest.approx(unexplained, abs=1e-4)


@pytest.mark.parametrize(("top_k", "reported"), [(0, 0.0), (50, -30.0)])
def test_a_step_whose_rollouts_have_a_gap_fails(tiny_model, tmp_path, top_k, reported):
    job = train_job(tmp_path, tiny_model, f"reward={USER_CODE}/rewards.py:varied", f"train.top_k={top_k}")
    with grader_for(job) as grader:
        stepper = StepRunner(job, Ranks(job.runtime, tmp_path), grader)
        batch = stepper.sample(stepper.requests(timeline_samples(2), 0), 0)
    for group in batch.groups:
        group.trajectories[:] = [replace(one, logprobs=[reported] * len(one.token_ids)) for one in group.trajectories]
    with pytest.raises(Disagreement, match=r"this llama model rightly: .*engine_gap.* Set train\.engine"):
        stepper.learn(batch, 1e-4)


def test_the_fused_rope_reaches_no_other_model(monkeypatch):
    ours, other, fused = random_model("llama"), random_model("llama"), []
    source = sys.modules[type(ours).__module__]
    stock, tokens = source.apply_rotary_pos_emb, torch.tensor([[1, 2]])
    monkeypatch.setattr(fused_layers, "_rope", lambda stock, *inputs: fused.append(True) or stock(*inputs))
    fused_layers._fuse_rope(ours.model.layers[0].self_attn, torch.randn)
    fused.clear()
    found = ours(tokens).logits
    assert fused == [True]
    assert torch.equal(other(tokens).logits, found)
    assert (fused, source.apply_rotary_pos_emb) == ([True], stock)


QUANTIZED = {"quantization_config": {"quant_method": "fp8"}}
HYBRID = {"text_config": {"layer_types": ["linear_attention"]}}


@pytest.mark.parametrize(
    ("model", "adapter", "overrides", "stage", "cause"),
    [
        (QUANTIZED, None, [], "train", "are quantized"),
        (HYBRID, None, [], "train", "no kernel for float32"),
        (HYBRID, None, [], "infer", "no kernel for float32"),
        ({"tie_word_embeddings": True}, None, ["train.lora.modules=[embed_tokens]"], "train", "tied embeddings"),
        ({}, {"modules_to_save": ["lm_head"]}, ["train.lora={}"], "train", "whole layers"),
        ({"num_attention_heads": 14}, None, ["compute.tensor_parallel=4"], "infer", "14 attention heads"),
        (QUANTIZED, {"use_dora": True}, [], "infer", "DoRA"),
        ({"num_experts": 8}, None, ["train.lora={}", "infer.vllm.quantization=fp8"], "infer", "to the experts"),
    ],
)
def test_what_the_config_rules_out_is_refused_by_name(tmp_path, model, adapter, overrides, stage, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "some_family"} | model))
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    start, config = Checkpoint(model=tmp_path, adapter=adapter and tmp_path), config_with(*overrides)
    runtime = Runtime(device="cuda", dtype="float32", engine="vllm")
    with pytest.raises(BadInput, match=f"this some_family model: .*{cause}.* set {stage}.engine to transformers"):
        require_vllm_support(config, runtime, start, trains=stage == "train")
    require_vllm_support(config, runtime.model_copy(update={"engine": "transformers"}), start, trains=stage == "train")
