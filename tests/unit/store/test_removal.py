"""What `rm` frees and what it must leave, given records of runs."""

import json

import pytest

from filterloop.records.summary import Best, Fork
from filterloop.runtime.request import Request
from filterloop.store.home import Home
from filterloop.store.tracking.mlflow import Tracking
from stored_runs import command, finished, publishing, record_run, write_model


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return Home(tmp_path)


def trained(home, number, base=None):
    """Return a train stage's folder and its checkpoint."""
    with publishing(home, "train", number) as folder:
        return folder, write_model(folder / "checkpoints/step-000001", base=base)


def loop(home, run_id, *trainings, **fields):
    stages = [finished(folder, number) for number, (folder, _) in enumerate(trainings)]
    best = Best(round=0, validation=1, path=str(trainings[-1][1])) if trainings else None
    return record_run(home, run_id, **{"stages": stages, "best": best} | fields)


def give_name(run, name):
    with run.alive():
        run.update(name=name)


def stored(home):
    return sorted(home.folder.glob("stages/*")), sorted(folder.name for folder in home.folder.glob("runs/*"))


def listed():
    return [run["run"] for run in json.loads(command("runs", "--json"))["runs"]]


def test_it_says_what_it_would_free_and_then_frees_the_model_but_no_shared_stage(home):
    shared, own, unrelated = (trained(home, number) for number in range(3))
    loop(home, "1", shared, own)
    loop(home, "2", shared)
    curves = [home.subfolder(f"tensorboard/{name}") for name in ("1", "1-attempt-2", "12")]
    before, shown = stored(home), json.loads(command("rm", "1", "--json"))
    assert "which other runs need: 2." in command("rm", "1")
    assert (stored(home), shown["removed"], shown["freed_bytes"]) == (before, False, 0)
    size = sum(file.stat().st_size for file in own[0].rglob("*") if file.is_file())
    assert json.loads(command("rm", "1", "--yes", "--json"))["freed_bytes"] == shown["bytes"] == size
    assert stored(home) == ([shared[0], unrelated[0]], ["2"])
    assert [folder.exists() for folder in curves] == [False, False, True]


def test_a_name_removes_all_the_runs_that_have_it_and_a_forgotten_run_loses_its_model(home):
    stage = trained(home, 0)
    give_name(loop(home, "1", stage), "mine")
    give_name(loop(home, "2", stage, resumes="1"), "mine")
    command("gc", "--keep", 0, "--yes")
    assert stage[1].exists()
    command("rm", "mine", "--yes")
    assert stored(home) == ([], [])


def test_a_fork_keeps_its_first_rounds_and_the_record_of_their_settings(home):
    first, second, other = (trained(home, number) for number in range(3))
    parent = loop(home, "1", first, second)
    fork = loop(home, "2", first, other, resumes="1", fork=Fork(run="1", round=1))
    command("rm", "1", "--yes")
    command("gc", "--yes")
    assert (stored(home)[0], listed()) == ([first[0], other[0]], ["2"])
    assert fork.files.owner_of_round(0).config.exists()
    assert fork.files.owner_of_round(0) == parent.files
    assert Request(resume="2").resolve(home).fork.run == "1"
    assert "There is no run '1'" in command("resume", "1", status=2)
    command("rm", "2", "--yes")
    assert stored(home) == ([], [])


def test_an_unfinished_resume_keeps_what_it_has_yet_to_claim(home):
    stage = trained(home, 0)
    loop(home, "1", stage)
    loop(home, "2", resumes="1", state="failed")
    assert json.loads(command("rm", "1", "--yes", "--json"))["kept_for"] == ["2"]
    command("gc", "--yes")
    assert stage[1].exists()
    command("rm", "2", "--yes")
    assert stored(home) == ([], [])


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_model_stays_while_it_is_the_base_of_another_runs_adapter(home, is_forgotten):
    base = trained(home, 0)
    loop(home, "1", base)
    loop(home, "2", trained(home, 1, base=base[1]), starting_model=[str(base[1])])
    if is_forgotten:
        command("gc", "--forget", "2", "--yes")
    command("rm", "1", "--yes")
    command("gc", "--weights", "--yes")
    assert (base[1] / "model.safetensors").exists()
    command("rm", "2", "--yes")
    assert stored(home) == ([], [])


def test_a_users_own_model_and_folders_are_left_alone(home):
    model = write_model(home.folder / "work/mine")
    for name in ("removed", "forgotten"):
        (home.subfolder("runs/mine") / name).touch()
    loop(home, "1", best=Best(round=None, validation=1, path=str(model)), starting_model=[str(model)])
    command("rm", "1", "--yes")
    assert (model / "model.safetensors").exists()
    assert stored(home)[1] == ["mine"]


@pytest.mark.parametrize(
    ("overrides", "fields", "removed", "cause"),
    [
        ([], {}, "2", "filterloop stop 2"),
        ([], {"kind": "arm", "pid": 7}, "1", "a comparison that is still running"),
        (["evaluate.arms={a: {run: mine}}"], {"kind": "evaluate"}, "1", "being evaluated by run 2"),
    ],
)
def test_a_live_run_and_what_it_will_read_are_refused(home, overrides, fields, removed, cause):
    give_name(loop(home, "1", trained(home, 0), kind="arm", pid=7), "mine")
    before = stored(home)[0]
    with record_run(home, "2", *overrides, state="running", **fields).alive():
        assert cause in command("rm", removed, "--yes", status=2)
    assert (stored(home)[0], listed()) == (before, ["1", "2"])


def test_a_damaged_run_blocks_the_removal_of_others_and_can_be_removed_itself(home):
    loop(home, "1", trained(home, 0))
    loop(home, "2", trained(home, 1)).files.summary_file.write_text("{")
    assert "may need any stage" in command("rm", "1", "--yes", status=2)
    assert "`filterloop gc` frees those" in command("rm", "1", "2", "--yes")
    command("gc", "--yes")
    assert stored(home) == ([], [])


@pytest.mark.lengthy
def test_a_registered_model_stays_until_its_version_is_deleted_and_mlflow_loses_the_run(home):
    tracking, (earlier, best) = Tracking(home), (trained(home, number) for number in range(2))
    own, *of_stages = (tracking.start(name, {}, {}) for name in ("loop", "train", "train"))
    stages = [
        finished(one[0]).model_copy(update={"mlflow_run": run})
        for one, run in zip((earlier, best), of_stages, strict=True)
    ]
    tracking.client.create_registered_model("mine")
    tracking.client.create_model_version("mine", f"runs:/{of_stages[1]}/model", of_stages[1])
    loop(home, "1", earlier, best, stages=stages, mlflow_run=own, registered="models:/mine/1")

    def states():
        return [tracking.client.get_run(run).info.lifecycle_stage for run in (own, *of_stages)]

    assert "models:/mine/1" in command("rm", "1", "--yes")
    command("gc", "--weights", "--yes")
    assert (best[1] / "model.safetensors").exists()
    assert (earlier[0].exists(), listed(), states()) == (False, [], ["deleted", "deleted", "active"])
    tracking.client.delete_model_version("mine", "1")
    command("rm", "1", "--yes")
    assert (stored(home), states()) == (([], []), ["deleted"] * 3)
