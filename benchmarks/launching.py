"""The time that Python takes to launch an update's work for a GPU: python benchmarks/launching.py [--json]

It needs no GPU. A model as deep as Qwen2.5-3B, but so narrow that its arithmetic costs next to nothing, takes the GPU's
path on the CPU: bfloat16, checkpointing, Liger and the Triton attention. Triton's launches are counted and left out,
so the results are nonsense and nothing is checked. Passes through transformers' layers and through ours alternate.
"""

import argparse
import json
import time
import warnings
from statistics import median
from unittest.mock import patch

import torch
from liger_kernel.transformers.functional import liger_rope
from transformers import AutoConfig, AutoModelForCausalLM
from triton.runtime.jit import JITFunction

from filterloop.kernels.attention import shared_prompt
from filterloop.kernels.attention.triton_shared_prompt import TritonAttention
from filterloop.models import dense_layers, fused_layers
from filterloop.models.loading import Model, autocast
from filterloop.models.logprobs import checkpoint_layers, completion_logprobs, prepare_for_logprobs
from filterloop.records.jobs import Runtime
from steps.work import SHAPES

_CPU = torch.device("cpu")
_RUNTIME = Runtime(device="cpu", dtype="bfloat16", engine="transformers")
_SHAPE = SHAPES["tiny"] | {"num_hidden_layers": SHAPES["qwen2.5-3b"]["num_hidden_layers"]}


def narrow_model(*, dense: bool) -> Model:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **_SHAPE))
    prepare_for_logprobs(model, 1)
    checkpoint_layers(model)
    fused_layers._fuse(model, _CPU)
    if dense:
        dense_layers.use_dense_layers(model, _RUNTIME, _CPU)
    return model.train()


def measure(repeats: int) -> dict[str, dict[str, float]]:
    launches: list[None] = []

    def one_pass(model: Model) -> tuple[float, int]:
        model.zero_grad()
        launches.clear()
        started = time.perf_counter()
        with autocast(_RUNTIME):
            logp = completion_logprobs(model, [([1, 2, 3, 4], [[5, 6], [7]])], _CPU, shared=True)
        logp.sum().backward()
        return 1000 * (time.perf_counter() - started), len(launches)

    with (
        patch.object(JITFunction, "run", lambda *arguments, **options: launches.append(None)),
        patch.object(shared_prompt, "_fastest", lambda *shape: TritonAttention),
        patch.multiple(fused_layers, _agree=lambda *given: True, _rope=lambda stock, *given: liger_rope(*given)),
        patch.multiple(dense_layers, suits_liger=lambda runtime: True, _why_it_differs=lambda *given: None),
    ):
        models = {"transformers": narrow_model(dense=False), "filterloop": narrow_model(dense=True)}
        passes = [{name: one_pass(model) for name, model in models.items()} for _ in range(repeats)]
    return {
        name: {"milliseconds": median(one[name][0] for one in passes), "triton_launches": passes[-1][name][1]}
        for name in models
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    found = measure(options.repeats)
    if options.json:
        print(json.dumps(found))
        return
    for name, figures in found.items():
        print(f"{name}: {figures['milliseconds']:.0f} ms, without {figures['triton_launches']} of Triton's launches")


if __name__ == "__main__":
    main()
