"""Patterns, URLs and Hub data sets. The web server and the Hub are stand-ins on loopback."""

import json

import fsspec
import pytest
from click.testing import CliRunner

from common import config_with, write_jsonl
from file_server import (
    COMMIT,
)
from filterloop.api.filtering import filter
from filterloop.api.grading import grade
from filterloop.api.inspecting import inspect
from filterloop.cli.main import main
from filterloop.data.io.folders import files_of_split
from filterloop.errors import BadInput
from shell import Shell

TOKEN = "made-up-for-this-test"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path / "home"))


def prompts(*sources):
    return [sample.prompt for sample in inspect(*sources).samples]


def test_several_files_and_patterns_are_one_split(tmp_path):
    for name in ("b", "a", "[a]"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"id": name, "task": name}])
    (tmp_path / "c.csv").write_text("id,task\na,again\nc,c\n")
    files = [str(tmp_path / name) for name in ("?.jsonl", "[a].jsonl", "c.csv")]
    found = json.loads(CliRunner().invoke(main, ["inspect", *files, "--column", "prompt=task", "--json"]).stdout)
    assert [sample["id"] for sample in found["samples"]] == ["a", "b", "[a]", "c"]
    assert [(row["file"], row["row"], row["detail"]) for row in found["set_aside"]] == [("c.csv", 2, "id a")]
    with pytest.raises(BadInput, match="There is no file"):
        inspect(tmp_path / "*.parquet")
    with pytest.raises(BadInput, match="columns: Input should be 'prompt'"):
        inspect(files[2], columns={"promt": "task"})


def test_a_pattern_on_another_file_system():
    fsspec.filesystem("memory").pipe({"/parts/2.csv": b"prompt\ntwo", "/parts/1.jsonl": b'{"prompt": "one"}'})
    assert prompts("memory://parts/*") == ["one", "two"]


def test_grade_and_filter_take_urls_and_patterns_too(server, tmp_path):
    server.pages["/rows.csv"] = "prompt,completion,answer,prior_score\na,7,7,1\nb,8,9,0.5\n"
    assert [row.score for row in grade(f"{server.url}/rows.csv", "gsm8k")] == [1, 0]
    for name in "cd":
        (tmp_path / f"part-{name}.csv").write_text(f"prompt,completion,answer,prior_score\n{name},1,1,0.5\nx,1,1,\n")
    sources, out = [f"{server.url}/rows.csv", str(tmp_path / "part-*.csv")], tmp_path / "kept.csv"
    done = CliRunner().invoke(main, ["filter", *sources, "--policy", "band", "--out", str(out)])
    assert "The first is row 3 of part-c.csv" in done.stdout
    assert prompts(out) == ["b", "c", "d"]
    scores = [{"id": one.id, "score": 0.5 * (one.prompt in "ad")} for one in inspect(*sources).samples]
    assert filter(sources, "band", out, scores=write_jsonl(tmp_path / "scores.jsonl", scores)).rows == 6
    assert prompts(out) == ["a", "d"]
    with pytest.raises(BadInput, match="stands for 2 files"):
        grade(sources[1], "gsm8k")


@pytest.mark.parametrize("has_versions", [True, False])
def test_a_url_is_fetched_again_unless_it_is_known_to_be_unchanged(server, has_versions):
    server.has_versions = has_versions
    for text in ("old", "old", "new"):
        server.pages["/rows.csv"] = f"prompt\n{text}"
        assert prompts(f"{server.url}/rows.csv") == [text]
    assert server.downloads == (2 if has_versions else 3)
    with pytest.raises(BadInput, match=r"Cannot fetch .*404"):
        inspect(f"{server.url}/other.csv")


@pytest.mark.parametrize("url", ["http://ann:hunter2@127.0.0.1/a.csv", "http://127.0.0.1/a.csv?signature=hunter2"])
def test_a_config_takes_no_url_that_may_hold_a_secret(url):
    with pytest.raises(BadInput, match="no login or query") as raised:
        config_with(f"data.train={url}")
    assert "hunter2" not in str(raised.value)
    assert config_with("data.train=hf://datasets/a/b@v1/c").data.train == ["hf://datasets/a/b@v1/c"]


@pytest.mark.lengthy
def test_a_hub_data_set_comes_from_one_commit_and_its_token_is_not_stored(server, tmp_path):
    names = ["data/train-1.csv", "data/train-0.csv", "data/test-0.csv"]
    listing = json.dumps({"id": "ann/sums", "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]})
    server.pages = {f"/datasets/ann/sums/resolve/{COMMIT}/{name}": f"prompt\n{name}" for name in names}
    server.pages["/api/datasets/ann/sums/revision/v1"] = listing
    # The library reads its address on import, so it needs a process of its own.
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0"}
    shell = Shell(tmp_path, variables).behind_a_watched_proxy()
    found = shell("inspect", "hf://datasets/ann/sums@v1/data/train-*", "--json").json
    assert [sample["messages"][0]["content"] for sample in found["samples"]] == sorted(names[:2])
    assert f"Bearer {TOKEN}" in server.logins
    assert not shell.proxied_requests
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert shell("inspect", "hf://datasets/ann/sums@v1/data#train", "--json").json == found
    assert "The data files: data/test-0.csv" in shell("inspect", "hf://datasets/ann/sums@v1", status=2).stderr


@pytest.mark.parametrize(
    ("split", "wanted", "others"),
    [
        ("validation", ["dev.jsonl.gz"], ["train.jsonl.gz", "device.csv"]),
        ("dev", ["data/validation-00000-of-00001-9f3c.parquet"], ["data/test-00000-of-00001-9f3c.parquet"]),
        ("dev", ["dev.csv"], ["validation.csv"]),
        ("train_sft", ["d/train_sft-0-of-2.parquet", "d/train_sft-1-of-2.parquet"], ["d/train_gen-0-of-1.parquet"]),
        ("valid", ["main/val/0000.parquet", "main/val/more.parquet"], ["main/train/0000.parquet"]),
        ("level_1", ["level_1.json"], ["level_2.json"]),
    ],
)
def test_a_hub_split_is_found_by_its_name_or_another_word_for_it(split, wanted, others):
    assert files_of_split("source", others + wanted, split) == wanted


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train_sft.csv", "train_gen.csv"], "no split 'train'. Did you mean"),
        (["main/train.csv", "socratic/train.csv"], "Name one before the #: main, socratic"),
        (["train.csv", "train.parquet"], "several formats"),
    ],
)
def test_a_hub_split_is_not_guessed(names, message):
    with pytest.raises(BadInput, match=message):
        files_of_split("source", names, "train")
