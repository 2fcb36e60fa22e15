import os
import shutil
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

from common import config_with
from filterloop.config.operation import StoreConfig
from filterloop.errors import BadInput, InputChanged
from filterloop.files.hashing import digest_of
from filterloop.records.summary import RunSummary
from filterloop.runtime.keys import rendering_inputs
from filterloop.store.cache import Key, StageCache
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.hub import find_model
from filterloop.store.key_changes import may_be_an_upgrade
from filterloop.store.runs import RunRecord, find_run
from filterloop.store.tracking.mlflow import Tracking
from filterloop.store.user_code import fingerprint

KEY = Key("train", 1, {"train": {"learning_rate": 1e-5}, "R1@0.5": "x" * 7000})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Home(tmp_path_factory.mktemp("home"))


class Stages:
    def __init__(self, home, name):
        self.said = []
        self.key = Key("train", 1, {**KEY.inputs, "test": name})
        self.tracking = Tracking(home)
        self.cache = StageCache(home, StoreConfig(), self.tracking, Digests(home), self.said.append)
        self.mlflow = MlflowClient(home.tracking_uri)

    def compute(self, build=lambda workspace: (workspace.output / "weights").write_text("whole")):
        return self.cache.compute(self.key, "train", self.tracking.start("loop", {}, {}), build)

    def find(self):
        return self.cache.find(self.key)


@pytest.fixture
def stages(home, request):
    return Stages(home, request.node.name)


def test_a_key_covers_a_models_additional_chat_templates(home, tmp_path):
    def inputs():
        return rendering_inputs(SimpleNamespace(digests=Digests(home)), tmp_path, None)

    found = [inputs()]
    assert found == [{}], "old keys must hold"
    (tmp_path / "additional_chat_templates").mkdir()
    for text in ("one", "two"):
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(text)
        found.append(inputs())
    assert len(set(map(digest_of, found))) == 3


def test_a_key_ignores_order_and_nothing_else():
    assert Key("train", 1, dict(reversed(KEY.inputs.items()))).digest == KEY.digest
    assert len({key.digest for key in (KEY, Key("train", 2, KEY.inputs), Key("infer", 1, KEY.inputs))}) == 3


def test_a_stage_is_found_once_it_is_whole(stages):
    def fails(workspace):
        (workspace.output / "weights").write_text("half")
        raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        stages.compute(fails)
    assert stages.find() is None
    assert stages.compute() == stages.find()


def test_a_deleted_copy_comes_back_from_mlflow(stages):
    shutil.rmtree(stages.compute().folder)
    assert (stages.find().folder / "weights").read_text() == "whole"


def test_a_deleted_file_comes_back_from_mlflow(stages):
    (stages.compute().folder / "weights").unlink()
    assert (stages.find().folder / "weights").read_text() == "whole"


def test_a_stage_whose_mlflow_run_is_deleted_is_computed_again(stages):
    first = stages.compute()
    stages.mlflow.delete_run(first.mlflow_run)
    assert stages.find() is None
    assert first != stages.compute() == stages.find()


def test_a_stage_that_was_published_but_not_yet_recorded_is_not_lost(stages):
    published = stages.compute()
    stages.mlflow.update_run(published.mlflow_run, status="KILLED")
    assert stages.find() == published
    assert stages.mlflow.get_run(published.mlflow_run).info.status == "FINISHED"


@pytest.mark.parametrize("content", ["who", "wrong"])
def test_a_changed_file_is_never_used(stages, content):
    (stages.compute().folder / "weights").write_text(content)
    assert stages.find() is None
    assert "weights has changed" in stages.said[0]


def test_a_large_file_is_read_once_and_again_when_it_changes(tmp_path, monkeypatch):
    digests, file = Digests(Home(tmp_path)), tmp_path / "large"
    file.write_bytes(b"a" * (9 << 20))
    first, status = digests.file(file), file.stat()
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert digests.file(file) == first
        os.link(file, tmp_path / "as-an-artifact")
        assert digests.file(file) == first
    file.write_bytes(b"b" * (9 << 20))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Digests(Home(tmp_path)).file(file) != first
    with pytest.raises(InputChanged, match="large was edited during the run"):
        digests.file(file)


def test_an_edit_costs_only_the_progress_made_since(stages):
    def edited_midway(workspace):
        for name in ("old", "new"):
            (workspace.folder / name).write_text("")
        os.utime(workspace.folder / "old", (50, 50))
        changed = InputChanged("edited")
        changed.unchanged_until = 100
        raise changed

    with pytest.raises(InputChanged):
        stages.compute(edited_midway)
    assert {file.name for file in stages.cache.work_folder(stages.key).iterdir()} == {"old", "output"}


def test_a_users_function_is_known_by_its_code_and_what_that_imports(tmp_path):
    def of(folder):
        return fingerprint(f"{folder}/reward.py:grade", Digests(Home(tmp_path)))

    folder = tmp_path / "project"
    (folder / "tools").mkdir(parents=True)
    (folder / "reward.py").write_text("def grade():\n    from tools import parse")
    (folder / "tools/parse.py").write_text("from .limits import MOST")
    (folder / "tools/limits.py").write_text("MOST = 1")
    first = of(folder)
    (folder / "unrelated.py").write_text("")
    assert of(shutil.copytree(folder, tmp_path / "moved")) == first
    (folder / "tools/limits.py").write_text("MOST = 2")
    assert of(folder) != first


def test_a_run_whose_process_has_gone_shows_as_failed(tmp_path):
    record = RunRecord(Home(tmp_path), RunSummary(run="12345678", config="smoke", started="now"))
    with record.alive():
        assert find_run(Home(tmp_path)).summary().state == "running"
    assert find_run(Home(tmp_path)).summary().state == "failed"


def test_a_newer_format_is_refused_not_misread(tmp_path):
    (tmp_path / "summary.json").write_text('{"format_version": 2, "run": "a", "config": "b", "started": "c"}')
    with pytest.raises(BadInput, match="A newer filterloop wrote this"):
        RunSummary.read(tmp_path / "summary.json")


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"base_model_name_or_path": null}'])
def test_an_adapter_that_names_no_base_model_is_explained(tmp_path, text):
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(BadInput, match=r"model: .*adapter_config\.json"):
        find_model(config_with(f"model={tmp_path}"))


@pytest.mark.parametrize(
    ("before", "after", "may_be"),
    [
        ({"libraries": {"torch": "2.13"}}, {"libraries": {"torch": "2.14"}}, True),
        ({"reward": [{"function": {"version": 2}}]}, {"reward": [{"function": {"version": 3}}]}, True),
        ({"train": {"passes": 2}}, {"train": {}, "adapter": "b" * 64}, True),
        ({"weights": "a" * 64}, {"model": {"weights": "a" * 64}}, True),
        ({"weights": "a" * 64}, {"model": {"weights": "b" * 64}}, False),
        ({"data": ["a" * 64]}, {"data": [["a" * 64, "b" * 64]]}, False),
        ({"validation": 0.5}, {"validation": 0.6}, False),
        ({"runtime": {"dtype": "float32"}}, {"runtime": {"dtype": "bfloat16"}}, False),
    ],
)
def test_an_upgrade_changes_versions_and_labels_but_no_content(before, after, may_be):
    assert may_be_an_upgrade(Key("train", 1, before), Key("train", 2, after)) == may_be
