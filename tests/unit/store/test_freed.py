"""`gc --weights`, and what can be done after it."""

import json
from pathlib import Path

import pytest

from common import config_with, weights_of
from filterloop.errors import BadInput
from filterloop.records.summary import Best, Fork, RoundSummary
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.hub import find_model
from filterloop.store.manifest import find_damage
from stored_runs import command, finished, publishing, record_run, write_model

STEP = "checkpoints/step-000002"
EVERY_MODEL = {(n, name) for n in range(5) for name in ("checkpoints/step-000001", STEP, "critics/step-000002")}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path / "home"))
    return Home.locate()


@pytest.fixture
def stages(home):
    folders = []
    for number in range(5):
        with publishing(home, "train", number) as folder:
            for name in (name for n, name in EVERY_MODEL if n == number):
                write_model(folder / name, bytes([number]) * 1000)
        folders.append(folder)
    return folders


def record_loop(home, stages, rounds=5, **fields):
    """Round 1 is the best, and round 4 is refused."""
    same = {"pool": 1, "kept": 1, "dropped": {}, "validation": 1, "validation_sets": {}, "validation_sources": {}}
    rows = [RoundSummary(round=n, accepted=n != 4, path=str(stages[n] / STEP), **same) for n in range(rounds)]
    best, listed = Best(round=1, validation=1, path=rows[1].path), map(finished, stages, range(5))
    return record_run(home, "1", rounds=rows, best=best, stages=list(listed), **fields)


def left(stages):
    return {(number, name) for number, name in EVERY_MODEL if (stages[number] / name / "model.safetensors").exists()}


def of_rounds(*numbers):
    return {(number, name) for number, name in EVERY_MODEL if number in numbers and name.endswith("2")}


def test_weights_go_only_on_request_and_the_best_and_the_latest_stay(home, stages):
    record_loop(home, stages)
    (theirs := stages[0] / STEP / "quantized.safetensors").write_text("mine")
    assert "--weights would free 11 kB more" in command("gc", "--yes")
    assert json.loads(command("gc", "--json"))["weights_bytes"] == 11_000
    said = command("gc", "--weights")
    assert "A fork of run 1 from round 1 or 3 must then first repeat the rounds before it" in said
    assert "up to 30 min" in said
    assert left(stages) == EVERY_MODEL
    assert json.loads(command("gc", "--weights", "--yes", "--json"))["freed_bytes"] == 11_000
    assert left(stages) == of_rounds(1, 3)
    assert theirs.exists()
    assert json.loads(command("gc", "--weights", "--json"))["garbage"] == []
    command("export", "--only", "model")


def test_freed_weights_keep_their_keys_and_cannot_be_a_starting_model(home, stages):
    record_loop(home, stages)
    before = Digests(home).model(stages[0] / STEP)
    command("gc", "--weights", "--yes")
    assert (Digests(home).model(stages[0] / STEP), find_damage(stages[0], Digests(home))) == (before, None)
    with pytest.raises(BadInput, match="`filterloop gc --weights` has freed them"):
        find_model(config_with(f"model={stages[0] / STEP}"))


def test_an_unfinished_round_and_another_runs_starting_model_stay(home, stages):
    record_loop(home, stages, rounds=4, state="failed")
    record_run(home, "2", starting_model=[str(stages[0] / STEP)])
    command("gc", "--weights", "--yes")
    assert left(stages) == of_rounds(0, 1, 3, 4) | {(4, "checkpoints/step-000001")}


def test_a_running_loop_keeps_all_its_weights(home, stages):
    with record_loop(home, stages, state="running").alive():
        command("gc", "--weights", "--yes")
    assert left(stages) == EVERY_MODEL


def test_a_fork_that_has_yet_to_begin_keeps_the_weights_of_its_parent(home, stages):
    record_loop(home, stages)
    record_run(home, "2", resumes="1", fork=Fork(run="1", round=1), state="failed")
    command("gc", "--weights", "--yes")
    assert left(stages) == EVERY_MODEL


@pytest.mark.slow
@pytest.mark.loop
def test_a_loop_goes_on_after_its_weights_are_freed_or_says_what_it_lacks(cold_shell):
    shell = cold_shell
    # At this rate every round ties, and the last of equals is the best.
    settings = ["train={steps: 1, learning_rate: 1e-6}", "filter.policy=none", "test.enabled=false", "rounds=2"]
    first = shell.run("smoke", *settings, "data.validation=generated:timeline:4", "baseline.enabled=false").json
    name, round_0 = first["run"], first["rounds"][0]["path"]
    weights = weights_of(round_0)
    assert first["best"]["round"] == 1
    assert shell("gc", "--weights", "--yes", "--json").json["freed_bytes"] == len(weights[0])
    assert not list(Path(round_0).glob("*.safetensors"))
    assert len({file.stat().st_ino for file in shell.home.glob("**/step-*/*.safetensors")}) == 1

    further = shell("resume", name, "--set=rounds=3", "--json")
    assert {number for number, _ in further.stages("computed")} == {2}
    shell("export", name)
    for change in ("rounds=1", "select.temperature=0.5"):
        assert "Add `--rerun train`" in shell("resume", name, f"--set={change}", status=2).stderr

    fork = ["--from-round=1", "--set=train.learning_rate=0.01", "--json"]
    assert f"`filterloop resume {name} --rerun train`" in shell("resume", name, *fork, status=2).stderr
    again = shell("resume", name, "--rerun=train", "--json").json
    assert weights_of(again["rounds"][0]["path"]) == weights
    assert (1, "train") in shell("resume", again["run"], *fork).stages("computed")
