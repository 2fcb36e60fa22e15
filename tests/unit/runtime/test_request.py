from pathlib import Path
from types import SimpleNamespace

import pytest

from common import config_with
from filterloop.api.running import mention_edited_config, run_to_resume
from filterloop.cli.export import export_run
from filterloop.cli.logs import show_logs
from filterloop.config.loading import save_config
from filterloop.errors import BadInput
from filterloop.records.intake import Splits
from filterloop.records.samples import write_pool
from filterloop.records.summary import RoundSummary, RunSummary, StageSummary
from filterloop.report.tables import require_writable
from filterloop.runtime.kept_rounds import mention_trained_test_samples
from filterloop.runtime.request import Request
from filterloop.store.home import Home
from filterloop.store.runs import RunRecord, find_run
from stored_runs import config_of_defaults

ROW = RoundSummary(
    round=0, pool=1, kept=1, dropped={}, validation=1, validation_sets={}, validation_sources={}, accepted=True, path=""
)


def record(home, name, **fields):
    written = RunRecord(home, RunSummary(run=name, config="smoke", started=name, state="failed", **fields))
    with written.alive():
        save_config(config_with("model=some/model", "revision=abc"), written.files.config)


def test_a_resume_keeps_the_models_commit_unless_the_model_changes(tmp_path):
    record(home := Home(tmp_path), "1")
    assert Request(resume="1").resolve(home).config.revision == "abc"
    assert Request(resume="1", overrides=["model=another/model"]).resolve(home).config.revision is None


def test_from_round_points_to_the_run_that_has_the_rounds(tmp_path):
    record(home := Home(tmp_path), "1", rounds=[ROW])
    record(home, "2", resumes="1")
    with pytest.raises(BadInput, match=r"run 2 has finished 0 rounds.*filterloop resume 1"):
        Request(resume="2", from_round=1).resolve(home)


def test_a_reward_models_noted_commit_is_not_taken_for_an_edit(tmp_path, capsys):
    (file := tmp_path / "mine.yaml").write_text("extends: smoke\nreward: {model: some/judge}")
    written = RunRecord(Home(tmp_path), RunSummary(run="1", config=str(file), started="", state="failed"))
    with written.alive():
        save_config(config_with("reward={model: some/judge@abc}"), written.files.config)
    mention_edited_config(written.files)
    assert not capsys.readouterr().err
    file.write_text("extends: smoke\nreward: {model: another/judge}")
    mention_edited_config(written.files)
    assert "now differs from this run in reward." in capsys.readouterr().err


def test_a_critics_noted_commit_is_not_taken_for_an_edit(tmp_path, capsys):
    settings = "train={algorithm: ppo, ppo: {critic: some/critic%s}}"
    written = RunRecord(Home(tmp_path), RunSummary(run="1", config="smoke", overrides=[settings % ""], started=""))
    with written.alive():
        save_config(config_with(settings % "@abc"), written.files.config)
    mention_edited_config(written.files)
    assert not capsys.readouterr().err


def test_the_defaults_of_an_earlier_release_are_not_taken_for_an_edit(tmp_path, capsys):
    earlier = "data.validation=null", "train.learning_rate=1e-6", "train.epochs=1", "prompt.max_completion_tokens=256"
    file, config = config_of_defaults(tmp_path, "train.lora={}", *earlier)
    written = RunRecord(Home(tmp_path), RunSummary(run="1", config=file, overrides=["train.lora={}"], started=""))
    with written.alive():
        save_config(config, written.files.config)
    mention_edited_config(written.files)
    assert not capsys.readouterr().err
    Path(file).write_text(Path(file).read_text() + "train: {learning_rate: 1e-5}")
    mention_edited_config(written.files)
    assert "now differs from this run in train.learning_rate." in capsys.readouterr().err


def test_an_arm_of_a_comparison_is_resumed_or_exported_only_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path))
    record(Home(tmp_path), "1", is_arm=True)
    with pytest.raises(BadInput, match="`filterloop compare` is repeated"):
        run_to_resume(None)
    with pytest.raises(BadInput, match="may be a control"):
        export_run(None, tmp_path / "out", None, None, False, True, False)
    assert run_to_resume("1").name == "1"


def test_test_samples_that_an_earlier_run_trained_on_are_reported(tmp_path):
    earlier, now = Splits(tmp_path / "earlier"), Splits(tmp_path / "now")
    write_pool(earlier.first_pool, ["a", "b"])
    write_pool(now.file("test"), ["b", "c", "d"])
    stage = StageSummary(round=None, name="intake", state="computed", path=str(earlier.folder))
    record(home := Home(tmp_path), "1", stages=[stage])
    said, data = [], SimpleNamespace(splits=now, report=SimpleNamespace(test=3))
    for test in ("3", "own.jsonl"):
        run = SimpleNamespace(config=config_with(f"data.test={test}"), display=SimpleNamespace(say=said.append))
        mention_trained_test_samples(run, data, find_run(home, "1"))
    assert [line.partition(",")[0] for line in said] == ["1 of the 3 test samples were training samples of run 1"]


def test_scores_do_not_replace_a_data_file_that_a_pattern_names(tmp_path):
    (file := tmp_path / "a.jsonl").write_text("{}")
    with pytest.raises(BadInput, match="would be lost"):
        require_writable(file, config_with(f"data.train={tmp_path}/*.jsonl"))


def test_a_killed_workers_unfinished_line_is_shown(tmp_path, capsys):
    (job := tmp_path / "stage/jobs/train").mkdir(parents=True)
    (job / "worker.1.log").write_bytes(b"10%\r20%\nfatal")
    stage = StageSummary(round=0, name="train", state="failed", path=str(tmp_path / "stage"))
    record(home := Home(tmp_path), "1", stages=[stage])
    show_logs(find_run(home, "1"), follow=False, workers=True)
    assert capsys.readouterr().out.splitlines() == [f"train part 1: {line}" for line in ("10%", "20%", "fatal")]
