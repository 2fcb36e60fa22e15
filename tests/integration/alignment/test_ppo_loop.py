"""PPO inside the loop: the critic is part of the checkpoint."""

import json
from pathlib import Path

import pytest
from mlflow import MlflowClient

from common import write_jsonl
from filterloop.records.checkpoints import Critic, TrainFolder
from filterloop.store.adapters import base_of
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from ppo_support import save_score_model
from shell import Shell

pytestmark = pytest.mark.loop

SHORT = ("train={algorithm: ppo, group_size: 1, steps: 2}", "test.enabled=false")


def key_of(result, number):
    return json.loads((result.folder(number, "train") / "key.json").read_text())["inputs"]


def critic_saved_in(result, number):
    return TrainFolder(result.folder(number, "train")).critic(2)


def test_the_critic_is_carried_and_a_refused_round_restores_the_one_before(warm_shell, smoke):
    result = warm_shell.run(
        "smoke",
        *SHORT,
        "rounds=3",
        "train={learning_rate: 1e-9, ppo: {critic_learning_rate: 0.001}, carry: {optimizer: true}}",
        "per_round={1: {train.learning_rate: 0.5}}",
        "select.refuse_worse=true",
        "filter.policy=none",
    )
    assert [row["accepted"] for row in result.json["rounds"]] == [True, False, True]
    assert result.stderr.count("The critic starts as the policy's model with a new head") == 1
    kept, refused = (Digests(Home(warm_shell.home)).model(critic_saved_in(result, number)) for number in (0, 1))
    first, second, third = (key_of(result, number) for number in range(3))
    assert first["critic"] != second["critic"] == third["critic"] == kept != refused
    assert second["optimizer"] == third["optimizer"] is not None


@pytest.mark.slow
def test_against_a_reward_model_with_ptx_whose_content_is_in_the_key(warm_shell, smoke, tiny_model, tmp_path):
    scorer = save_score_model(tiny_model, tmp_path / "scorer")
    rows = [{"prompt": f"When is {number}?", "response": "so late"} for number in range(4)]
    settings = (*SHORT, "rounds=1", "filter.policy=none", f"reward=[{{model: {scorer}}}]")

    def with_ptx(name, rows):
        return *settings, f"train.ppo.ptx.data={write_jsonl(tmp_path / name, rows)}"

    first = with_ptx("ptx.jsonl", [*rows, {"prompt": "And this?"}])
    checked = warm_shell("check", "smoke", "--trial", *(f"--set={setting}" for setting in first))
    assert "The critic starts as the reward model" in checked.stdout
    assert "PTX examples: 4 to train on" in checked.stdout
    result = warm_shell.run("smoke", *first)
    assert key_of(result, 0)["critic"] == Digests(Home(warm_shell.home)).model(scorer)
    [run] = (stage["mlflow_run"] for stage in result.json["stages"] if stage["name"] == "train")
    assert MlflowClient(f"sqlite:///{warm_shell.home}/mlflow/mlflow.db").get_run(run).data.metrics["ptx_loss"] > 0
    renamed = with_ptx("renamed.jsonl", [*rows, {"prompt": "And this?"}])
    assert warm_shell.run("smoke", *renamed).stages("computed") == []
    assert (0, "train") in warm_shell.run("smoke", *with_ptx("ptx.jsonl", rows[1:])).stages("computed")


@pytest.mark.slow
def test_the_adaptive_policy_works_with_one_rollout_for_each_prompt(warm_shell, smoke):
    settings = (*SHORT, "train.steps=8", "filter.policy=adaptive", "score.budget=32")
    summary = warm_shell.run("smoke", *settings).json
    assert summary["state"] == "completed"
    assert all(row["kept"] > 0 for row in summary["rounds"])


@pytest.mark.slow
def test_a_named_critics_adapter_outlasts_gc_a_move_and_a_fork(tmp_path, prefect_server, tiny_model):
    (tmp_path / "old").mkdir()
    shell = Shell(tmp_path / "old", prefect_server)
    save_score_model(tiny_model, shell.folder / "scorer")
    settings = [*SHORT, "train={lora: {}, carry: {optimizer: true}, ppo: {critic: scorer}}", "filter.policy=none"]
    trial = shell("check", "smoke", "--trial", "--json", *(f"--set={setting}" for setting in settings))
    assert trial.json["trial"]["projected_disk_bytes"] > 0
    shell.run("smoke", *settings, "baseline.enabled=false")
    assert shell("gc", "--keep", 1, "--yes", "--json").json["freed_bytes"] > 0

    shell = Shell(shell.folder.rename(tmp_path / "new"), prefect_server)
    resumed = shell("resume", "--json")
    assert resumed.stages("computed") == []
    adapter = critic_saved_in(resumed, 1)
    assert Path(base_of(adapter)) == shell.folder / "scorer"
    fork = shell("resume", "--from-round", 2, "--set=rounds=3", "--set=train.ppo.kl_weight=0.5", "--json")
    assert {number for number, _ in fork.stages("computed")} == {2}
    carried = Critic(model=shell.folder / "scorer", adapter=adapter)
    assert key_of(fork, 2)["critic"] == Digests(Home(shell.home)).weights(carried)
