"""Which folders gc takes for garbage, given records of runs."""

import subprocess
import sys

import pytest

from filterloop.records.summary import Best, RunSummary, StageSummary
from filterloop.store.garbage import find_garbage, remove_garbage
from filterloop.store.home import Home
from filterloop.store.runs import RunRecord
from filterloop.tasks.reward_models import score_model_folders
from support import config_with


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


def record(home, name, *folders, **fields):
    for folder in folders:
        (home.subfolder(folder) / "file").write_text("content")
    stages = [StageSummary(round=0, name="train", state="computed", path=str(home.folder / f)) for f in folders]
    written = RunRecord(home, RunSummary(run=name, config="smoke", started=name, stages=stages, **fields))
    written.files.set_attempt_aside()
    with written.alive():
        return written


def garbage(home, *forgetting):
    return [str(item.folder.relative_to(home.folder)) for item in find_garbage(home, forgetting)]


def test_a_forgotten_run_keeps_its_best_model_and_what_it_shares(home):
    best = Best(round=0, validation=1, path=f"{home.folder}/stages/train-a-1/checkpoints/step")
    record(home, "1", "stages/train-a-1", "stages/infer-b-1", "stages/intake-c-1", "work/train-d", best=best)
    record(home, "2", "stages/intake-c-1", state="completed")
    assert garbage(home) == []
    assert garbage(home, "1") == ["stages/infer-b-1", "work/train-d"]


@pytest.mark.parametrize(("state", "expected"), [("failed", []), ("completed", ["stages/infer-b-1", "work/train-d"])])
def test_a_resume_needs_the_runs_before_it_until_it_has_caught_up(home, state, expected):
    record(home, "1", "stages/infer-b-1", "work/train-d", state="failed")
    record(home, "2", resumes="1", state="failed")
    record(home, "3", resumes="2", state=state)
    assert garbage(home, "1", "2") == expected


def test_a_retry_that_fails_at_once_still_needs_the_stages_of_its_first_attempt(home):
    record(home, "1", "stages/infer-b-1", state="completed")
    record(home, "1", attempt=2, state="failed")
    assert garbage(home) == []


def test_what_a_run_has_claimed_since_the_list_was_shown_is_spared(home):
    for folder in ("stages/infer-b-1", "stages/infer-c-1"):
        (home.subfolder(folder) / "file").write_text("content")
    shown = find_garbage(home)
    record(home, "1", "stages/infer-b-1")
    assert remove_garbage(home, shown) == len("content")
    assert [folder.name for folder in home.folder.glob("stages/*")] == ["infer-b-1"]


def test_downloads_go_unless_a_run_is_running(home):
    (home.subfolder("downloads/abc") / "rows.csv").write_text("content")
    shown = find_garbage(home)
    with record(home, "1").alive():
        assert (garbage(home), remove_garbage(home, shown)) == ([], 0)
    assert remove_garbage(home, shown) == len("content")
    assert not home.downloads.exists()


def test_downloads_stay_while_a_single_step_may_read_them(home, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer\nOne and one?,2\n")
    source = (tmp_path / "rows.csv").as_uri()
    step = f"from filterloop.api.inspecting import inspect; inspect({source!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", step], env={"FILTERLOOP_HOME": str(home.folder)}, **pipes) as reader:
        assert reader.stdout.readline()
        assert find_garbage(home) == []
        reader.kill()
    assert [found.folder for found in find_garbage(home)] == [home.downloads]


def test_a_reward_model_outlives_its_run_while_another_uses_it(home):
    record(home, "1", "stages/reward_model-a-1", "stages/sft-b-1", state="completed")
    model = home.folder / "stages/reward_model-a-1/model"
    for setting in (f"reward={{model: {model}}}", f"evaluate.arms={{a: {{strategy: best-of-n, prm: {model}}}}}"):
        record(home, "2", score_models=score_model_folders(config_with(setting)))
        assert garbage(home, "1") == ["stages/sft-b-1"]
