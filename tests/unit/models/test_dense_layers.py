"""The written-out backward pass against autograd's through transformers' own layers."""

import weakref
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model

from built_models.random_models import random_model
from devices import each_device, run_in_tritons_interpreter
from filterloop.engines.transformers.sharing_probe import why_prompts_cannot_be_shared
from filterloop.kernels.attention.shared_prompt import PackedRow, TwoCalls
from filterloop.kernels.layers.dense_layer import LayerSteps
from filterloop.kernels.layers.onednn_linear import OneDnnSteps
from filterloop.models import dense_layers
from filterloop.models.fused_layers import fuse_layers
from filterloop.models.loading import autocast
from filterloop.models.logprobs import completion_logprobs, prepare_for_logprobs
from filterloop.records.jobs import Runtime
from plain_logprobs import GROUPS, by_definition, with_checkpointing, with_gradient

pytestmark = pytest.mark.filterwarnings("error:The faster backward pass")
CPU = torch.device("cpu")
DENSE = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {},
}
each_family = pytest.mark.parametrize("family", DENSE)
with_and_without_checkpointing = pytest.mark.parametrize("recomputes", [False, True], ids=["kept", "recomputed"])


def runtime_of(device, dtype="float32"):
    return Runtime(device=device.type, dtype=dtype, engine="transformers")


def stock_model(family, device=CPU, **changes):
    """Norms of ones and biases of zeros would hide mistakes."""
    model = random_model(family, **DENSE.get(family, {}) | changes)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return model.to(device)


def prepared(model, *, recomputes=False, dtype="float32", in_order=False):
    prepare_for_logprobs(model, 0.7)
    if recomputes:
        with_checkpointing(model)
    fuse_layers(model, runtime_of(model.device, dtype))
    dense_layers.use_dense_layers(model, runtime_of(model.device, dtype), model.device, in_order=in_order)
    return model


def changed_layers(model):
    return sum("forward" in vars(layer) for layer in model.get_decoder().layers)


def check_against_the_definition(family, recomputes, device=CPU, shared=True):
    stock, model = stock_model(family, device), prepared(stock_model(family, device), recomputes=recomputes)
    assert changed_layers(model) == 2
    assert why_prompts_cannot_be_shared(model, 20, device) is None
    found = with_gradient(model, completion_logprobs(model, GROUPS, device, shared=shared))
    torch.testing.assert_close(found, with_gradient(stock, by_definition(stock, 0.7)), atol=1e-4, rtol=1e-4)


def check_steps(steps):
    with patch.object(dense_layers, "_fastest_steps", return_value=steps):
        for family, recomputes in (("llama", False), ("qwen3", True)):
            check_against_the_definition(family, recomputes)


@each_device
@with_and_without_checkpointing
@each_family
def test_log_probabilities_and_gradients_match_the_definition(family, recomputes, device):
    check_against_the_definition(family, recomputes, device)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_with_onednn():
    check_steps(OneDnnSteps())


def check_liger_steps():
    """The interpreter has no libdevice, and does not make tensors of floats."""
    import triton.language as tl
    from liger_kernel.ops import rms_norm, swiglu

    from filterloop.kernels.layers.liger_steps import LigerSteps

    rms_norm.rsqrt = lambda values: 1 / tl.sqrt(values)
    swiglu.float = type("Scalar", (float,), {"to": lambda value, dtype: float(value)})
    check_steps(LigerSteps())


@pytest.mark.lengthy
def test_with_ligers_kernels_in_tritons_interpreter():
    pytest.importorskip("liger_kernel")
    run_in_tritons_interpreter("import test_dense_layers as tests; tests.check_liger_steps()")


@each_device
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@each_family
def test_bfloat16_is_about_as_near_the_definition_as_stock_bfloat16(family, stored, device):
    exact, half = stock_model(family, device), stock_model(family, device).bfloat16()
    expected, stock = (with_gradient(one, by_definition(one, 0.7)) for one in (exact, half))
    model = prepared(stock_model(family, device).to(stored), recomputes=True, dtype="bfloat16")
    assert changed_layers(model) == 2
    with autocast(runtime_of(device, "bfloat16")):
        logp = completion_logprobs(model, GROUPS, device, shared=True)
    for ours, theirs, truth in zip(with_gradient(model, logp), stock, expected, strict=True):
        assert (ours - truth).norm() < 3 * (theirs - truth).norm()


@each_device
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_changing_one_completion_moves_no_other(dtype, device):
    model = prepared(stock_model("qwen3", device), dtype=dtype)
    changed = [(GROUPS[0][0], [[30, 31, 32], *GROUPS[0][1][1:]]), *GROUPS[1:]]
    with autocast(runtime_of(device, dtype)):
        before, after = (completion_logprobs(model, groups, device, shared=True) for groups in (GROUPS, changed))
    assert torch.equal(before[3:], after[3:])
    assert (before[:3] != after[:3]).all()


