"""Which folders gc takes for garbage, given records of runs."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from common import config_with
from filterloop.records.summary import Best, RunSummary, StageSummary
from filterloop.runtime.reward_models import score_model_folders
from filterloop.runtime.ui.controls import close_dead_runs
from filterloop.store.gc import garbage as garbage_module
from filterloop.store.gc.garbage import find_garbage, remove_garbage
from filterloop.store.home import Home
from filterloop.store.runs import RunRecord
from stored_runs import command

TRAIN = "stages/train-aaaaaaaaaaaaaaaa-aaaaaaaa"
INFER = "stages/infer-bbbbbbbbbbbbbbbb-bbbbbbbb"
INTAKE = "stages/intake-cccccccccccccccc-cccccccc"
WORK = "work/train-dddddddddddddddd"
OTHER_INFER = "stages/infer-cccccccccccccccc-cccccccc"
REWARD_MODEL = "stages/reward_model-aaaaaaaaaaaaaaaa-aaaaaaaa"
SFT = "stages/sft-bbbbbbbbbbbbbbbb-bbbbbbbb"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path))
    return Home(tmp_path)


def make_stage(home, name):
    key = {"format_version": 1, "stage": Path(name).name.partition("-")[0], "version": 1, "inputs": {}}
    (home.subfolder(name) / "key.json").write_text(json.dumps(key))
    return home.folder / name


def make_download(home, content="content"):
    (home.folder / ".downloads.lock").touch()
    (file := home.subfolder(f"downloads/{'e' * 64}") / "rows.csv").write_text(content)
    return file


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def record(home, name, *folders, **fields):
    for folder in folders:
        make_stage(home, folder)
    stages = [StageSummary(round=0, name="train", state="computed", path=str(home.folder / f)) for f in folders]
    written = RunRecord(home, RunSummary(run=name, config="smoke", started=name, stages=stages, **fields))
    written.files.set_attempt_aside()
    with written.alive():
        return written


def garbage(home, *forgetting):
    return [str(item.folder.relative_to(home.folder)) for item in find_garbage(home, forgetting)]


def test_a_forgotten_run_keeps_its_best_model_and_what_it_shares(home):
    best = Best(round=0, validation=1, path=f"{home.folder}/{TRAIN}/checkpoints/step")
    record(home, "1", TRAIN, INFER, INTAKE, WORK, best=best)
    record(home, "2", INTAKE, state="completed")
    assert garbage(home) == []
    assert garbage(home, "1") == [INFER, WORK]


@pytest.mark.parametrize(("state", "expected"), [("failed", []), ("completed", [INFER, WORK])])
def test_a_resume_needs_the_runs_before_it_until_it_has_caught_up(home, state, expected):
    record(home, "1", INFER, WORK, state="failed")
    record(home, "2", resumes="1", state="failed")
    record(home, "3", resumes="2", state=state)
    assert garbage(home, "1", "2") == expected


def test_a_retry_that_fails_at_once_still_needs_the_stages_of_its_first_attempt(home):
    record(home, "1", INFER, state="completed")
    record(home, "1", attempt=2, state="failed")
    assert garbage(home) == []


def test_what_a_run_has_claimed_since_the_list_was_shown_is_spared(home):
    for folder in (INFER, OTHER_INFER):
        make_stage(home, folder)
    shown = find_garbage(home)
    record(home, "1", INFER)
    assert remove_garbage(home, shown) == shown[1].size > 0
    assert list(home.folder.glob("stages/*")) == [home.folder / INFER]


def test_downloads_go_unless_a_run_is_running(home):
    make_download(home)
    shown = find_garbage(home)
    with record(home, "1").alive():
        assert (garbage(home), remove_garbage(home, shown)) == ([], 0)
    assert remove_garbage(home, shown) == len("content")
    assert not any(home.downloads.iterdir())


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
    record(home, "1", REWARD_MODEL, SFT, state="completed")
    model = home.folder / REWARD_MODEL / "model"
    for setting in (f"reward={{model: {model}}}", f"evaluate.arms={{a: {{strategy: best-of-n, prm: {model}}}}}"):
        record(home, "2", score_models=score_model_folders(config_with(setting)))
        assert garbage(home, "1") == [SFT]


def test_the_users_own_folders_in_the_home_are_left_alone(home):
    like_ours = ["work/trial-0123456789abcdef/out", f"{TRAIN}-backup/key.json", f"downloads/{'f' * 64}/more/file"]
    for name in ("work/thesis/draft.tex", "work/todo", "stages/one/key.json", "downloads/film.mp4", *like_ours):
        (home.subfolder(str(Path(name).parent)) / Path(name).name).write_text("mine")
    (home.subfolder("runs/mine") / "summary.json").write_text('{"accuracy": 1}')
    (home.folder / OTHER_INFER).symlink_to(make_stage(home, f"another-store/{OTHER_INFER}"))
    theirs = contents(home.folder)
    record(home, "1", INFER, WORK, state="completed", starting_model=[str(home.folder / "work/thesis")])
    ours = [home.folder / INFER, home.folder / WORK, make_stage(home, INTAKE), make_download(home)]
    command("gc", "--keep", 0, "--yes")
    assert contents(home.folder).items() >= theirs.items()
    assert [path for path in ours if path.exists()] == []
    assert [file.name for file in home.folder.glob("runs/mine/*")] == ["summary.json"]


def test_a_folder_that_looks_like_a_download_stays_if_nothing_was_ever_fetched(home):
    file = make_download(home)
    (home.folder / ".downloads.lock").unlink()
    for _ in range(2):
        command("gc", "--yes")
    assert file.exists()


def test_a_model_that_a_run_names_through_a_link_is_kept(home):
    (home.folder / "latest").symlink_to(make_stage(home, SFT))
    record(home, "1", starting_model=[str(home.folder / "latest/model")])
    assert garbage(home) == []


def test_each_runs_record_is_read_a_fixed_number_of_times(home, monkeypatch):
    def readings(count):
        for number in range(count):
            record(home, f"{count}-{number}", f"stages/infer-{count:08x}{number:08x}-00000000", state="completed")
        read = []
        with monkeypatch.context() as patch:
            patch.setattr(RunSummary, "read", lambda file: read.append(file) or original(file))
            command("gc", "--keep", 0, "--yes")
        assert not any(home.folder.glob("stages/*"))
        return max(map(read.count, read))

    original = RunSummary.read
    assert readings(20) == readings(2)


@pytest.mark.parametrize("has_begun", [False, True])
def test_what_a_run_claims_in_the_middle_of_a_removal_is_spared(home, monkeypatch, has_begun):
    def claim(folder):
        if not has_begun:
            running.enter_context(run.alive())
        run.add_stage(StageSummary(round=0, name="infer", state="cached", path=str(second)))

    _, second = make_stage(home, INFER), make_stage(home, OTHER_INFER)
    run = RunRecord(home, RunSummary(run="1", config="smoke", started="1"))
    monkeypatch.setattr(garbage_module, "_remove_stage", claim)
    with ExitStack() as running:
        if has_begun:
            running.enter_context(run.alive())
        shown = find_garbage(home)
        assert (len(shown), remove_garbage(home, shown)) == (2, shown[0].size)


@pytest.mark.parametrize("damage", [b"", b'{"run": "1", "con', b"[]", b"\0\xff" * 9, None])
def test_a_damaged_summary_breaks_no_other_run_and_its_stages_stay(home, damage):
    damaged = record(home, "1", TRAIN, INFER, state="completed").files
    damaged.config.touch()
    damaged.state_before(1).parent.mkdir()
    best = {"model": str(home.folder / TRAIN / "checkpoints/step-000001"), "adapter": None}
    damaged.state_before(1).write_text(json.dumps({"state": {"best": best}}))
    damaged.summary_file.unlink()
    if damage is not None:
        damaged.summary_file.write_bytes(damage)
    record(home, "9", INFER, state="completed")
    assert json.loads(command("status", "--json"))["run"] == "9"
    assert f"{damaged.summary_file} cannot be read" in command("status", "1", status=2)
    assert "--forget 1 gives it up" in command("gc", "--keep", 0, "--yes")
    assert len(list(home.folder.glob("stages/*"))) == 2
    command("gc", "--forget", 1, "--yes")
    assert list(home.folder.glob("stages/*")) == [home.folder / TRAIN]


def test_a_run_can_start_beside_a_damaged_record_and_a_folder_of_the_users(home):
    record(home, "1").files.summary_file.write_text("{")
    (home.subfolder("runs/mine") / "summary.json").write_text("{}")
    ended = record(home, "2", state="failed").files
    close_dead_runs(home)
    assert list(home.folder.glob("runs/*/closed")) == [ended.closed_mark]


def test_an_older_run_is_not_taken_for_a_damaged_latest_one(home):
    record(home, "1", state="completed")
    record(home, "2", state="completed").files.summary_file.write_text("{")
    for name in ("status", "export", "resume"):
        assert "Run 2 may be the latest" in command(name, status=2)
    command("status", "1")
    command("gc", "--forget", 2, "--yes")
    assert json.loads(command("status", "--json"))["run"] == "1"
