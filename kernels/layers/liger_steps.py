"""A dense decoder layer's RMSNorm, RoPE and SwiGLU in one launch each, by Liger's Triton kernels."""

from collections.abc import Callable

from liger_kernel.ops.rms_norm import rms_norm_backward, rms_norm_forward
from liger_kernel.ops.rope import rope_backward, rope_forward
from liger_kernel.ops.swiglu import swiglu_backward, swiglu_forward
from torch import Tensor

from filterloop.kernels.layers.dense_layer import LayerSteps, Pair


class LigerSteps(LayerSteps):
    """Liger's RoPE overwrites the query and the key."""

    def norm(self, states: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Callable[[Tensor], Pair]]:
        normed, rows, inverse, block, warps, casting = rms_norm_forward(states, weight, epsilon, 0.0, "llama", None)

        def back(gradient: Tensor) -> Pair:
            gradients: Pair = rms_norm_backward(
                gradient.contiguous(), rows, weight, inverse, 0.0, casting, block, warps, in_place=False, row_mode=None
            )
            return gradients

        return normed, back

    def rope(self, query: Tensor, key: Tensor, angles: Pair) -> tuple[Pair, Callable[[Tensor, Tensor], Pair]]:
        def rotated(kernel: Callable[..., tuple[Tensor, ...]], query: Tensor, key: Tensor) -> Pair:
            query, key, *_ = kernel(query.transpose(0, 1)[None], key.transpose(0, 1)[None], *angles)
            return query[0].transpose(0, 1), key[0].transpose(0, 1)

        return rotated(rope_forward, query, key), lambda to_query, to_key: rotated(rope_backward, to_query, to_key)

    def swiglu(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Callable[[Tensor], Pair]]:
        return swiglu_forward(gate, up)[2], lambda gradient: swiglu_backward(gate, up, gradient)