def test_the_old_policy_and_a_repeated_or_recomputed_backward_pass_give_the_same_bits():
    kept, recomputed = (prepared(stock_model("qwen3"), recomputes=recomputes) for recomputes in (False, True))
    with torch.no_grad():
        old = completion_logprobs(kept, GROUPS, CPU, shared=True)
    logp, other = (completion_logprobs(model, GROUPS, CPU, shared=True) for model in (kept, recomputed))
    first, *others = (
        torch.autograd.grad(values.sum(), list(model.parameters()), retain_graph=True)
        for model, values in ((kept, logp), (kept, logp), (recomputed, other))
    )
    torch.testing.assert_close([logp, other, *others], [old, old, first, first], atol=0, rtol=0)


def test_gradients_can_arrive_in_one_order_whatever_else_waits():
    """As a vision tower does on only some of ZeRO-2's ranks."""
    model, orders = prepared(stock_model("qwen3"), in_order=True), []
    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda weight, name=name: orders[-1].append(name))
    for count in range(4):
        orders.append([])
        waiting = [torch.ones((), requires_grad=True).exp() for _ in range(count)]
        sum(waiting, completion_logprobs(model, GROUPS, CPU, shared=True).sum()).backward()
    assert sorted(orders[0]) == sorted(dict(model.named_parameters()))
    assert orders == [orders[0]] * 4


@with_and_without_checkpointing
def test_nothing_is_computed_that_is_not_read(recomputes):
    """Not the last layer's output for prompts, nor attention or a layer's last product a second time."""
    model, row = prepared(stock_model("qwen2"), recomputes=recomputes), PackedRow(GROUPS, CPU)
    with (
        patch.object(TwoCalls, "forward", autospec=True, side_effect=TwoCalls.forward) as attention,
        patch.object(LayerSteps, "matmul", autospec=True, side_effect=LayerSteps.matmul) as product,
    ):
        completion_logprobs(model, GROUPS, CPU, shared=True).sum().backward()
    rows = Counter(len(call.args[1]) for call in product.call_args_list)
    assert attention.call_count == 2
    assert rows == {len(row.tokens): 19 if recomputes else 10, len(row.labels): 7 if recomputes else 4}


@with_and_without_checkpointing
def test_checkpointing_keeps_none_of_a_layers_products(recomputes, monkeypatch):
    model, made, product = prepared(stock_model("qwen2"), recomputes=recomputes), [], LayerSteps.matmul

    def noted(*arguments):
        made.append(weakref.ref(output := product(*arguments)))
        return output

    monkeypatch.setattr(LayerSteps, "matmul", noted)
    logp = completion_logprobs(model, GROUPS, CPU, shared=True)
    assert any(one() is not None for one in made) != recomputes
    logp.sum().backward()
    assert all(one() is None for one in made)


@with_and_without_checkpointing
def test_the_plain_path_is_transformers_and_still_checkpointed(recomputes):
    check_against_the_definition("qwen2", recomputes, shared=False)
    model, normed = prepared(stock_model("qwen2"), recomputes=recomputes), []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *arguments: normed.append(1))
    completion_logprobs(model, GROUPS, CPU, shared=False).sum().backward()
    assert len(normed) == 1 + recomputes


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma3_text", {}), ("qwen3_moe", {}), ("llama", {"hidden_act": "gelu"}), ("llama", {"lora": ["up_proj"]})],
)
def test_other_layers_are_left_alone(family, changes):
    model = stock_model(family, **changes)
    prepare_for_logprobs(model, 1)
    if "lora" in changes:
        model = get_peft_model(model, LoraConfig(target_modules=changes["lora"], layers_to_transform=[1]))
    dense_layers.use_dense_layers(model, runtime_of(CPU), CPU)
    assert not changed_layers(model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda gradient: 1.1 * gradient, "differs from transformers' by 0.1"),
        (lambda gradient: torch.nan * gradient, "differs from transformers' by nan"),
        (lambda gradient: gradient.no_such_thing, "failed with AttributeError"),
    ],
    ids=["wrong", "nan", "raising"],
)
def test_a_fault_in_one_small_gradient_is_found_and_changes_nothing(fault, reason, dtype, monkeypatch):
    norm, model = LayerSteps.norm, stock_model("qwen2")

    def faulty(*arguments):
        normed, back = norm(*arguments)
        return normed, lambda gradient: (back(gradient)[0], fault(back(gradient)[1]))

    monkeypatch.setattr(LayerSteps, "norm", faulty)
    with pytest.warns(UserWarning, match=reason):
        prepared(model, recomputes=True, dtype=dtype)
    assert not changed_layers(model)
    assert model.model.layers[0].gradient_checkpointing
    torch.testing.assert_close(model.state_dict(), stock_model("qwen2").state_dict(), atol=0, rtol=0)


def test_the_check_leaves_frozen_weights_and_the_random_stream_alone():
    model = stock_model("qwen2").requires_grad_(False)
    before = torch.get_rng_state()
    assert changed_layers(prepared(model)) == 2
    assert not any(weight.requires_grad for weight in model.parameters())
    assert torch.equal(before, torch.get_rng_state())
