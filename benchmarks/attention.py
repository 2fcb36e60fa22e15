"""Ways to attend over a packed row, on the hardware at hand: python benchmarks/attention.py [--json]

One layer shaped like Qwen2.5-3B's: in bfloat16 on a GPU, and in float32 on a CPU, where FlexAttention has no backward
pass. Each figure is printed when it is known. FlexAttention comes last, since it takes minutes to compile.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.benchmark import Timer

from filterloop.kernels.attention.shared_prompt import PackedRow, TwoCalls, shared_prompt_attention
from steps.work import WORKS, Work

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

_USUAL_WORKS = ["video", "long-prompt", "long-answers"]
_HEADS, _WIDTH = (16, 2, 2), 128


def two_calls(row: PackedRow, device: torch.device) -> Attention:
    return partial(shared_prompt_attention, row=row, scale=_WIDTH**-0.5, backend=TwoCalls)


def triton(row: PackedRow, device: torch.device) -> Attention:
    from filterloop.kernels.attention.triton_shared_prompt import TritonAttention

    return partial(shared_prompt_attention, row=row, scale=_WIDTH**-0.5, backend=TritonAttention)


def flex(row: PackedRow, device: torch.device) -> Attention:
    runs = torch.tensor([number for number, run in enumerate(row.runs) for _ in run.places], device=device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & ((runs[query] == runs[key]) | (runs[key] == 0))

    blocks = create_block_mask(sees, None, None, len(runs), len(runs), device)
    compiled = torch.compile(flex_attention, dynamic=False)

    def attention(*inputs: Tensor) -> Tensor:
        by_head = (tensor.transpose(0, 1)[None] for tensor in inputs)
        return compiled(*by_head, block_mask=blocks, enable_gqa=True)[0].transpose(0, 1)

    return attention


_WAYS = {way.__name__: way for way in (two_calls, triton, flex)}


def milliseconds(way: str, work: Work, device: torch.device) -> float:
    """For the forward and the backward pass; on a CPU, for the first alone."""
    on_gpu = device.type == "cuda"
    row = PackedRow([(work.prompt_tokens(0), work.completions())], device)
    random = partial(torch.randn, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    inputs = [random(len(row.tokens), heads, _WIDTH, requires_grad=on_gpu) for heads in _HEADS]
    direction = random(inputs[0].shape)

    def layer(attention: Attention) -> tuple[Tensor, ...]:
        output = attention(*inputs)
        return output, *(torch.autograd.grad(output, inputs, direction) if on_gpu else ())

    timed = partial(layer, _WAYS[way](row, device))
    for found, expected in zip(timed(), layer(two_calls(row, device)), strict=True):
        if not (found - expected).float().norm() < 0.02 * expected.float().norm():
            sys.exit(f"At {work}, {way} gives other results than two calls do.")
    timer = Timer("timed()", globals={"timed": timed}, num_threads=torch.get_num_threads())
    return float(1000 * timer.blocked_autorange(min_run_time=1 if on_gpu else 10).median)


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    possible = [way for way in _WAYS if way != "triton" or device.type == "cuda"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=_USUAL_WORKS)
    parser.add_argument("--way", nargs="+", choices=possible, default=possible)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    found: dict[str, dict[str, float]] = {}
    for way in options.way:
        for work in map(WORKS.__getitem__, options.work):
            time = found.setdefault(str(work), {})[way] = milliseconds(way, work, device)
            print(f"{work}: {way} {time:.2f} ms", file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps(found))


if __name__ == "__main__":
    main()
