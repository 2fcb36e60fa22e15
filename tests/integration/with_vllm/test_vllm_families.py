"""Each family through real vLLM, after a real update. The table in docs/engines.md must say what happens here."""

import re

import pytest

from built_models.vllm_families import FAMILIES, build_family
from common import REPOSITORY, USER_CODE, infer, run_worker, train_job
from filterloop.errors import BadInput, StageFailed
from filterloop.launch.protocol import Resources
from filterloop.records.checkpoints import Checkpoint, TrainFolder

pytestmark = pytest.mark.vllm

VARIED = f"reward={USER_CODE}/rewards.py:varied"
MOVING = "train={steps: 2, learning_rate: 0.005, loss: {kl_weight: 0.001, kl: abs}}"
IN_EVERY_RUN = {("Qwen3-MoE", "{}"), ("Qwen3.5", "null"), ("SmolLM3", "null")}
# The weights move by 0.15 or more, so a stale or partial copy would be far outside these.
MOST_GAP = {"float32": 1e-4, "bfloat16": 0.05}


def documented_row(family):
    [row] = re.findall(rf"^\| {re.escape(family)} \|(.*)\|$", (REPOSITORY / "docs/engines.md").read_text(), re.M)
    return [cell.strip() for cell in row.split("|")]


def outcome(attempt):
    try:
        attempt()
    except (BadInput, StageFailed) as failure:
        if not re.search(r"this \w+ model .* (train|infer)\.engine to transformers", str(failure)):
            raise
        return "refused"
    return "agrees"


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        pytest.param(family, lora, marks=() if (family, lora) in IN_EVERY_RUN else pytest.mark.slow)
        for family in FAMILIES
        for lora in ("null", "{}")
    ],
)
def test_a_family_does_what_the_docs_say(tiny_model, tmp_path, vllm, family, lora):
    model = build_family(family, tiny_model, tmp_path / "model")
    dtype = "bfloat16" if family.startswith("Qwen3.5") else "float32"
    runtime = {"engine": "vllm", "dtype": dtype}
    job = train_job(tmp_path, model, VARIED, MOVING, f"train.lora={lora}", samples=4, runtime=runtime)
    saved = TrainFolder(job.output).weights(2)

    def train():
        first, second = run_worker(job, tmp_path, Resources(vllm.python, threads=1), vllm.launcher)
        assert second["kl"] > 0.15
        assert max(first["engine_gap"], second["engine_gap"]) < MOST_GAP[dtype]

    def score():
        trained = Checkpoint(model=saved) if lora == "null" else Checkpoint(model=model, adapter=saved)
        infer(tmp_path / "infer", model, vllm.launcher, python=vllm.python, runtime=runtime, checkpoint=trained)
        [gap] = re.findall(r"differ from transformers' by (\S+)\.", (tmp_path / "infer/job/worker.log").read_text())
        assert float(gap) < MOST_GAP[dtype]

    found = [outcome(train), outcome(score)]
    assert found == (documented_row(family)[:2] if lora == "null" else documented_row(family)[2:])
