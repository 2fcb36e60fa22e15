"""The three recipes of `filterloop align`, from their first stage to their last."""

import json
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

from common import write_jsonl
from filterloop.config.loading import load_config
from filterloop.data.word_lists import word_list_rows
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.intake import Splits
from filterloop.records.samples import read_samples
from fitting import mean_cross_entropy
from media_files import SMALL_FRAMES, blotches, write_video
from shell import Shell, serving
from strategies import NEEDS_DEEPSPEED


def align(shell, recipe, *settings):
    return shell("align", recipe, "--json", *(f"--set={setting}" for setting in settings))


def job_of(result, number):
    return json.loads((result.folder(number, "train") / "jobs/train/job.json").read_text())


def last_metrics(shell, result, number):
    [run] = (s["mlflow_run"] for s in result.json["stages"] if (s["round"], s["name"]) == (number, "train"))
    return MlflowClient(f"sqlite:///{shell.home}/mlflow/mlflow.db").get_run(run).data.metrics


@pytest.mark.parametrize("recipe", ["demo-align", "hh-rlhf", "ppo-video"])
def test_each_has_ptx_a_frozen_reference_and_the_reward_model_for_its_first_critic(recipe):
    train = load_config(recipe).train
    assert (train.mixes_in_ptx, train.has_reference, train.carry.reference, train.ppo.critic) == (
        True,
        True,
        True,
        None,
    )


@pytest.mark.slow
@pytest.mark.loop
def test_the_demo_learns_the_true_rule_and_ptx_keeps_its_replies_likely(cold_shell):
    on, off = align(cold_shell, "demo-align"), align(cold_shell, "demo-align", "train.ppo.ptx.data=null")
    found = on.json["alignment"]
    examples = read_samples(Splits(on.folder(None, "examples")).file("train"))
    losses = {"SFT": mean_cross_entropy(found["sft_model"], examples, ["chosen"])}
    for name, result in (("on", on), ("off", off)):
        summary = result.json
        losses[name] = mean_cross_entropy(summary["rounds"][-1]["path"], examples, ["chosen"])
        validation = [summary["baseline"], *(row["validation"] for row in summary["rounds"])]
        print(f"PTX {name}: validation {validation}, test {summary['test']}, best round {summary['best']['round']}")
        assert job_of(result, 0)["checkpoint"]["critic"]["model"] == found["reward_model"]
        assert summary["test"]["best"] > summary["test"]["start"] + 0.15
        # The rule picks the best round, but has no part in making the last.
        assert validation[-1] > validation[0] + 0.15
    print(f"{found}\nLoss on PTX's {len(examples)} examples: {losses}")
    assert found["reward_accuracy"] > 0.8
    assert losses["on"] < losses["off"]


@pytest.mark.slow
@pytest.mark.loop
@NEEDS_DEEPSPEED
def test_ppo_video_on_nextqas_files_under_zero3_on_two_ranks(cold_shell, vision_model):
    pair, example = {"better_output": "light", "worse_output": "dark"}, {"output": "so late"}
    for name, replies, seeds in (("NExTQA_preference", pair, range(6)), ("NExTQA", example, range(6, 9))):
        (folder := cold_shell.folder / name).mkdir()
        videos = [write_video(folder / f"{seed}.mp4", blotches(seed, 4), rate=2) for seed in seeds]
        rows = [{"prompt": "How is it?", "video_path": video.name} | replies for video in videos]
        (folder / "train.json").write_text(json.dumps(rows))
    result = align(
        cold_shell,
        "ppo-video",
        f"model={vision_model('qwen2_vl')}",
        SMALL_FRAMES,
        "rounds=2",
        "align.held_out=2",
        "prompt.max_completion_tokens=6",
        "train={prompts_per_step: 3, save_steps: 1}",
        "compute.processes=2",
        "infer={engine: transformers, shards: 1}",
    )
    judge = Path(result.json["alignment"]["reward_model"])
    assert (result.json["state"], [row["pool"] for row in result.json["rounds"]]) == ("completed", [4, 4])
    critics = [judge, *(TrainFolder(result.folder(number, "train")).critic(2) for number in (0, 1))]
    for number in (0, 1):
        job, metrics = job_of(result, number), last_metrics(cold_shell, result, number)
        print(f"Round {number}: {metrics}")
        assert (job["config"]["compute"]["strategy"], job["config"]["compute"]["processes"]) == ("zero3", 2)
        assert job["checkpoint"]["critic"]["model"] == str(critics[number])
        assert min(metrics[name] for name in ("grad_norm", "critic_grad_norm", "ptx_loss")) > 0
        before, after = (load_file(critic / "model.safetensors") for critic in critics[number : number + 2])
        moved = {name for name in before if not torch.equal(before[name], after[name])}
        assert "score.weight" in moved
        assert {"merger" in name for name in moved if "visual" in name} == {True}


@pytest.mark.slow
@pytest.mark.loop
def test_hh_rlhf_through_the_deployments_from_the_files_that_prepare_writes(tmp_path):
    rows = [
        {side: f"\n\nHuman: {row['prompt']}\n\nAssistant: {row[side]}" for side in ("chosen", "rejected")}
        for row in word_list_rows(16, "hh")
    ]
    write_jsonl(tmp_path / "hh.jsonl", rows)
    overrides = [
        "model=generated:tiny",
        "rounds=1",
        "align={preferences: hh/rm/train.parquet, held_out: hh/rm/test.parquet}",
        "data.train=hh/rl/train.parquet",
        "prompt.max_completion_tokens=6",
        "train={steps: 2, prompts_per_step: 3, ppo: {ptx: {data: hh/sft/train.parquet}}}",
        "infer={engine: transformers, shards: 1}",
    ]
    with serving(shell := Shell(tmp_path, {})):
        for flow, parameters in (
            ("prepare", ["source=hh.jsonl", "out=hh"]),
            ("align", ["config=hh-rlhf", f"overrides={json.dumps(overrides)}"]),
        ):
            options = (f"--param={parameter}" for parameter in parameters)
            shell("deployment", "run", f"{flow}/{flow}", *options, "--watch", program="prefect")
        result = shell("status", "--json")
    found = result.json["alignment"]
    assert (result.json["state"], found["pairs"], found["held_out_pairs"]) == ("completed", 12, 4)
    # Both files also hold the held-out pairs.
    assert [Splits(result.folder(None, stage)).report.train for stage in ("intake", "examples")] == [12, 24]
    assert last_metrics(shell, result, 0)["ptx_loss"] > 0
