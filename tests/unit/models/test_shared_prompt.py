import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from built_models.random_models import random_model
from common import USER_CODE, run_worker, train_job, weights_of
from devices import each_device, on_a_gpu
from filterloop.engines.transformers.sharing_probe import why_prompts_cannot_be_shared
from filterloop.errors import BadInput
from filterloop.kernels.attention.shared_prompt import PackedRow, TwoCalls
from filterloop.models.fused_layers import fuse_layers
from filterloop.models.logprobs import completion_logprobs, prepare_for_logprobs
from filterloop.records.checkpoints import TrainFolder, TrainReport
from filterloop.records.jobs import JobFolder, Runtime
from filterloop.rollouts.groups import Trajectory
from filterloop.rollouts.micro_batches import Example, micro_batches
from plain_logprobs import GROUPS, by_definition, with_checkpointing, with_gradient

CPU = torch.device("cpu")
SHARING = ["llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gpt2"]


@each_device
@pytest.mark.parametrize("way", ["plain", "shared", "checkpointed", "lora"])
@pytest.mark.parametrize("family", SHARING)
def test_log_probabilities_and_gradients_match_the_definition(family, way, device):
    stock, model = random_model(family, device), random_model(family, device)
    prepare_for_logprobs(model, temperature=0.7)
    if way == "lora":
        adapter = {"target_modules": ["c_attn", "q_proj", "k_proj"], "init_lora_weights": False}
        stock, model = (get_peft_model(one, LoraConfig(**adapter)).eval() for one in (stock, model))
        model.load_state_dict(stock.state_dict())
    expected = with_gradient(stock, by_definition(stock, temperature=0.7))
    assert why_prompts_cannot_be_shared(model, 20, device) is None
    if way in ("checkpointed", "lora"):
        with_checkpointing(model)
    found = with_gradient(model, completion_logprobs(model, GROUPS, device, shared=way != "plain"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@on_a_gpu
@pytest.mark.parametrize("family", SHARING)
def test_fused_and_shared_bfloat16_is_about_as_near_the_definition_as_stock_bfloat16(family, device):
    pytest.importorskip("liger_kernel")
    model = random_model(family, device)
    expected = with_gradient(model, by_definition(model, 1))
    half = random_model(family, device).bfloat16()
    stock = with_gradient(half, by_definition(half, 1))
    prepare_for_logprobs(model, 1)
    fuse_layers(model, Runtime(device="cuda", dtype="bfloat16", engine="transformers"))
    with torch.autocast("cuda", torch.bfloat16):
        assert why_prompts_cannot_be_shared(model, 20, device) is None
        with_checkpointing(model)
        logp = completion_logprobs(model, GROUPS, device, shared=True)
    fused = [name for name, module in model.base_model.named_modules() if "forward" in vars(module)]
    fused = [name for name in fused if not hasattr(model.base_model.get_submodule(name), "head_dim")]
    assert len(fused) == {"llama": 7, "qwen2": 7, "qwen3": 11, "qwen3_moe": 9, "gemma3_text": 0, "gpt2": 0}[family]
    for ours, theirs, truth in zip(with_gradient(model, logp), stock, expected, strict=True):
        assert (ours - truth).norm() < 3 * (theirs - truth).norm()


def test_checkpointing_computes_a_layer_again_but_not_its_attention(monkeypatch):
    model, attended, normed, forward = random_model("llama"), [], [], TwoCalls.forward
    prepare_for_logprobs(model, 1)
    with_checkpointing(model)
    monkeypatch.setattr(TwoCalls, "forward", lambda *arguments: attended.append(1) or forward(*arguments))
    for layer in model.model.layers:
        layer.post_attention_layernorm.register_forward_hook(lambda *arguments: normed.append(1))
    completion_logprobs(model, GROUPS, CPU, shared=True).sum().backward()
    assert len(normed) == 2 * len(attended) == 2 * len(model.model.layers)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **kwargs or {})
        self.elements = max([self.elements, *(leaf.numel() for leaf in tree_leaves(made) if torch.is_tensor(leaf))])
        return made


@pytest.mark.lengthy
@each_device
def test_the_prompt_is_computed_once_and_never_copied_masked_or_scored(device):
    model, seen = random_model("llama", device), []
    model.resize_token_embeddings(256, mean_resizing=False)
    prepare_for_logprobs(model, 1)
    model.model.layers[0].register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].shape[:2].numel()))
    with LargestTensor() as largest, torch.autocast(device.type, torch.bfloat16):
        completion_logprobs(model, [([1] * 16000, [[2] * 2] * 8)], device, shared=True).sum().backward()
    assert seen == [15999 + 8 * 2]
    assert largest.elements == seen[0] * model.config.intermediate_size


@each_device
@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
def test_changing_one_completion_moves_no_other(device, half):
    model = random_model("llama", device)
    prepare_for_logprobs(model, 1)
    changed = [(GROUPS[0][0], [[30, 31, 32], *GROUPS[0][1][1:]]), *GROUPS[1:]]
    with torch.autocast(device.type, torch.bfloat16, enabled=half):
        before, after = (completion_logprobs(model, groups, device, shared=True) for groups in (GROUPS, changed))
    assert torch.equal(before[3:], after[3:])
    assert (before[:3] != after[:3]).all()


