"""Folders as sources, Arrow files, and what `datasets` saves."""

import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from filterloop.api.filtering import filter
from filterloop.api.grading import grade
from filterloop.api.inspecting import inspect
from filterloop.config.task import DataConfig
from filterloop.data.io.copying import copy_rows
from filterloop.data.io.data_files import DataFile
from filterloop.data.io.rows import RowRef
from filterloop.errors import BadInput
from media_files import blotches, png


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path / "home"))


@pytest.fixture
def folder_of(tmp_path):
    def made(*names):
        """Each file has one row, whose prompt is its name."""
        for name in names:
            (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table({"prompt": [name], "completion": ["1"], "answer": ["1"]}), path)
        return tmp_path / "set"

    return made


def prompts(source):
    return [sample.prompt for sample in inspect(source).samples]


def test_a_folder_is_its_parquet_files_at_any_depth(folder_of):
    shards = ["a/0000.parquet", "b/c/part-1.parquet", "latest.parquet"]
    folder = folder_of(*shards, "README.md", "stats.json", "_SUCCESS", ".cache/x.parquet", "_temporary/y.parquet")
    (folder / "b" / "back").symlink_to(folder)
    assert prompts(folder) == shards
    assert [(row.row, row.score) for row in grade(folder, "exact_match")] == [(1, 1), (2, 1), (3, 1)]
    assert DataConfig(train=[str(folder), f"{folder}#a"]).media_folders() == [folder, folder]
    with pytest.raises(BadInput, match="in the folder that is read"):
        filter(folder, "none", folder / "kept.parquet")


@pytest.mark.parametrize(
    ("split", "wanted", "other"),
    [
        ("train", ["data/train-0-of-2.parquet", "data/train-1-of-2.parquet"], "data/test-0-of-1.parquet"),
        ("validation", ["dev/2023/a.parquet", "dev/2024/b.parquet"], "train/2024/a.parquet"),
        ("easy", ["lang=de/split=easy/p-0.parquet", "lang=en/split=easy/p-0.parquet"], "lang=en/split=x/p-0.parquet"),
        ("easy", ["easy-00000-of-00001.parquet"], "hard-00000-of-00001.parquet"),
        ("sums_train", ["sums_train.parquet"], "sums_test.parquet"),
        ("train_sft", ["train_sft/part-0.parquet"], "train_gen/part-0.parquet"),
        ("test", ["test.parquet"], "rows.parquet"),
    ],
)
def test_splits_are_never_mixed(folder_of, split, wanted, other):
    assert prompts(folder_of(*wanted)) == wanted
    with pytest.raises(BadInput, match="several splits"):
        inspect(folder := folder_of(other))
    assert prompts(f"{folder}#{split}") == wanted


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["README.md"], "no data file in the folder"),
        (["a.csv", "b.jsonl.zst"], r"has \.csv and \.jsonl files"),
        (["main/train.parquet", "socratic/train.parquet"], "main/train, socratic/train"),
        (["a.parquet", "_delta_log/0.json"], "Delta table"),
    ],
)
def test_an_unclear_folder_is_refused(folder_of, names, message):
    with pytest.raises(BadInput, match=message):
        inspect(folder_of(*names))


def test_partitions_are_columns(tmp_path):
    table = pa.table({"prompt": ["a", "b", "c"], "source": ["007", "x/y z", None]})
    pq.write_to_dataset(table, tmp_path / "set", partition_cols=["source"])
    out = filter(tmp_path / "set", "none", tmp_path / "kept.parquet").path
    assert pq.read_table(out).sort_by("prompt") == table


@pytest.mark.lengthy
def test_what_save_to_disk_wrote(tmp_path):
    label, image = datasets.ClassLabel(names=["no", "yes"]), png(blotches(0)[0])
    columns = {"prompt": ["a", "b", "c"], "answer": [1, 0, -1], "tags": [[0]] * 3, "extra": [{"n": 1}, [2], {"m": "x"}]}
    features = {"prompt": datasets.Value("string"), "answer": label, "tags": datasets.List(label)}
    rows = datasets.Dataset.from_dict(
        columns | {"image": [{"bytes": image, "path": "gone.png"}] * 3},
        datasets.Features(features | {"extra": datasets.Json(), "image": datasets.Image()}),
    )
    saved = tmp_path / "saved"
    datasets.DatasetDict(train=rows, dev=rows.select([1])).save_to_disk(saved, num_shards={"train": 2, "dev": 1})
    shutil.copy(next(saved.glob("dev/*.arrow")), saved / "train" / "cache-1f.arrow")
    samples = inspect(f"{saved}#train", open_media=True).samples
    assert [(s.answer, s.columns["tags"], len(s.media)) for s in samples] == [(a, [0], 1) for a in (1, 0, -1)]
    assert [s.columns["extra"] for s in samples] == columns["extra"]
    assert [s.id for s in inspect(saved / "train", open_media=True).samples] == [s.id for s in samples]
    assert [s.answer for s in inspect(f"{saved}#validation").samples] == [0]
    kept = datasets.Dataset.from_file(str(filter(saved / "train", "none", tmp_path / "kept.arrow").path))
    assert (kept.features, kept["answer"]) == (rows.features, columns["answer"])
    parquet = filter(saved / "train", "none", tmp_path / "kept.parquet").path
    assert [s.answer for s in inspect(parquet).samples] == [1, 0, -1]
    next(saved.glob("dev/*.arrow")).unlink()
    refusals = {"": "train, dev. Name one", "#test": "no split 'test'", "/train#test": "one Dataset", "#dev": "missing"}
    for end, message in refusals.items():
        with pytest.raises(BadInput, match=message):
            inspect(f"{saved}{end}")


def test_arrows_file_format_is_kept_with_each_files_categories(tmp_path):
    for name in "ab":
        feather.write_feather(pa.table({"prompt": pa.array([name * 2, name]).dictionary_encode()}), tmp_path / name)
    files, out = [DataFile(tmp_path / name) for name in "ab"], tmp_path / "kept.arrow"
    copy_rows(files, [RowRef(1, 2), RowRef(0, 1)], out, guard_formulas=False)
    assert feather.read_table(out)["prompt"].to_pylist() == prompts(out) == ["b", "aa"]


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_that_is_cut_short_or_damaged_is_refused(tmp_path, writer):
    table, file = pa.table({"prompt": ["one", "four"]}), tmp_path / "rows.arrow"
    with writer(file, table.schema) as stream:
        stream.write_table(table)
    whole = file.read_bytes()
    assert prompts(file) == ["one", "four"]
    for content in (whole[:-8], whole[:-30], whole.replace(b"\3\0\0\0\7\0\0\0", b"\3\0\0\x7f\7\0\0\0")):
        file.write_bytes(content)
        with pytest.raises(BadInput, match="as Arrow it is cut short or damaged"):
            inspect(file)
