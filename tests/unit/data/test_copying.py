"""The one writer of data files, and the way from samples back to their rows."""

import csv
import datetime
import decimal
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from filterloop.config.task import DataConfig
from filterloop.data.io.cells import guarded, unguarded
from filterloop.data.io.copying import copy_rows
from filterloop.data.io.data_files import DataFile
from filterloop.data.io.rows import RowRef
from filterloop.data.io.sources import find_files
from filterloop.data.source_rows import write_source_rows
from filterloop.data.splits import SplitReader
from filterloop.errors import BadInput
from filterloop.records.intake import Splits
from filterloop.records.samples import read_ids, read_samples
from table_files import SUFFIXES, read_rows, write_rows

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", "  =A1", "=cmd|' /C calc'!A0", "'=A1", "+' is odd", "- it's so"]
HARMLESS = ["-5", "+3.5", "-1e-3", "-1,5", "-20%", "007", " padded", "'+' is which operator?", "'tis", 'a "b",\nc']


def copy(paths, picks, out):
    return copy_rows([DataFile(path) for path in paths], [RowRef(*pick) for pick in picks], out, guard_formulas=True)


def questions(count, first=0):
    return [{"Question": f"Zoë {n}?", "answer": f"00{n}"} for n in range(first, first + count)]


@given(st.text("'=+-@ \t5.a"))
def test_any_text_comes_back_from_its_guard(text):
    assert unguarded(guarded(text)) == text
    assert not guarded(text).lstrip().startswith(("=", "@"))


@pytest.mark.parametrize("separator", ",\t;")
def test_no_cell_or_heading_runs_as_a_formula_and_our_reader_gets_the_text_back(tmp_path, separator):
    with (tmp_path / "in").open("w") as file:
        cells = [
            ["Prompt", "=Heading"],
            *([f"'{text}" if text == "'=A1" else text, "x"] for text in FORMULAS + HARMLESS),
        ]
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(cells)
    picks = [(0, row.number) for row in DataFile(tmp_path / "in").rows()]
    assert copy([tmp_path / "in"], picks, tmp_path / "out") == len(FORMULAS) + 1
    with (tmp_path / "out").open() as file:
        header, *rows = csv.reader(file, delimiter=separator)
    assert header == ["Prompt", "'=Heading"]
    assert all(row[0].startswith("'") for row in rows[: len(FORMULAS)])
    assert [row[0] for row in rows[len(FORMULAS) :]] == HARMLESS
    read_back = [row.fields for row in DataFile(tmp_path / "out").rows()]
    assert read_back == [{"prompt": text, "=heading": "x"} for text in FORMULAS + HARMLESS]


def test_parquet_keeps_each_type_and_its_metadata_in_any_order(tmp_path):
    numbers = range(100)
    columns = {
        "small": pa.array(numbers, pa.int8()),
        "category": pa.array([f"c{n // 40}" for n in numbers]).dictionary_encode(),
        "when": pa.array([datetime.datetime(2020, 1, 1 + n % 9) for n in numbers], pa.timestamp("ns", "UTC")),
        "price": pa.array([decimal.Decimal(n) / 4 for n in numbers], pa.decimal128(9, 2)),
        "images": [[{"bytes": bytes([n]), "path": None}] * (n % 3) for n in numbers],
        "nothing": pa.nulls(100, pa.large_string()),
    }
    pq.write_table(pa.table(columns, metadata={"huggingface": "{}"}), tmp_path / "in", row_group_size=30)
    copy([tmp_path / "in"], [(0, n + 1) for n in (99, 0, 64, 1)], tmp_path / "out")
    before, after = pq.read_table(tmp_path / "in"), pq.read_table(tmp_path / "out")
    assert after.schema.equals(before.schema, check_metadata=True)
    assert after.to_pylist() == before.take([99, 0, 64, 1]).to_pylist()