@pytest.mark.parametrize("family", SHARING)
def test_no_family_lets_one_completion_reach_another(family):
    """Results are not equal to the bit: an expert's rounding depends on how many tokens it is sent."""
    model = random_model(family)
    prepare_for_logprobs(model, 1)
    changed = [(GROUPS[0][0], [[30, 31, 32], *GROUPS[0][1][1:]]), *GROUPS[1:]]
    before, after = (completion_logprobs(model, groups, CPU, shared=True) for groups in (GROUPS, changed))
    torch.testing.assert_close(before[3:], after[3:], atol=2e-6, rtol=0)
    assert (before[:3] != after[:3]).all()


@pytest.mark.parametrize(("family", "reason"), [("mistral", "window is shorter"), ("lfm2", "would influence the next")])
def test_architectures_that_cannot_share_are_noticed_and_stay_right(family, reason):
    model = random_model(family)
    expected = by_definition(model, 1)
    prepare_for_logprobs(model, 1)
    assert reason in why_prompts_cannot_be_shared(model, 20, CPU)
    torch.testing.assert_close(completion_logprobs(model, GROUPS, CPU, shared=False), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("scales_by_place", [True, False], ids=["plain", "shared"])
def test_llama4_whose_base_model_is_not_its_backbone_matches_the_definition(scales_by_place, lora):
    stock, model = (random_model("llama4_text", attn_temperature_tuning=scales_by_place) for _ in range(2))
    prepare_for_logprobs(model, temperature=0.7)
    if lora:
        adapter = {"target_modules": ["q_proj", "k_proj"], "init_lora_weights": False}
        stock, model = (get_peft_model(one, LoraConfig(**adapter)).eval() for one in (stock, model))
        model.load_state_dict(stock.state_dict())
    reason = why_prompts_cannot_be_shared(model, 20, CPU)
    assert reason == ("it scales queries by their place in the row" if scales_by_place else None)
    with_checkpointing(model)
    found = with_gradient(model, completion_logprobs(model, GROUPS, CPU, shared=not reason))
    torch.testing.assert_close(found, with_gradient(stock, by_definition(stock, 0.7)), atol=1e-4, rtol=1e-4)


def test_llama4_is_saved_under_the_names_that_it_had(tmp_path):
    stock, model = random_model("llama4_text"), random_model("llama4_text")
    prepare_for_logprobs(model, 1)
    stock.save_pretrained(tmp_path / "stock")
    model.save_pretrained(tmp_path / "prepared")
    assert weights_of(tmp_path / "prepared") == weights_of(tmp_path / "stock")


def test_a_model_without_a_backbone_is_refused():
    flat = random_model("llama")
    flat.embed_tokens = flat.model.embed_tokens
    del flat.model
    with pytest.raises(BadInput, match="LlamaForCausalLM cannot be trained: it has no backbone"):
        prepare_for_logprobs(flat, 1)


def test_last_bits_that_move_with_a_neighbour_are_no_leak():
    model = random_model("llama")
    prepare_for_logprobs(model, 1)
    model.lm_head.register_forward_hook(lambda head, states, logits: logits + 1e-6 * states[0].detach().mean())
    assert why_prompts_cannot_be_shared(model, 20, CPU) is None


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_published_model_shares_prompts_in_bfloat16(dtype):
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    prepare_for_logprobs(model, 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert why_prompts_cannot_be_shared(model, 20, CPU) is None


def test_the_first_batch_finds_what_the_probe_missed_and_the_log_says_so(tiny_model, tmp_path, launcher):
    """The job understates its prompts, so that the window seems long enough."""
    windowed = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((windowed / "config.json").read_text())
    (windowed / "config.json").write_text(json.dumps(config | {"model_type": "mistral", "sliding_window": 12}))
    job = train_job(tmp_path, windowed, f"reward={USER_CODE}/rewards.py:varied", samples=2, longest_prompt_tokens=1)
    run_worker(job, tmp_path, launcher=launcher)
    assert "once per completion, because on the first batch" in JobFolder(tmp_path / "job").log.read_text()
    assert not TrainReport.read(TrainFolder(job.output).report_file).shared_prompt


@pytest.mark.parametrize("budget", [1, 10, 14, 1000])
def test_micro_batches_keep_to_their_budget_and_lose_nothing(budget):
    examples = [Example(prompt, Trajectory(tokens), 1, 1) for prompt, completions in GROUPS for tokens in completions]
    batches = micro_batches(examples, budget, shared=True)
    assert [example for batch in batches for example in batch.examples] == examples
    for batch in batches:
        assert len(PackedRow(batch.token_groups(), CPU).tokens) <= budget or len(batch.examples) == 1
    assert (len(batches) == 1) == (budget == 1000)


@pytest.mark.parametrize(
    ("groups", "prompt", "completion", "passes"),
    [
        (1, 8192, 20, [8351]),
        (1, 7900, 200, [9499]),
        (1, 8192, 500, [10191] * 2),
        (3, 3000, 200, [4599] * 3),
        (3, 3000, 100, [7598, 3799]),
    ],
)
def test_a_prompt_is_computed_as_seldom_as_the_budget_allows(groups, prompt, completion, passes):
    examples = [Example([group] * prompt, Trajectory([0] * completion), 1, 1) for group in range(groups)]
    batches = micro_batches([example for example in examples for _ in range(8)], 8192, shared=True)
    assert [len(PackedRow(batch.token_groups(), CPU).tokens) for batch in batches] == passes
