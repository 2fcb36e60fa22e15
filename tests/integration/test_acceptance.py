"""A real model on real data."""

import json

import pytest

from common import rows_of, shared

pytestmark = [pytest.mark.slow, pytest.mark.loop]


def test_the_demo_learns_and_filters(cold_shell):
    summary = cold_shell("run", "--json").json
    assert (summary["state"], len(summary["rounds"])) == ("completed", 3)
    assert summary["test"]["best"] - summary["test"]["start"] >= 0.25
    assert 0 < summary["rounds"][1]["pool"] < summary["rounds"][0]["pool"]
    assert [row["warnings"] for row in summary["rounds"]] == [[], [], []]
    assert cold_shell("resume", "--json").stages("computed") == [], "the model's commit is pinned, and is the same"


@pytest.mark.parametrize("seed", [42, 1, 2])
def test_the_demo_of_tools_learns_to_call_its_tool(cold_shell, seed):
    summary = cold_shell.run("demo-tools", f"seed={seed}").json
    print(summary["test"])
    assert summary["test"]["best"] - summary["test"]["start"] >= 0.25


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_model_that_solves_almost_nothing_completes_unfiltered_and_stops_under_band(request, warm_shell, engine):
    settings = [
        "model=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"data={{train: {shared('data/gsm8k/train.jsonl')}, test: {shared('data/gsm8k/test.jsonl')}, limit: 6}}",
        "prompt.max_completion_tokens=48",
        "train={steps: 2, prompts_per_step: 2, group_size: 4}",
        "rounds=2",
        "filter.policy=band",
        "score.rollouts=4",
        "filter.min_samples=4",
        f"infer.engine={engine}",
    ]
    if engine == "vllm":
        settings += [f"{stage}.python={request.getfixturevalue('vllm').python}" for stage in ("train", "infer")]

    unfiltered = warm_shell.run("gsm8k", *settings, "filter.policy=none", "select.patience=null")
    assert unfiltered.json["state"] == "completed"
    assert [(row["pool"], row["kept"]) for row in unfiltered.json["rounds"]] == [(6, 6)] * 2
    for stage in ("train", "infer"):
        assert (
            json.loads((unfiltered.folder(1, stage) / "key.json").read_text())["inputs"]["runtime"]["engine"] == engine
        )

    banded = warm_shell.run("gsm8k", *settings, "select.refuse_worse=false")
    [row] = banded.json["rounds"]
    assert banded.json["state"] == "stopped"
    assert f"{row['dropped']['too_hard']} too_hard" in banded.json["reason"]
    assert len(rows_of(banded.folder(0, "infer") / "train.parquet")) == 6 * 4
