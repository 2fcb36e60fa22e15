import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import Linear, Sequential
from torch.nn.functional import linear

from built_models.random_models import random_model
from filterloop.kernels.layers import onednn_linear as torch_onednn_linear
from filterloop.kernels.layers.onednn_linear import onednn_linear
from filterloop.models import fused_layers
from filterloop.models.fused_layers import speed_up_matmuls
from filterloop.models.logprobs import checkpoint_layers, completion_logprobs, prepare_for_logprobs
from filterloop.records.jobs import Runtime

pytestmark = pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()), reason="needs MKL and oneDNN"
)
FLOAT32 = Runtime(device="cpu", dtype="float32", engine="transformers")
WIDE_AMD = {"cpu_name": "AMD EPYC 9654", "avx512_f": True}


@pytest.fixture
def products(monkeypatch):
    """The shapes that oneDNN has been given, on what seems to be a CPU that suits it."""
    shapes, product = [], torch_onednn_linear._matmul

    def noted(rows, weight, *bias):
        shapes.append((*rows.shape, len(weight)))
        return product(rows, weight, *bias)

    monkeypatch.setattr(torch_onednn_linear, "_matmul", noted)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: WIDE_AMD)
    return shapes


@pytest.mark.parametrize("rows", [(), (1,), (3,), (64,), (5, 13), (1024,), (1, 1025), (2, 1100)], ids=str)
@pytest.mark.parametrize("trained", ["inputs weight bias", "inputs", "weight", "bias"])
def test_outputs_and_gradients_are_torchs(rows, trained):
    torch.manual_seed(0)
    shapes = {"inputs": (*rows, 48), "weight": (7, 24), "bias": (7,)}
    leaves = {name: torch.randn(shape, requires_grad=name in trained) for name, shape in shapes.items()}
    inputs, weight, bias = leaves.values()

    def results(function):
        output = function(inputs[..., ::2], weight, bias).relu_()
        return output, *torch.autograd.grad(output.square().mean(), [leaves[name] for name in trained.split()])

    torch.testing.assert_close(results(onednn_linear), results(linear), atol=1e-4, rtol=1e-4)


def test_onednn_sees_few_shapes_since_it_keeps_a_kernel_for_each(products):
    weight = torch.ones(3, 5, requires_grad=True)
    for rows in (*range(1, 70), *range(70, 3000, 29)):
        onednn_linear(torch.ones(rows, 5, requires_grad=True), weight).sum().backward()
    assert len(set(products)) == 3 * 22


def test_inputs_are_not_kept_under_a_frozen_weight():
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
        onednn_linear(torch.ones(9, 5, requires_grad=True), torch.ones(3, 5))
    assert kept == [(3, 5)]


@pytest.mark.parametrize("way", ["whole", "checkpointed", "lora"])
def test_a_model_learns_the_same(way, products, monkeypatch):
    monkeypatch.setattr(fused_layers, "_FEWEST_WEIGHTS", 1)

    def results(change):
        model = random_model("qwen2")
        prepare_for_logprobs(model, 0.7)
        if way == "lora":
            model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
        if way == "checkpointed":
            checkpoint_layers(model.train())
        change(model)
        logp = completion_logprobs(model, [([3, 4, 5, 6], [[9, 10, 11], [12]])], model.device, shared=True)
        return logp, *torch.autograd.grad(logp.mean(), [one for one in model.parameters() if one.requires_grad])

    expected = results(lambda model: None)
    assert not products
    torch.testing.assert_close(results(lambda model: speed_up_matmuls(model, FLOAT32)), expected, atol=1e-4, rtol=1e-4)
    assert products


def test_only_large_stock_layers_are_changed(products):
    class Quantized(Linear):
        pass

    model = Sequential(Linear(512, 512), Quantized(512, 513), Linear(513, 16))
    speed_up_matmuls(model, FLOAT32)
    model(torch.ones(2, 512))
    assert products == [(2, 512, 512)]


@pytest.mark.parametrize(
    ("cpu", "dtype", "stored", "rows"),
    [
        (WIDE_AMD | {"cpu_name": "Intel Xeon Platinum 8480+"}, "float32", torch.float32, 2),
        (WIDE_AMD | {"avx512_f": False}, "float32", torch.float32, 2),
        ({}, "float32", torch.float32, 2),
        (WIDE_AMD, "bfloat16", torch.float32, 2),
        (WIDE_AMD, "float32", torch.bfloat16, 2),
        (WIDE_AMD, "float32", torch.float32, 0),
    ],
)
def test_all_else_is_left_to_torch(cpu, dtype, stored, rows, products, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    layer = Linear(512, 512, dtype=stored)
    speed_up_matmuls(layer, Runtime(device="cpu", dtype=dtype, engine="transformers"))
    assert layer(torch.ones(rows, 512, dtype=stored)).shape == (rows, 512)
    assert not products
