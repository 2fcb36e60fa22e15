"""A vLLM plugin for the tests. It makes the CPU build treat new weights, and sleep, as the GPU build does."""

import torch


def register():
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.v1.worker.cpu_worker import CPUWorker

    def use_the_weights_themselves(layer, remove_weight):
        """The CPU build repacks linear weights and drops the originals, so that no new ones can be loaded."""
        layer.cpu_linear = torch.nn.functional.linear

    def rearrange_experts_again(self, **weights):
        """The CPU build does so only after the first load."""
        self.moe_kernel = None
        set_up_experts(self, **weights)

    def lose_the_weights(self, level=1):
        """The CPU build ignores the call, so a weight that is not sent again would go unnoticed."""
        for weight in self.model_runner.model.parameters():
            weight.data.fill_(torch.nan)
        print(f"Asleep at level {level}", flush=True)

    set_up_experts = UnquantizedFusedMoEMethod._setup_kernel
    if set_up_experts.__module__ != __name__:
        UnquantizedFusedMoEMethod._setup_kernel = rearrange_experts_again
    utils.dispatch_cpu_unquantized_gemm = use_the_weights_themselves
    CPUWorker.sleep = lose_the_weights
    # With these instructions, Qwen3.5's convolution would expect the packed weights that it no longer gets.
    torch.cpu._is_avx512_bf16_supported = lambda: False
