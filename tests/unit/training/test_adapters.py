"""Adapters that reach further than the usual linear layers."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from common import train_job
from filterloop.errors import BadInput
from filterloop.models.loading import with_adapter
from filterloop.records.checkpoints import Checkpoint
from filterloop.training.policy import Policy, ignored_lora_settings

TOKENS = torch.tensor([[3, 4, 5]])
KINDS = {
    "embeddings": {"target_modules": ["q_proj", "embed_tokens"]},
    "output": {"target_modules": ["q_proj", "lm_head"]},
    "whole output": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "whole embeddings": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
}


def save_adapter(model, folder, kind):
    torch.manual_seed(0)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(r=2, **KINDS[kind]))
    for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


def policy_from(model, folder, kind):
    save_adapter(model, folder / "adapter", kind)
    job = train_job(folder, model, "train.lora={}", checkpoint=Checkpoint(model=model, adapter=folder / "adapter"))
    return Policy(job, torch.device("cpu")), job.config.train.lora


@pytest.mark.parametrize("kind", KINDS)
def test_a_merged_model_with_tied_ends_equals_the_adapted_one(tiny_model, tmp_path, kind):
    expected = save_adapter(tiny_model, tmp_path / "adapter", kind)(TOKENS).logits
    merged = with_adapter(AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path / "adapter")
    merged.save_pretrained(tmp_path / "merged")
    for model in (merged, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["embeddings", "whole output"])
def test_what_another_engine_would_get_wrong_is_not_sent(tiny_model, tmp_path, kind):
    policy, _ = policy_from(tiny_model, tmp_path, kind)
    with pytest.raises(BadInput, match="cannot be sent to vLLM"):
        policy.checkpoint_weights()


def test_dora_is_merged_into_the_weights_that_are_sent(tiny_model, tmp_path):
    policy, _ = policy_from(tiny_model, tmp_path, "dora")
    plain = AutoModelForCausalLM.from_pretrained(tiny_model)
    expected = policy.model(TOKENS).logits
    assert not torch.allclose(plain(TOKENS).logits, expected, atol=1e-3)
    plain.load_state_dict(dict(policy.checkpoint_weights()), strict=False)
    torch.testing.assert_close(plain(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_stays_apart_from_bfloat16_weights(tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path, "dora")
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model, dtype="bfloat16"), tmp_path)
    found = with_adapter(AutoModelForCausalLM.from_pretrained(tiny_model, dtype="bfloat16"), tmp_path)
    assert torch.equal(found(TOKENS).logits, expected(TOKENS).logits)
    assert any("lora_A" in name for name, _ in found.named_parameters())


def rename_weights(adapter, old, new):
    weights = load_file(file := adapter / "adapter_model.safetensors")
    save_file({name.replace(old, new): one.clone() for name, one in weights.items()}, file)


def test_an_adapter_from_the_whole_of_a_multimodal_model_fits_its_language_model(tiny_model, tmp_path):
    expected = save_adapter(tiny_model, tmp_path, "dora")(TOKENS).logits
    rename_weights(tmp_path, ".layers.", ".language_model.layers.")
    found = with_adapter(AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path)(TOKENS).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_whose_weights_match_no_layer_is_refused(tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path, "dora")
    rename_weights(tmp_path, ".layers.", ".blocks.")
    with pytest.raises(BadInput, match=r"6 weights of the adapter .* match no layer of LlamaForCausalLM"):
        with_adapter(AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path)


def test_an_adapter_that_has_changed_the_output_layer_is_not_trained_on(tiny_model, tmp_path):
    with pytest.raises(BadInput, match="changes the output layer"):
        policy_from(tiny_model, tmp_path, "output")


def test_settings_without_effect_are_named(tiny_model, tmp_path):
    policy, asked = policy_from(tiny_model, tmp_path, "dora")
    assert ["rank (2)" in line for line in ignored_lora_settings(policy.model, asked)] == [True]
    job = train_job(tmp_path, tiny_model, "train.lora.modules=[q_proj, lm_head]")
    said = ignored_lora_settings(Policy(job, torch.device("cpu")).model, job.config.train.lora)
    assert list(said) == ["The adapter on the output layer is not trained."]
