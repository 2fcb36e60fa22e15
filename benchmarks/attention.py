"""Ways to attend over a packed row, forward and backward, on a GPU: python benchmarks/attention.py [--json]

One layer shaped like Qwen2.5-3B's, in bfloat16. FlexAttention is compiled for each length, so allow ten minutes.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from filterloop.kernels.torch_shared_prompt import PackedRow, TwoCalls, shared_prompt_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

_WORKS = [(3700, 8, 200), (8192, 8, 20), (512, 5, 1024)]
_HEADS, _WIDTH = (16, 2, 2), 128


def two_calls(row: PackedRow) -> Attention:
    return partial(shared_prompt_attention, row=row, scale=_WIDTH**-0.5, way=TwoCalls)


def triton(row: PackedRow) -> Attention:
    from filterloop.kernels.triton_shared_prompt import TritonAttention

    return partial(shared_prompt_attention, row=row, scale=_WIDTH**-0.5, way=TritonAttention)


def flex(row: PackedRow) -> Attention:
    runs = torch.tensor([number for number, run in enumerate(row.runs) for _ in run.places], device="cuda")

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & ((runs[query] == runs[key]) | (runs[key] == 0))

    blocks = create_block_mask(sees, None, None, len(runs), len(runs), "cuda")
    compiled = torch.compile(flex_attention, dynamic=False)

    def attention(*inputs: Tensor) -> Tensor:
        by_head = (tensor.transpose(0, 1)[None] for tensor in inputs)
        return compiled(*by_head, block_mask=blocks, enable_gqa=True)[0].transpose(0, 1)

    return attention


def measure(row: PackedRow) -> dict[str, float]:
    from triton.testing import do_bench

    inputs = [torch.randn(len(row.tokens), heads, _WIDTH).cuda().bfloat16().requires_grad_() for heads in _HEADS]
    direction, ways = torch.randn_like(inputs[0]), {way.__name__: way(row) for way in (two_calls, flex, triton)}

    def layer(attention: Attention) -> tuple[Tensor, ...]:
        output = attention(*inputs)
        return output, *torch.autograd.grad(output, inputs, direction)

    for attention in ways.values():
        for found, expected in zip(layer(attention), layer(ways["two_calls"]), strict=True):
            assert (found - expected).float().norm() < 0.02 * expected.float().norm()
    return {name: do_bench(lambda way=way: layer(way), return_mode="median") for name, way in ways.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    found = {}
    for prompt, group, length in _WORKS:
        work = f"{prompt:,} + {group} x {length:,}"
        found[work] = measure(PackedRow([([0] * prompt, [[0] * length] * group)], torch.device("cuda")))
        times = ", ".join(f"{name} {milliseconds:.2f} ms" for name, milliseconds in found[work].items())
        print(f"{work}: {times}", file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps(found))


if __name__ == "__main__":
    main()
