"""Whole loops, as MLflow, TensorBoard and Weights & Biases see them."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from common import USER_CODE, weights_of, write_jsonl
from curves import OFFLINE, in_mlflow, in_tensorboard, in_wandb, mlflow_of, wandb_exit_status
from filterloop.data.word_lists import word_list_rows
from shell import Shell
from small_alignment import SMALL
from traps import Traps

pytestmark = pytest.mark.loop

EVERYWHERE = "report_to=[tensorboard, wandb]"


def options(*settings):
    return [f"--set={setting}" for setting in settings]


def whole_curve(shell, summary, name="train/loss"):
    """It is the same in all three, with each step once."""
    curve = in_mlflow(shell.home, summary["mlflow_run"], name)
    assert [step for step, _ in curve] == list(range(1, len(curve) + 1))
    axis = f"{name.rpartition('/')[0]}/global_step"
    assert in_wandb(shell.home, summary["mlflow_run"], name, axis) == curve
    on_board = in_tensorboard(shell.home / "tensorboard" / summary["run"], name)
    assert on_board == [(step, pytest.approx(value, abs=1e-6)) for step, value in curve]
    return curve


def fetch_registered(shell, address, folder):
    code = f"import mlflow; print(mlflow.artifacts.download_artifacts({address!r}, dst_path={str(folder)!r}))"
    variables = {"MLFLOW_TRACKING_URI": f"sqlite:///{shell.home}/mlflow/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    return shell.with_variables(**variables)("-c", code, program="python").stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def tracked(warm_shell):
    return warm_shell.with_variables(**OFFLINE).behind_a_watched_proxy()


@pytest.fixture(scope="module")
def again(tracked, smoke):
    return tracked.run("smoke", EVERYWHERE, "register_as=spans")


def test_the_loops_curve_is_its_rounds_end_to_end(warm_shell, smoke):
    home, loop = warm_shell.home, smoke.json["mlflow_run"]
    stages = [stage["mlflow_run"] for stage in smoke.json["stages"] if stage["name"] == "train"]
    first, second = ([value for _, value in in_mlflow(home, stage, "reward")] for stage in stages)
    assert in_mlflow(home, loop, "train/reward") == list(enumerate(first + second, 1))
    assert [value for _, value in in_mlflow(home, loop, "train/round")] == [0] * len(first) + [1] * len(second)
    scores = [smoke.json["baseline"], *(row["validation"] for row in smoke.json["rounds"])]
    assert in_mlflow(home, loop, "eval/score") == list(zip([0, len(first), len(first + second)], scores, strict=True))
    assert "Warning" not in smoke.stderr


def test_validation_within_a_round_is_shown_and_changes_nothing(warm_shell, smoke):
    settings = ["rounds=1", "test.enabled=false", "train.eval_steps=3", "select={rollouts: 2, temperature: 0.5}"]
    result = warm_shell.run("smoke", *settings)
    [row], curve = result.json["rounds"], partial(in_mlflow, warm_shell.home, result.json["mlflow_run"])
    assert weights_of(row["path"]) == weights_of(smoke.json["rounds"][0]["path"])
    scores, passes = dict(curve("train/validation")), dict(curve("train/validation/pass_at_2"))
    assert [*scores] == [*passes] == [3, 6]
    shown = re.findall(r"Round 0, step (\d) of 6: validation (\S+), pass@1 \S+, pass@2 (\S+)\.", result.stderr)
    assert shown == [(str(step), f"{scores[step]:.3f}", f"{passes[step]:.3f}") for step in scores]
    assert (scores[6], [(0, passes[6])]) == (row["validation"], curve("validation/pass_at_2"))
    assert len(curve("train/entropy")) == len(curve("train/reward_std")) == 6
    assert re.search(r"two events( +\d\.\d{3}){2}", warm_shell("status").stdout)


def test_a_cached_run_has_the_same_curve_in_every_tracker_and_asks_no_server(tracked, smoke, again):
    assert again.stages("computed") == []
    assert whole_curve(tracked, again.json) == in_mlflow(tracked.home, smoke.json["mlflow_run"], "train/loss")
    assert wandb_exit_status(tracked.home, again.json["mlflow_run"]) == 0
    assert tracked.proxied_requests == []


def test_a_loop_outlives_its_run_in_mlflow_and_keeps_a_secret_option_from_it(warm_shell, smoke, tmp_path):
    (tmp_path / "judge.py").write_text("def judge(completions, api_key): return [len(c) % 2 for c in completions]")
    reward = json.dumps({"name": f"{tmp_path}/judge.py:judge", "options": {"api_key": "a-made-up-key"}})
    traps = Traps(tmp_path / "traps")
    traps.arm("publish .*/states/before-round-0.json")
    shell = Shell(tmp_path, warm_shell.variables | traps.variables | {"FILTERLOOP_HOME": str(warm_shell.home)})
    run = shell.start("run", "smoke", *options("rounds=1", "test.enabled=false", f"reward={reward}"))
    traps.held(run.poll)
    client, summary = mlflow_of(shell.home), shell("status", "--json").json
    client.delete_run(summary["mlflow_run"])
    traps.release()
    assert run.wait(120) == 0, shell.output()
    assert shell.output().count("The curves in MLflow will have gaps") == 1
    assert "[secret]" in client.get_run(summary["mlflow_run"]).data.params["reward"]
    stages = shell("status", "--json").json["stages"]
    assert not any("a-made-up-key" in str(client.get_run(stage["mlflow_run"]).data.params) for stage in stages)


def test_the_splits_are_inputs_of_the_loop_also_when_intake_is_cached(warm_shell, again):
    inputs = mlflow_of(warm_shell.home).get_run(again.json["mlflow_run"]).inputs.dataset_inputs
    found = {one.tags[0].value: (one.dataset.name, json.loads(one.dataset.profile)["num_rows"]) for one in inputs}
    assert found == {
        "training": ("generated:timeline:32 (train)", 32),
        "validation": ("generated:timeline:16 (validation)", 16),
        "test": ("generated:timeline:16 (test)", 16),
    }


def test_a_fork_has_the_inherited_curves_and_registers_no_second_version(tracked, again):
    fork = tracked("resume", again.json["run"], "--from-round", 1, "--json").json
    assert whole_curve(tracked, fork) == whole_curve(tracked, again.json)
    for name in ("validation", "eval/score"):
        assert in_mlflow(tracked.home, fork["mlflow_run"], name) == in_mlflow(
            tracked.home, again.json["mlflow_run"], name
        )
    assert fork["registered"] == again.json["registered"] == "models:/spans/1"
    [version] = mlflow_of(tracked.home).search_model_versions("name = 'spans'")
    assert version.tags["filterloop.round"] == str(again.json["best"]["round"])
    assert Path(again.json["best"]["path"], "model.safetensors").stat().st_nlink == 2


@pytest.mark.slow
def test_a_registered_model_outlasts_gc_and_a_move(warm_shell, again, tmp_path):
    shutil.copytree(warm_shell.home, tmp_path / ".filterloop", ignore=shutil.ignore_patterns("wandb", "links"))
    moved = Shell(tmp_path, warm_shell.variables)
    assert moved("gc", "--keep", 0, "--yes", "--json").json["freed_bytes"] > 0
    fetched = fetch_registered(moved, again.json["registered"], tmp_path / "fetched")
    assert weights_of(fetched) == weights_of(again.json["best"]["path"])
    assert Path(fetched, "tokenizer_config.json").exists()


@pytest.mark.slow
def test_ppos_curve_is_whole_after_a_killed_worker_a_failure_and_a_resume(tracked, smoke, tmp_path, request):
    traps = Traps(tmp_path / "traps")
    shell = tracked.with_variables(**traps.variables)
    settings = [
        "train={algorithm: ppo, steps: 5, save_steps: 2, prompts_per_step: 2}",
        "recovery={retries: 1, retry_seconds: 0}",
    ]
    traps.arm("report .*/train-", skip=3)
    run = shell.start("run", "smoke", *options(*settings, EVERYWHERE, "rounds=1", "test.enabled=false"))
    request.addfinalizer(run.kill)
    first = traps.held(run.poll)
    traps.arm("report .*/train-", skip=5)  # a notice, the two steps that were kept, and two more
    first.kill()
    traps.release()
    traps.held(run.poll).kill()
    assert run.wait(300) == 1, shell.output()
    traps.release()
    failed = shell("status", "--json").json
    assert len(whole_curve(shell, failed, "train/value_loss")) == 4
    assert wandb_exit_status(shell.home, failed["mlflow_run"]) == 1

    curve = whole_curve(shell, shell("resume", "--set", "rounds=2", "--json").json, "train/value_loss")
    assert (len(curve), curve[:4]) == (10, whole_curve(shell, failed, "train/value_loss"))


@pytest.mark.slow
def test_an_outside_trainers_curve_is_whole_after_it_was_killed(tracked, smoke):
    command = f"{{python}} {USER_CODE}/trainer.py {{model}} {{data}} {{output}} is-killed-once {{round}}"
    settings = [f"train.outside.command={command}", "train.outside.data=trl", "recovery={retries: 0}"]
    tracked.run("smoke", *settings, EVERYWHERE, "test.enabled=false", "filter.policy=none", status=1)
    resumed = tracked("resume", *options("recovery={retries: 1, retry_seconds: 0}"), "--json").json
    assert len(whole_curve(tracked, resumed)) == 6


@pytest.mark.slow
def test_sft_and_the_reward_model_have_curves_of_their_own(tracked, smoke, tmp_path):
    write_jsonl(tmp_path / "pairs.jsonl", word_list_rows(24, "small"))
    (tmp_path / "align.yaml").write_text(SMALL)
    summary = tracked("align", tmp_path / "align.yaml", *options(EVERYWHERE, "register_as=aligned"), "--json").json
    curves = ("sft/train/loss", "reward_model/train/accuracy", "train/value_loss")
    assert [len(whole_curve(tracked, summary, name)) for name in curves] == [3, 3, 2]
    assert summary["registered"] == "models:/aligned/1"


@pytest.mark.slow
def test_warnings_come_during_training_and_again_from_the_cache(warm_shell, smoke):
    settings = ["prompt.max_completion_tokens=1", "rounds=1", "test.enabled=false"]
    first = warm_shell.run("smoke", *settings)
    assert first.stderr.index("Warning: Most completions are cut off") < first.stderr.index("round 0 train: computed")
    stored = first.json["rounds"][0]["warnings"]
    assert [warning.partition(":")[0] for warning in stored] == [
        "Most completions are cut off",
        "Most groups have equal rewards",
        "No update was made",
        "The pool is collapsing",
    ]
    cached = warm_shell.run("smoke", *settings)
    assert cached.json["rounds"][0]["warnings"] == stored
    for shown in (cached.stderr, warm_shell("status").stdout):
        assert [shown.count(warning) for warning in stored] == [1, 1, 1, 1]
    assert first.stderr.count("Warning") == 4
