"""`filterloop prepare`: the files that it writes."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from common import vectors, write_jsonl
from file_server import COMMIT
from filterloop.api.inspecting import inspect
from filterloop.cli.main import main
from filterloop.config.task import DataConfig
from filterloop.data.preferences import preparing
from filterloop.data.preferences.readers import ExampleReader, PairReader
from pairs import BLUE, GREEN, TALK, user
from prepared_files import FILES, hh_rows, listing
from shell import Shell


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path / "home"))


def prepare(*arguments, status=0):
    done = CliRunner().invoke(main, ["prepare", *map(str, arguments), "--out", "out", "--json"])
    assert done.exit_code == status, done.output
    return done.stderr if status else json.loads(done.stdout)


def rows(name):
    return pq.read_table(f"out/{name}.parquet").to_pylist()


def test_the_files_have_verls_columns(tmp_path):
    given = hh_rows(4)
    made = prepare(write_jsonl(tmp_path / "hh.jsonl", given))
    assert made["files"] == dict(zip(FILES, (8, 3, 1, 4), strict=True))
    assert listing(tmp_path / "out").keys() == {*FILES, "set_aside.jsonl"}
    sides = ("chosen", "rejected")
    assert rows("sft/train") == [{"prompt": row["prompt"], "response": row[side]} for row in given for side in sides]
    assert rows("rm/train") + rows("rm/test") == [{key: row[key] for key in ("prompt", *sides)} for row in given]
    assert rows("rl/train")[3] == {
        "data_source": "hh",
        "prompt": [user(given[3]["prompt"])],
        "ability": "alignment",
        "reward_model": {"style": "model", "ground_truth": " r3"},
        "extra_info": {"split": "train", "index": 3},
        "chosen": " c3",
        "rejected": " x3",
    }
    read = inspect("out/rl/train.parquet")
    assert (read.format, [sample.answer for sample in read.samples]) == ("verl", [" r0", " r1", " r2", " r3"])


def test_the_split_is_verls_and_never_overlaps(tmp_path):
    cases = [(case["n"], case["expected"]["train"][1]) for case in vectors("hh_split") if case["n"] < 1000]
    for count, train in [(1, 1), (2, 1), *cases]:
        made = prepare(write_jsonl(tmp_path / "hh.jsonl", hh_rows(count)), "--only", "rm")
        found = [[int(row["chosen"][2:]) for row in rows(f"rm/{split}")] for split in ("train", "test")]
        assert found == [list(range(train)), list(range(train, count))]
        assert bool(made["warnings"]) == (count == 1)


def test_one_file_of_chosen_replies(tmp_path):
    made = prepare(write_jsonl(tmp_path / "hh.jsonl", hh_rows(2)), "--only", "sft", "--chosen-only")
    assert made["files"] == {"sft/train.parquet": 2}
    assert [row["response"] for row in rows("sft/train")] == [" c0", " c1"]
    assert not (tmp_path / "out/rm").exists()


def test_rows_that_are_set_aside_are_listed_and_a_shared_prompt_is_pointed_out(tmp_path):
    [good] = hh_rows(1)
    given = [good, good | {"rejected": " c0"}, good | {"chosen": ""}, good | {"rejected": "other"}]
    made = prepare(write_jsonl(tmp_path / "hh.jsonl", given), "--data-source", "mine")
    listed = [json.loads(line) for line in (tmp_path / "out/set_aside.jsonl").read_text().splitlines()]
    assert listed == made["set_aside"]
    assert [(row["row"], row["reason"]) for row in listed] == [
        (2, "its replies are equal"),
        (3, "its chosen reply is empty"),
    ]
    assert [(row["extra_info"]["index"], row["data_source"]) for row in rows("rl/train")] == [(0, "mine"), (1, "mine")]
    assert made["warnings"][0].startswith("1 prompts have pairs in both")


def test_conversations_and_media_come_back_from_the_files(tmp_path):
    (tmp_path / "a.png").write_bytes(b"picture")
    (tmp_path / "a.mp4").write_bytes(b"film")
    replies = {"chosen": BLUE, "rejected": GREEN}
    given = [
        {"prompt": TALK, **replies},
        {"prompt": "Is <image> blue?", "images": ["a.png"], **replies},
        {"prompt": "Why?", "video_path": "a.mp4", "video_start": 2, "better_output": "Blue.", "worse_output": "Green."},
        {"prompt": "Where?", "video_path": "gone.mp4", **replies},
        {"prompt": "Who?", "images": ["http://ann:hunter2@127.0.0.1/a.png"], **replies},
    ]
    made = prepare(write_jsonl(tmp_path / "pairs.jsonl", given))
    assert made["warnings"][0].startswith("1 pairs name a media file that is not there")
    assert "holds a password" in made["set_aside"][0]["reason"]
    assert "hunter2" not in str(made)
    talk, picture, film = rows("rm/train")
    assert talk["prompt"] == "\n\nHuman: Hello\n\nAssistant: Hi.\n\nHuman: Sky?\n\nAssistant:"
    assert (picture["prompt"], picture["images"]) == ("Is <image> blue?", [{"bytes": b"picture", "path": None}])
    assert (film["prompt"], film["videos"]) == ("<video>Why?", [{"video": str(tmp_path / "a.mp4"), "video_start": 2}])
    assert rows("rm/test")[0]["videos"][0]["video"] == "gone.mp4"

    def shown(samples):
        return [(sample.messages, [(medium.kind, medium.start) for medium in sample.media]) for sample in samples]

    def read(kind, *files):
        return list(kind(DataConfig(train=list(files)), takes_media=True).samples("train", "train", files))

    original = shown(read(PairReader, "pairs.jsonl")[:4])
    assert shown(read(PairReader, "out/rm/train.parquet", "out/rm/test.parquet")) == original
    assert shown(read(ExampleReader, "out/sft/train.parquet")[1::2]) == original
    assert shown(inspect("out/rl/train.parquet").samples) == original


def test_a_format_of_ones_own(tmp_path):
    code = "def pair(row):\n    print('noise')\n    return {'prompt': 'Q', 'chosen': row['a'], 'rejected': row['b']}"
    (tmp_path / "form.py").write_text(code)
    prepare(write_jsonl(tmp_path / "rows.jsonl", [{"a": "A", "b": "B"}]), "--format", "form.py:pair")
    assert rows("rm/train") == [{"prompt": "Q", "chosen": "A", "rejected": "B"}]


def test_a_failure_leaves_the_earlier_files_as_they_were(tmp_path, monkeypatch):
    prepare(write_jsonl(tmp_path / "hh.jsonl", hh_rows(4)))
    before = listing(tmp_path / "out")
    (tmp_path / "cut.json").write_text(json.dumps(hh_rows(200))[:-20])
    assert "cut.json, line 1" in prepare("cut.json", status=2)
    assert "no usable pairs.\n  1 set aside" in prepare(write_jsonl(tmp_path / "q.jsonl", [{"prompt": "Q"}]), status=2)
    assert "is also the input" in prepare("out/rm/train.parquet", status=2)
    assert "There is no file" in prepare("missing/pairs.csv", status=2)
    monkeypatch.setattr(preparing, "write_text", lambda *_: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
    assert "disk" in prepare(write_jsonl(tmp_path / "hh.jsonl", hh_rows(9)), status=1)
    assert listing(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["rm/test.parquet", "set_aside.jsonl"])
def test_only_files_that_prepare_wrote_are_replaced(tmp_path, name):
    pairs = write_jsonl(tmp_path / "hh.jsonl", [*hh_rows(4), {"prompt": "Q"}])
    assert prepare(pairs) == prepare(pairs)
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"prompt": ["My own"]}), tmp_path / "out" / name)
    else:
        write_jsonl(tmp_path / "out" / name, [{"prompt": "My own"}])
    before = listing(tmp_path / "out")
    assert f"{name} is there already, and `prepare` did not write it" in prepare(pairs, status=2)
    assert listing(tmp_path / "out") == before


def shell_with_a_hub(server, tmp_path, names):
    for name in names:
        row = {"chosen": f"\n\nHuman: {name}\n\nAssistant: A", "rejected": f"\n\nHuman: {name}\n\nAssistant: B"}
        server.pages[f"/datasets/ann/hh/resolve/{COMMIT}/{name}"] = json.dumps(row)
    siblings = [{"rfilename": name} for name in names]
    server.pages["/api/datasets/ann/hh"] = json.dumps({"id": "ann/hh", "sha": COMMIT, "siblings": siblings})
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
    return Shell(tmp_path, variables).behind_a_watched_proxy()


def test_a_hub_id_gives_its_training_split(server, tmp_path):
    names = ["README.md", "helpful/test.jsonl", "helpful/train.jsonl", "harmless/train.jsonl"]
    shell = shell_with_a_hub(server, tmp_path, names)
    assert "Kept 2 of 2 pairs." in shell("prepare", "ann/hh", "--out", "out").stdout
    assert [(row["data_source"], row["prompt"][0]["content"].split()[1]) for row in rows("rl/train")] == [
        ("ann/hh", "harmless/train.jsonl"),
        ("ann/hh", "helpful/train.jsonl"),
    ]
    assert "Cannot fetch hf://datasets/ann/hhh (" in shell("prepare", "ann/hhh", "--out", "out", status=2).stderr
    assert not shell.proxied_requests


def test_splits_whose_names_start_with_train_are_not_joined(server, tmp_path):
    shell = shell_with_a_hub(server, tmp_path, [f"data/train_{use}-00000-of-00001.jsonl" for use in ("prefs", "sft")])
    assert "there is no split 'train'" in shell("prepare", "ann/hh", "--out", "out", status=2).stderr
    shell("prepare", "ann/hh#train_prefs", "--out", "out")
    [row] = rows("rl/train")
    assert (row["data_source"], "train_prefs" in row["prompt"][0]["content"]) == ("ann/hh", True)


@pytest.mark.loop
def test_the_flow_writes_and_copies(cold_shell, tmp_path):
    pq.write_table(pa.Table.from_pylist(hh_rows(4)), tmp_path / "hh.parquet")
    call = f"prepare('hh.parquet', 'out', only=['rm'], copy_to='file://{tmp_path}/copy')"
    code = f"import json; from filterloop.flows.prepare import prepare; print(json.dumps({call}))"
    made = cold_shell("-c", code, program="python").json
    assert made["files"] == {"rm/train.parquet": 3, "rm/test.parquet": 1}
    assert listing(tmp_path / "copy/rm") == listing(tmp_path / "out/rm")
