"""Naming, comparing and removing real runs, from the command line and from Python."""

import json
from pathlib import Path

import pytest

from filterloop.api.results import load

pytestmark = pytest.mark.loop

# A notebook's cell runs inside an event loop, without a terminal, and with colours forced on.
NOTEBOOK = """
import asyncio, json, signal, sys
from filterloop.api.running import run
from filterloop.errors import BadInput

async def cell():
    handler = signal.getsignal(signal.SIGTERM)
    try:
        run({"model": "generated:tiny", "round": 1})
    except BadInput as error:
        refusal = str(error)
    result = run({"extends": "smoke", "per_round": {1: {"train.learning_rate": 2.5e-3}}}, name="from python")
    assert "prefect" not in sys.modules and signal.getsignal(signal.SIGTERM) == handler
    print(json.dumps({"refusal": refusal, "id": result.id, "state": result.state, "best": result.best_model}))

asyncio.run(cell())
"""


def test_a_run_from_a_notebook_is_read_compared_and_removed_by_its_name(warm_shell, smoke, monkeypatch):
    """No other test may use its learning rate, or that run would still need the second round."""
    printed = warm_shell.with_variables(FORCE_COLOR="1")("-c", NOTEBOOK, program="python")
    assert printed.json["refusal"].startswith("The config has settings that cannot be used")
    assert "round 0 train: cached" in printed.stderr
    assert "\x1b" not in printed.stderr

    monkeypatch.setenv("FILTERLOOP_HOME", str(warm_shell.home))
    result = load("from python")
    assert [result.id, "completed", result.best_model] == [printed.json[key] for key in ("id", "state", "best")]
    rounds, ledger, rollouts = result.rounds(), result.ledger(), result.rollouts()
    assert rounds["validation"].tolist() == [row["validation"] for row in result.summary["rounds"]]
    assert ledger.groupby("round")["kept"].sum().tolist() == rounds["kept"].tolist()
    assert rollouts.groupby("round")["completion_tokens"].sum().tolist() == rounds["training.generated_tokens"].tolist()
    assert set(result.rollouts(step=1)["sample_id"]) < set(result.ledger(0)["id"])

    found = warm_shell("diff", smoke.json["run"], "from python", "--json").json
    assert found["settings"] == {"per_round.1.train.learning_rate": [None, 2.5e-3]}
    assert found["diverges_at"]["stage"] == "round 1 train"
    before, after = found["results"]["test.best"]
    assert found["test_difference"]["mean"] == pytest.approx(after - before)

    first, second = map(Path, rounds["path"])
    warm_shell("rm", "from python", "--yes")
    assert (first.exists(), second.exists()) == (True, False)
    assert all(Path(stage["path"]).is_dir() for stage in smoke.json["stages"])


@pytest.mark.slow
def test_a_fork_goes_on_after_the_run_that_it_forks_was_removed(cold_shell):
    shell = cold_shell
    parent = shell("run", "smoke", "--name=parent", "--set=train.lora={}", "--json")
    fork = shell("resume", "parent", "--from-round=1", "--name=fork", "--set=train.learning_rate=0.01", "--json")
    shell("rm", "parent", "--yes")
    assert not parent.folder(1, "train").exists()
    resumed = shell("resume", "fork", "--json")
    assert (resumed.stages("computed"), resumed.json["name"]) == ([], "fork")
    assert resumed.json["best"] == fork.json["best"]
    shell("export", "fork", "--round=1", "--out=out")
    assert shell("report", "fork", "--json").json["left_out"] == []
    shell("rm", "fork", "--yes")
    assert [
        path for name in ("runs", "stages", "work", "mlflow/artifacts") for path in shell.home.glob(f"{name}/*")
    ] == []


@pytest.mark.slow
def test_a_sweep_shares_its_stages_and_gives_each_arm_its_own_training_settings(warm_shell, smoke):
    arms = ["train.learning_rate=1e-3", "none train.group_size=8"]
    found = warm_shell("compare", "smoke", "--seeds=2", "--json", *(f"--arm={arm}" for arm in arms)).json
    own, *others = found["arms"]
    assert [arm["name"] for arm in others] == arms

    def cost(arm):
        return arm["compute"]["generated_tokens"] + 3 * arm["compute"]["trained_tokens"]

    for arm, (setting, value) in zip(others, [("learning_rate", 1e-3), ("group_size", 8)], strict=True):
        assert arm["difference"]["mean"] == pytest.approx(own["test"] - arm["test"])
        assert cost(arm) == pytest.approx(cost(own), rel=0.1)
        stages = json.loads((warm_shell.home / "runs" / arm["runs"][0]["run"] / "summary.json").read_text())["stages"]
        assert {stage["state"] for stage in stages if stage["name"] in ("model", "intake", "baseline")} == {"cached"}
        for stage in (stage for stage in stages if stage["name"] == "train"):
            trained_with = json.loads(Path(stage["path"], "key.json").read_text())["inputs"]["train"]
            assert trained_with.get(setting, 8) == value
