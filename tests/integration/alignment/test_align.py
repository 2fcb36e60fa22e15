"""`filterloop align`, from pairs to an aligned model."""

import json
import re
from pathlib import Path

import pytest

from common import write_jsonl
from filterloop.data.word_lists import word_list_rows
from filterloop.records.intake import Splits
from filterloop.records.samples import read_samples
from shell import wait_for
from small_alignment import SMALL

pytestmark = pytest.mark.loop

BEFORE_THE_LOOP = [(None, name) for name in ("preferences", "sft", "reward_model")]


@pytest.fixture(scope="module")
def aligned(warm_shell):
    rows = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in word_list_rows(24, "small")]
    write_jsonl(warm_shell.folder / "pairs.jsonl", [*rows, rows[0] | {"rejected": rows[0]["chosen"]}])
    (warm_shell.folder / "align.yaml").write_text(SMALL)
    return warm_shell("align", "align.yaml", "--json")


def planned(shell, *settings):
    plan = shell("align", "align.yaml", "--dry-run", "--json", *(f"--set={setting}" for setting in settings))
    return {stage["name"]: stage["state"] for stage in plan.json["stages"]}


def test_the_loop_starts_from_sft_and_trains_against_the_reward_model(aligned):
    summary, found = aligned.json, aligned.json["alignment"]
    assert summary["state"] == "completed"
    assert set(BEFORE_THE_LOOP) < set(aligned.stages("computed"))
    assert (found["pairs"], found["held_out_pairs"], found["set_aside_pairs"]) == (18, 6, 1)
    assert f"ranks {found['reward_accuracy']:.1%} of the held-out pairs" in aligned.stderr
    job = json.loads((aligned.folder(0, "train") / "jobs/train/job.json").read_text())
    assert job["checkpoint"]["model"] == found["sft_model"]
    assert job["config"]["reward"][0]["model"] == found["reward_model"]
    assert (job["checkpoint"]["critic"]["model"], job["reference"]["model"]) == (
        found["reward_model"],
        found["sft_model"],
    )
    assert 0 < summary["test"]["best"] < 1


def test_a_resume_and_a_dry_run_find_every_stage(warm_shell, aligned):
    resumed = warm_shell("resume", aligned.json["run"], "--json")
    assert (resumed.stages("computed"), resumed.json["alignment"]) == ([], aligned.json["alignment"])
    changed = planned(warm_shell, "align.reward_model.regularization=0", "prompt.max_completion_tokens=7")
    assert [changed[name] for name in ("preferences", "sft", "reward_model", "train")] == [
        *("cached", "cached", "compute", "depends")
    ]


@pytest.mark.slow
def test_a_dry_run_has_the_order_of_a_run_with_every_optional_stage(warm_shell, aligned):
    examples = [{"prompt": row["prompt"], "response": row["chosen"]} for row in word_list_rows(4, "examples")]
    write_jsonl(warm_shell.folder / "examples.jsonl", examples)
    settings = ["filter.policy=adaptive", "baseline.score_pool=true", "train.ppo.ptx.data=examples.jsonl"]
    command = ["align", "align.yaml", "--json", *(f"--set={setting}" for setting in settings)]
    real, plan = (
        [(stage["round"], stage["name"], stage["subject"]) for stage in warm_shell(*command, *more).json["stages"]]
        for more in ([], ["--dry-run"])
    )
    assert {*((*stage, None) for stage in BEFORE_THE_LOOP), (None, "filter", None)} < set(real)
    assert {"ptx", "similarity"} < {subject for _, _, subject in real}
    assert plan == real


def test_a_model_that_is_named_is_not_trained(warm_shell, aligned):
    found = aligned.json["alignment"]
    plan = planned(warm_shell, f"reward={{model: {found['reward_model']}}}")
    assert ("reward_model" not in plan, set(plan.values())) == (True, {"cached"})
    refusal = warm_shell("align", "align.yaml", f"--set=reward.model={found['sft_model']}", status=2)
    assert "has no score head" in refusal.stderr


@pytest.mark.slow
def test_the_other_commands_take_such_a_run(warm_shell, aligned, tmp_path):
    run, found = aligned.json["run"], aligned.json["alignment"]
    assert f"Reward model ({found['reward_accuracy']:.1%} of" in warm_shell("status", run).stdout
    assert "Pairs: 18 to train on, 6 held out." in warm_shell("logs", run).stdout
    checked = warm_shell("check", "align.yaml").stdout
    assert "its replies are equal" in checked
    assert "The reward model takes 3 steps of 8 rows." in checked
    assert "The critic starts as the reward model." in checked
    warm_shell("export", run, "--out", tmp_path / "out")
    [pool] = (tmp_path / "out").glob("*.jsonl")
    train = {sample.prompt for sample in read_samples(Splits(aligned.folder(None, "intake")).file("train"))}
    rows = list(map(json.loads, pool.read_text().splitlines()))
    assert rows
    assert all(row["prompt"] in train and row["rejected"] for row in rows)
    warm_shell("gc", "--yes")
    assert all(Path(found[name], "model.safetensors").exists() for name in ("sft_model", "reward_model"))
    refusal = warm_shell("align", "align.yaml", f"--set=train.ppo.critic={found['sft_model']}", "--json", status=2)
    assert "has no score head" in refusal.stderr


@pytest.mark.slow
def test_grpo_without_sft_on_prompts_of_its_own(warm_shell, aligned):
    settings = ("align.sft.enabled=false", "train.algorithm=grpo", "data.train=generated:timeline:6")
    result = warm_shell("align", "align.yaml", "--json", *(f"--set={setting}" for setting in settings))
    assert (result.json["alignment"]["sft_model"], result.json["rounds"][0]["pool"]) == (None, 6)
    assert result.stages("cached")[1] == (None, "preferences")


@pytest.mark.slow
def test_a_run_that_is_stopped_in_sft_goes_on_from_there(warm_shell, aligned):
    run = warm_shell("align", "align.yaml", "--set=align.sft.epochs=300", "--detach").stdout.strip()

    def has_taken_a_step():
        stage = warm_shell("status", run, "--json").json["stages"][-1]
        events = Path(stage["path"] or "", "jobs/fit/events.jsonl")
        return stage["name"] == "sft" and events.exists() and "progress" in events.read_text()

    wait_for(has_taken_a_step, seconds=300)
    assert warm_shell("stop", run, "--json").json["state"] == "stopped"
    resumed = warm_shell("resume", run, "--json")
    assert resumed.json["state"] == "completed"
    assert re.search(r"Training continues after step \d+ of 900", resumed.stderr)
