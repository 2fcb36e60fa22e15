"""A vLLM plugin for the tests. The CPU build repacks linear weights and drops the originals, so that no new ones can
be loaded. This makes it multiply by the weights themselves, as the GPU build does."""

import torch


def register():
    from vllm.model_executor.layers import utils

    def use_the_weights_themselves(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    utils.dispatch_cpu_unquantized_gemm = use_the_weights_themselves
