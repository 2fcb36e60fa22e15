"""The shared prompt inside real DeepSpeed. Run as a program, this file is one rank."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from filterloop.training.logprobs import completion_logprobs, prepare_for_logprobs
from random_models import random_model
from test_shared_prompt import CPU, GROUPS, by_definition, with_checkpointing

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("deepspeed"), reason="run scripts/setup deepspeed")]

SHARES = [GROUPS[:1], GROUPS[1:]]


@pytest.mark.parametrize("stage", [2, 3])
def test_two_ranks_get_the_gradients_of_the_definition(tmp_path, stage):
    variables = os.environ | {"DS_ACCELERATOR": "cpu", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, tmp_path, str(stage)], env=variables | {"RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    model = random_model("qwen2")
    by_definition(model, 1).sum().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(torch.load(tmp_path / "gradients.pt"), expected, atol=1e-4, rtol=1e-4)


def run_rank(folder, stage):
    import deepspeed

    rank, model = int(os.environ["RANK"]), random_model("qwen2")
    torch.distributed.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    prepare_for_logprobs(model, 1)
    with_checkpointing(model)
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    settings = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_optimization": sharding}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=settings)
    assert engine.zero_optimization_stage() == stage
    engine.backward(len(SHARES) * completion_logprobs(engine, SHARES[rank], CPU, shared=True).sum())
    gradients = {name: deepspeed.utils.safe_get_full_grad(weight) for name, weight in model.named_parameters()}
    if rank == 0:
        torch.save(gradients, folder / "gradients.pt")


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
