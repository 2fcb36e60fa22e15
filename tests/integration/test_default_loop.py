"""A loop whose config leaves validation, a round's length and the length limit to the defaults."""

import pytest
from mlflow import MlflowClient

from filterloop.config.loading import load_config
from shell import Shell

pytestmark = pytest.mark.loop

CONFIG = """
model: generated:tiny
reward: iou
rounds: 1
data: {train: "generated:timeline:200"}
train: {prompts_per_step: 1, group_size: 2}
filter: {policy: none}
infer: {engine: transformers, shards: 1}
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory, warm_shell):
    shell = Shell(tmp_path_factory.mktemp("defaults"), warm_shell.variables | {"FILTERLOOP_HOME": str(warm_shell.home)})
    (shell.folder / "mine.yaml").write_text(CONFIG)
    return shell, shell.run("mine.yaml").json


def cached(shell, *overrides):
    stages = shell("run", "mine.yaml", "--dry-run", "--json", *(f"--set={one}" for one in overrides)).json["stages"]
    return {stage["name"] for stage in stages if stage["state"] == "cached"}


def test_the_run_has_a_baseline_and_records_what_it_decided(finished):
    shell, summary = finished
    assert summary["baseline"] is not None
    assert summary["rounds"][0]["pool"] == 180
    assert summary["rounds"][0]["path"].endswith("step-000100")
    saved = load_config(str(shell.home / "runs" / summary["run"] / "config.yaml"))
    assert (saved.prompt.max_completion_tokens, saved.train.steps, saved.undecided) == (512, 100, set())
    logged = MlflowClient(f"sqlite:///{shell.home}/mlflow/mlflow.db").get_run(summary["mlflow_run"]).data.params
    assert (logged["prompt.max_completion_tokens"], logged["train.steps"]) == ("512", "100")


def test_a_resume_computes_nothing_and_sees_no_edit(finished):
    shell, summary = finished
    resumed = shell("resume", summary["run"], "--json")
    assert resumed.stages("computed") == []
    assert "now differs" not in resumed.stderr


def test_its_stages_serve_the_same_values_and_not_the_earlier_defaults(finished):
    shell, _ = finished
    assert "train" in cached(shell, "train.steps=100", "prompt.max_completion_tokens=512")
    assert cached(shell, "train.steps=null") == {"model", "intake", "baseline"}
    assert cached(shell, "prompt.max_completion_tokens=256") == {"model"}
    assert cached(shell, "data.validation=null") == {"model"}


@pytest.mark.slow
def test_a_setting_that_needs_validation_is_refused_if_none_is_held_out(finished):
    refused = finished[0].run("mine.yaml", "data.limit=8", "select.patience=1", status=2)
    assert "need data.validation" in refused.json["reason"]
    assert "none is held out of these 8 samples" in refused.json["reason"]


@pytest.mark.slow
def test_scoring_holds_nothing_out(finished):
    scored = finished[0]("score", "mine.yaml", "--json", "--set=score={rollouts: 1, temperature: 0}")
    assert len(scored.json["samples"]) == 200
