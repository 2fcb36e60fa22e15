import json
from types import SimpleNamespace

import pytest

from common import config_with, infer_job, train_job
from filterloop.api.running import mention_edited_config
from filterloop.config.fields import user_code
from filterloop.config.loading import load_config, save_config
from filterloop.errors import BadInput
from filterloop.records.jobs import JobFolder, MergeJob, TinyModelJob, read_job
from filterloop.records.summary import RunSummary
from filterloop.runtime import reward_models
from filterloop.runtime.workers import _runs_alike

EVALUATION = {
    "model": "ann/base",
    "evaluate": {
        "arms": {"own": {}, "other": {"model": "ann/tuned@v1", "strategy": "best-of-n", "prm": "ann/steps"}},
        "suites": {"sums": {"data": "sums.csv", "reward": [{"model": "ann/judge"}, "own.py:grade"]}},
    },
}


def loaded(folder, settings):
    (folder / "config.yaml").write_text(json.dumps(settings))
    return load_config(str(folder / "config.yaml"))


def test_a_jobs_file_holds_only_its_spec(tmp_path):
    def blocks(job):
        job.write(tmp_path / "job.json")
        return set(type(read_job(tmp_path / "job.json").config).model_fields)

    inference, training = infer_job(tmp_path, tmp_path), train_job(tmp_path, tmp_path)
    merging = MergeJob(config=config_with(), checkpoint=inference.checkpoint, output=tmp_path)
    assert blocks(merging) == {"trust_remote_code", "recovery"}
    assert blocks(training) - blocks(inference) == {"filter", "select"}
    assert not blocks(training) & {"model", "rounds", "per_round", "evaluate", "store"}


def test_only_an_evaluation_does_without_data_and_a_reward(tmp_path):
    config = loaded(tmp_path, EVALUATION)
    assert (config.data.train, config.reward, config.only_evaluates) == ([], [], True)
    assert config.evaluate.suites["sums"].reward[1].name == f"{tmp_path}/own.py:grade"
    save_config(config, tmp_path / "saved.yaml")
    assert load_config(str(tmp_path / "saved.yaml")) == config
    with pytest.raises(BadInput, match=r"reward: this setting is required\n  data.train: this setting is required"):
        loaded(tmp_path, {"model": "ann/base", "reward": []})


def test_an_evaluation_names_the_hubs_models_by_their_commits(tmp_path, monkeypatch):
    monkeypatch.setattr(reward_models, "model_folder", lambda name, revision, **how: tmp_path / f"{revision}-commit")
    config = reward_models.with_evaluated_commits(loaded(tmp_path, EVALUATION))
    other, [judge, _] = config.evaluate.arms["other"], config.evaluate.suites["sums"].reward
    assert (config.revision, other.model) == ("None-commit", "ann/tuned@v1-commit")
    assert (other.prm.model, judge.model) == ("ann/steps@None-commit", "ann/judge@None-commit")


def test_a_mark_on_its_field_makes_a_setting_user_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = config_with("train.loss.kind=own.py:loss", "train.loss.advantage=rloo", "notify=own.py:tell")
    assert dict(user_code(config)) == {"train.loss.kind": f"{tmp_path}/own.py:loss"}


@pytest.mark.parametrize(
    ("flag", "kind"), [("only_scores", "score"), ("evaluates", "evaluate"), ("is_arm", "arm"), (None, "loop")]
)
def test_a_summary_with_only_the_flags_has_its_kind(flag, kind):
    flags = {name: name == flag for name in ("only_scores", "evaluates", "is_arm")}
    summary = RunSummary.model_validate_json(json.dumps({"run": "a", "config": "", "started": ""} | flags))
    assert summary.kind == kind
    assert flags.items() <= summary.model_dump().items()


def test_a_surviving_job_is_taken_over_if_its_spec_is_the_same(tmp_path):
    def job(*overrides):
        return TinyModelJob(output=tmp_path, config=config_with(*overrides))

    job().write((folder := JobFolder(tmp_path)).job)
    assert _runs_alike(folder, job("train.learning_rate=1"))
    assert not _runs_alike(folder, job("recovery.stall_minutes=1"))


def test_what_an_evaluations_run_has_recorded_is_no_edit_of_its_file(tmp_path, capsys):
    recorded = {"reward": "format", "data.train": "generated:nothing:1", "evaluate.arms.other.prm": "ann/steps@abc"}
    recorded["data.validation"] = {}  # as the release that recorded such data has saved it
    save_config(loaded(tmp_path, EVALUATION | recorded), tmp_path / "saved.yaml")
    loaded(tmp_path, EVALUATION)
    summary = RunSummary(run="a", config=str(tmp_path / "config.yaml"), started="")
    mention_edited_config(SimpleNamespace(config=tmp_path / "saved.yaml", summary=lambda: summary))
    assert not capsys.readouterr().err
