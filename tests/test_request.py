import pytest

from filterloop.cli.resume import mention_edited_config
from filterloop.config.loading import save_config
from filterloop.errors import BadInput
from filterloop.records.summary import RoundSummary, RunSummary
from filterloop.store.home import Home
from filterloop.store.runs import RunRecord
from filterloop.tasks.request import Request
from support import config_with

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