def test_a_parquet_file_may_lack_a_column_of_another_but_not_differ_in_its_type(tmp_path):
    text = write_rows(tmp_path / "a.parquet", [{"prompt": "a"}])
    seen = write_rows(tmp_path / "b.parquet", [{"images": [b"x"], "prompt": "b"}])
    copy([text, seen], [(1, 1), (0, 1)], tmp_path / "out.parquet")
    assert read_rows(tmp_path / "out.parquet") == [{"images": [b"x"], "prompt": "b"}, {"images": None, "prompt": "a"}]
    with pytest.raises(BadInput, match="differ in the type"):
        copy([text, write_rows(tmp_path / "c.parquet", [{"prompt": 3}])], [(0, 1)], tmp_path / "out.parquet")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_leaves_the_earlier_output_and_nothing_else(tmp_path, suffix):
    file, out = write_rows(tmp_path / f"in{suffix}", questions(2)), tmp_path / "out"
    out.write_text("earlier")
    with pytest.raises(BadInput, match="has no row 9"):
        copy([file], [(0, 2), (0, 9)], out)
    assert (out.read_text(), sorted(tmp_path.iterdir())) == ("earlier", [file, out])


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (os.link, "link", "would be lost"),
        (os.symlink, "link", "would be lost"),
        (lambda file, out: out.mkdir(), "folder", "it is a folder"),
        (lambda file, out: os.mkfifo(out), "pipe", "not an ordinary file"),
        (lambda file, out: None, "in.tsv/below", "Cannot write"),
        (lambda file, out: None, "out.csv.gz", "End its name in .tsv"),
    ],
)
def test_outputs_that_are_refused(tmp_path, make, name, message):
    make(file := write_rows(tmp_path / "in.tsv", questions(2)), tmp_path / name)
    with pytest.raises(BadInput, match=message):
        copy([file], [(0, 2)], tmp_path / name)
    assert read_rows(file) == questions(2)


def take_in(tmp_path, check=lambda sample: None, **settings):
    data, splits = DataConfig(**settings), Splits(tmp_path / "splits")
    files = find_files(data.train, tmp_path)
    SplitReader(data, check, files=files, takes_media=True).write(splits)
    return splits, data, files


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_samples_lead_back_to_their_rows_past_repeats_hold_outs_and_rows_set_aside(tmp_path, suffix):
    def check(sample):
        if sample.answer == "003":
            raise ValueError("too long")

    write_rows(tmp_path / f"part-1{suffix}", [*questions(6), *questions(1), {"Question": "Why?", "answer": "-x+1"}])
    write_rows(tmp_path / f"part-2{suffix}.gz", questions(6, first=6))
    splits, data, files = take_in(tmp_path, check, train=str(tmp_path / "part-*"), validation=2)
    samples = read_samples(splits.file("train"))[::-1]
    out = write_source_rows([sample.id for sample in samples], splits, data, files, tmp_path / "new" / "pool")
    assert list(out.parent.iterdir()) == [tmp_path / "new" / f"pool{suffix}"]
    assert read_rows(out) == [{"Question": sample.prompt, "answer": sample.answer} for sample in samples]
    assert "-x+1" in [sample.answer for sample in samples]


@pytest.mark.parametrize(("source", "suffix"), [("generated:timeline:5", ".jsonl"), ("generated:clips:3", ".parquet")])
def test_generated_rows_are_written_so_that_they_read_as_the_same_samples(tmp_path, source, suffix):
    splits, data, files = take_in(tmp_path, train=source)
    ids = read_ids(splits.file("train"))[:0:-1]
    out = write_source_rows(ids, splits, data, files, tmp_path / "pool")
    again, _, _ = take_in(tmp_path / "again", train=str(out))
    assert out.suffix == suffix
    assert read_samples(again.file("train")) == read_samples(splits.file("train"), ids)


def test_sources_of_two_formats_make_no_single_file(tmp_path):
    sources = [write_rows(tmp_path / "a.csv", questions(1)), write_rows(tmp_path / "b.json", questions(1, first=1))]
    splits, data, files = take_in(tmp_path, train=list(map(str, sources)))
    with pytest.raises(BadInput, match="differ in format"):
        write_source_rows(read_ids(splits.file("train")), splits, data, files, tmp_path / "pool")
