"""What a rank holds between steps. Run as a program, this file is one rank."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from common import train_job
from filterloop.records.jobs import read_job
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.policy import Policy
from strategies import KEEPING_NOTHING, case, deepspeed_file
from two_ranks import run_two_ranks


@pytest.mark.parametrize(
    ("strategy", "bytes_per_weight"),
    # Half of: the float32 weights and the bfloat16 reference, and for ZeRO bfloat16 weights, gradients and moments.
    [case("fsdp2", (4 + 2) / 2, slow=True), case("zero3", (4 + 2 + 2 + 4 + 8) / 2, slow=True)],
)
def test_a_rank_holds_only_its_share_of_the_model_and_the_reference(tiny_model, tmp_path, strategy, bytes_per_weight):
    settings = [f"compute.strategy={strategy}", "train.loss.kl_weight=0.1"]
    if strategy == "zero3":
        zero = KEEPING_NOTHING["zero_optimization"] | {"reduce_bucket_size": 100}
        settings.append(deepspeed_file(tmp_path, {"zero_optimization": zero}))
    train_job(tmp_path, tiny_model, *settings, runtime={"dtype": "bfloat16"}).write(tmp_path / "job.json")
    run_two_ranks(__file__, tmp_path)
    weights = sum(weight.numel() for weight in load_file(tiny_model / "model.safetensors").values())
    for rank in "01":
        assert int((tmp_path / rank).read_text()) / weights == pytest.approx(bytes_per_weight, abs=0.3)


def held_bytes():
    gc.collect()
    plain = [found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in plain if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def run_rank(folder):
    job = read_job(folder / "job.json")
    ranks = Ranks(job.runtime, folder / "rendezvous")
    policy = Policy(job, ranks.device)
    with policy.gathered_parameters():
        assert policy.model(torch.tensor([[1]])).logits.isfinite().all()
    (folder / str(ranks.rank)).write_text(str(held_bytes()))
    ranks.barrier()


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
    os._exit(0)
