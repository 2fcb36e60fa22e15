"""Each kind of data file as people save it, the column mapping, NExTQA, and the limits."""

import csv
import gzip
import io
import json
import struct
import zlib

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import config_with, write_jsonl
from filterloop.api.grading import grade
from filterloop.api.inspecting import inspect
from filterloop.config.task import DataConfig, PromptConfig
from filterloop.config.yaml_text import parse_yaml
from filterloop.data.io import columnar, json_files, tables, text_files
from filterloop.data.io.data_files import DataFile
from filterloop.data.io.score_columns import scores_in_column
from filterloop.data.prompts.rendering import templated_messages
from filterloop.data.reading import SampleReader
from filterloop.errors import BadInput, Broken
from filterloop.media.library import read_image
from filterloop.media.video import scan
from media_files import blotches, png, write_parquet, write_video

ROWS = [
    {"id": "01", "prompt": 'Café, "tea"; or\nwater?', "answer": "007", "data_source": "menu", "duration": 15},
    {"id": "02", "prompt": "NA", "answer": "NA", "data_source": None, "duration": None},
    {"id": "03", "prompt": [{"role": "user", "content": "When?"}], "answer": [3, 14.5], "duration": 20.5},
]
COLUMNS = list(ROWS[0])


def table(separator=",", header=COLUMNS, spell=json.dumps, **dialect):
    text = io.StringIO()
    cells = [[spell(v) if isinstance(v := row.get(name), list) else v for name in COLUMNS] for row in ROWS]
    csv.writer(text, delimiter=separator, lineterminator="\n", **dialect).writerows([header, *cells])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def samples_and_reader(content, name="rows.csv", *, takes_media=False, **settings):
        if isinstance(content, list):
            write_jsonl(tmp_path / name, content)
        elif content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        config = DataConfig(train=str(tmp_path / name), **settings)
        reader = SampleReader(config, lambda sample: None, takes_media=takes_media)
        return list(reader.samples("train", "train", config.train)), reader

    return samples_and_reader


def essence(samples):
    return [(s.id, s.prompt, s.answer, s.source, s.columns.get("duration")) for s in samples]


SAVED = {
    "clean.csv": table(),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "no-suffix": table(),
    "semicolons.csv": table(";").replace("20.5", "20,5"),
    "sep-line.csv": "sep=;\n" + table(";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "bom.csv": table().encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "utf-16.txt": table("\t").encode("utf-16"),
    "windows.csv": table().encode("cp1252"),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "blank-lines.csv": "\n" + table().replace("\n02", "\n\n,,,,\n02") + "\n\n",
    "title.csv": "Questions, May\nPrompt,,,,\n\n" + table(),
    "headers.csv": table(header=["ID", " Prompt", "ANSWER ", "Data Source", "Duration"]),
    "joined.csv": table().replace("\n02", "\n\ufeff" + ",".join(COLUMNS) + "\n02"),
    "pandas.csv": pd.DataFrame(ROWS).to_csv(),
    "windows.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS).encode("cp1252"),
    "misnamed.csv": json.dumps(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_samples_of_its_json_however_it_was_saved(read, name):
    samples, reader = read(SAVED[name], name)
    assert essence(samples) == essence(read(ROWS, "clean.jsonl")[0])
    assert not reader.set_aside


def test_what_was_assumed_is_said(read):
    assert read(SAVED["title.csv"])[1].warnings == ["2 lines above the header of rows.csv were skipped."]
    assert read(SAVED["windows.csv"])[1].warnings == [
        "1 lines of rows.csv are not UTF-8, and were read as Windows-1252."
    ]
    assert read(SAVED["blank-lines.csv"])[1].warnings == []


@pytest.mark.parametrize("typed", ["1500.5", "1500,5", "1,500.5", "1.500,5", "1\xa0500,5", " 1.5005e3 "])
def test_a_duration_is_a_number_however_it_was_typed(read, typed):
    assert read(f"prompt;duration\nq;{typed}\n")[0][0].columns["duration"] == 1500.5


def test_a_config_may_quote_a_hold_out_and_is_told_of_a_no_break_space():
    data = config_with('data={validation: "0.1", test: "20"}').data
    assert (data.validation, data.test) == ({"validation": 0.1}, 20)
    with pytest.raises(ValueError, match="Line 1 has a no-break space"):
        parse_yaml("model:\xa0a\nrounds: 2\n")


def test_a_table_is_graded_and_a_pair_is_a_span_only_for_rewards_that_may_want_one(tmp_path):
    (file := tmp_path / "rows.csv").write_text("Completion;Answer\n3;[3, 14]\n[3, 14];[3, 14]\n;007\n3 to 14;[3, 14]\n")
    assert [row.score for row in grade(file, "exact_match")] == [0, 1, 0, 0]
    assert grade(file, "iou")[-1].score == 1


def test_gzipped_parquet(read, tmp_path):
    content = write_parquet(tmp_path / "plain", ROWS[:2]).read_bytes()
    assert essence(read(gzip.compress(content), "rows.parquet.gz")[0]) == essence(read(ROWS[:2], "clean")[0])


def test_a_cell_keeps_its_indentation_unless_the_table_is_padded(read):
    samples, _ = read('id,prompt\n1,    return x \n2, "a, b"\n')
    assert [sample.prompt for sample in samples] == ["    return x ", "a, b"]
    assert read("id, prompt\n1, Why?\n")[0][0].prompt == "Why?"


@pytest.mark.parametrize("column", ["difficulty", "prior_score"])
def test_a_score_may_be_a_percentage_or_have_full_width_digits(tmp_path, column):
    (file := tmp_path / "rows.csv").write_text(f"prompt;{column}\na;25%\nb;12,5 %\nc;\uff15\uff0e\uff10\uff05\n")
    assert scores_in_column(DataFile(file), None) == (column, {2: 0.25, 3: 0.125, 4: 0.05})


def test_a_last_row_of_totals_is_no_sample(read):
    samples, reader = read("prompt,answer\nTotal,5\nWhy?,2\nTotal,7\n,\n")
    assert [sample.answer for sample in samples] == ["5", "2"]
    assert reader.warnings == ["1 row of totals at the end of rows.csv was skipped."]
    assert len(read("prompt,answer\ntotal,gesamt\n")[0]) == 1


def test_a_tsv_needs_no_quoting(read):
    [sample], _ = read('prompt\tanswer\n"Hello", she said. Who?\tshe\n', "rows.tsv")
    assert sample.prompt == '"Hello", she said. Who?'


def test_lines_of_a_tsv_that_stray_quotes_may_have_joined_are_reported(read):
    _, reader = read('prompt\tanswer\n"to be\tx\nof 5"\ty\n', "rows.tsv")
    assert "1 rows of rows.tsv join lines within quotes" in reader.warnings[0]
    assert read('prompt\tanswer\n"to be\nor not"\ty\n', "rows.tsv")[1].warnings == []


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        ("So.\n#### 1,450,000\n", "1450000"),
        ("So.\n#### 2,3", "2,3"),
        ("So.\n#### (1, 200)", "(1, 200)"),
        ("#### Step 2\nSo \\boxed{5}", "#### Step 2\nSo \\boxed{5}"),
    ],
)
def test_a_marked_answer_loses_only_the_commas_of_thousands(read, solution, answer):
    [sample], _ = read([{"question": "What?", "answer": solution}], "rows.jsonl")
    assert sample.answer == answer


def test_nan_and_empty_text_are_no_values(read):
    rows = [{"id": float("nan"), "prompt": "", "question": text, "answer": "", "solution": "7"} for text in "ab"]
    samples, _ = read(rows, "rows.jsonl")
    assert [(sample.prompt, sample.answer) for sample in samples] == [("a", "7"), ("b", "7")]


def test_a_copy_of_nextqa_whose_answer_may_be_a_text_or_a_place_is_set_aside(read):
    row = {"question": "How many?", "answer": "3"} | {f"a{place}": str(place + 1) for place in range(5)}
    samples, _ = read([row, row | {"qid": 1}], "rows.jsonl")
    assert [(sample.id, sample.answer) for sample in samples] == [("1", "D")]


def test_other_columns_reach_rewards_and_templates(read):
    [sample], _ = read('prompt,Zip Code,Tests,Words\nq,007,"{""n"": [1]}",[\'a\' \'b\']\n')
    assert sample.columns == {"zip_code": "007", "tests": {"n": [1]}, "words": "['a' 'b']"}
    assert templated_messages(sample, PromptConfig(template="{row.Zip Code}"))[0]["content"] == "007"


def test_each_unclear_row_of_a_table_is_set_aside_at_its_line(read):
    lines = {
        "2,What, then?,a,1": "more cells than the header",
        "Total: 3": "fewer cells than the header",
        '3,"Hello" she said,a,1': "text follows a closing quote",
        '4,q,a,"1,234"': "may mark decimals or thousands",
        '5,"[{""role"": ""user""",a,1': "not valid JSON",
        "6,,a,1": "its prompt is empty",
        "1,again,a,1": "its id was used",
    }
    samples, reader = read("\n".join(["id,prompt,answer,duration", '1,"two\nlines",a,1', *lines]))
    assert len(samples) == 1
    assert [row.row for row in reader.set_aside] == list(range(4, 4 + len(lines)))
    assert all(reason in row.reason for reason, row in zip(lines.values(), reader.set_aside, strict=True))
    assert reader.set_aside[-1].detail == "id 1"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,Answer,answer\nq,1,2\n", "line 1: two columns are named 'answer'"),
        ('prompt,answer\nq,1\n"open,2\nswallowed,3\n', "line 3: a quote that opens in this row is not closed"),
        (b"prompt\n\xcf\xf0\xe8\xe2\xe5\xf2\n", "line 2: this is not UTF-8 or Windows-1252"),
        (b"prompt\ncaf\xe9\ncaf\xc3\xa9\n", "line 2: this is not UTF-8 text, though other parts"),
        (b"prompt\nWhy?\x00\n", "it holds a NUL byte"),
        (b"PK\x03\x04\x14\x00", "Save a spreadsheet as CSV"),
        ('[{"prompt": "a"}] [{"prompt": "b"}]', "Text follows its end"),
        ('[{"prompt": "a"},\n{"prompt": "b"}', "line 2: this JSON list is malformed"),
        ('[{"prompt": ' + "[" * 200_000, "row 1: it is nested more than 100 levels deep"),
    ],
    ids=lambda value: value[:20],
)
def test_an_ambiguous_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


VALUES = st.recursive(st.none() | st.integers() | st.text(max_size=9), st.lists, max_leaves=4)


@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=5), st.sampled_from([None, 1]))
def test_a_json_list_is_read_the_same_through_a_small_window(tmp_path_factory, rows, indent):
    file = tmp_path_factory.getbasetemp() / "window.json"
    file.write_text(json.dumps(rows, indent=indent))
    data = DataFile(file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_PIECE_CHARACTERS", 3)
        patch.setattr(json_files, "_READ_CHARACTERS", 3)
        assert [row.fields for row in data.rows()] == rows


def test_mapped_columns_win_over_the_usual_ones(read):
    rows = ['1,x,Why?,"{""value"": ""007""}",long', '1,x,How?,"{""value"": null}",long']
    content = "\n".join(["Id,Messages,Task Text,Result,Solution", *rows])
    samples, _ = read(content, columns={"prompt": "Task Text", "answer": "result.value", "id": None})
    assert [(sample.prompt, sample.answer) for sample in samples] == [("Why?", "007"), ("How?", None)]
    assert samples[0].columns["solution"] == "long"
    _, reader = read([{"problem": "q"}], "rows.jsonl", columns={"prompt": "probem"})
    assert "no column 'probem', which data.columns names. Did you mean 'problem'?" in reader.set_aside[0].reason


def test_a_users_format_gets_a_table_whose_columns_are_all_unknown(read, tmp_path):
    (tmp_path / "own.py").write_text("def convert(row): return {'prompt': row['q'], 'answer': row['a']}")
    samples, _ = read("My set;\nQ;A\nOne, two?;3\nFour, five?;6\n", format=f"{tmp_path}/own.py:convert")
    assert [(sample.prompt, sample.answer) for sample in samples] == [("One, two?", "3"), ("Four, five?", "6")]


def test_nextqa_gets_lettered_options_and_ids_that_differ_between_videos(read):
    rows = ["71,why,2,0,x,NA,z,v,w", "72,how,v,0,x,y,z,v,w", "72,who,5,1,x,y,z,v,w"]
    samples, reader = read("\n".join(["video,question,answer,qid,a0,a1,a2,a3,a4", *rows]), takes_media=True)
    assert [(s.id, s.answer, s.media[0].location) for s in samples] == [
        ("71_0", "C", "71.mp4"),
        ("72_0", "D", "72.mp4"),
    ]
    assert samples[0].prompt[0]["content"][1]["text"].startswith("why\nA. x\nB. NA\nC. z\nD. v\nE. w\n")
    assert "neither 0 to 4" in reader.set_aside[0].reason
    assert set(reader.formats) == {"nextqa"}


def test_align_anythings_nextqa(read):
    [sample], _ = read([{"prompt": "Why?", "output": "Rain.", "video_path": "a.mp4"}], "f", takes_media=True)
    assert (sample.answer, sample.media[0].location) == ("Rain.", "a.mp4")


def test_deep_rows_and_long_prompts_are_set_aside(read):
    deep = [{"prompt": "q", "extra": json.loads("[" * levels + "]" * levels)} for levels in (99, 100)]
    samples, reader = read([*deep, {"prompt": "x" * 10_000_001}], "rows.jsonl")
    assert len(samples) == 1
    assert [row.reason for row in reader.set_aside] == [
        "it is nested more than 100 levels deep",
        "the prompt has more than 10,000,000 characters",
    ]


def test_a_row_beyond_the_size_limit_is_refused_in_each_kind_of_file(read, tmp_path, monkeypatch):
    for module in (text_files, json_files, tables, columnar):
        monkeypatch.setattr(module, "LARGEST_ROW", 1 << 20)
    rows = [{"prompt": "before"}, {"prompt": "x" * (4 << 20)}, {"prompt": "after"}]
    write_parquet(tmp_path / "rows.parquet", rows)
    for samples, reader in (read(rows, "rows.jsonl"), read(None, "rows.parquet")):
        assert [sample.prompt for sample in samples] == ["before", "after"]
        assert [(row.row, row.reason) for row in reader.set_aside] == [(2, "it is larger than 256 MiB")]
    for content in (json.dumps(rows), pd.DataFrame(rows).to_csv()):
        with pytest.raises(BadInput, match="it is larger than 256 MiB"):
            read(content)


def test_an_image_of_too_many_pixels_is_refused_from_its_header():
    content = png(blotches(0)[0])
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + content[24:29]
    with pytest.raises(Broken, match="more than 178,956,970 pixels"):
        read_image(io.BytesIO(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]))


def test_a_video_that_is_too_long_or_too_large_is_refused(tmp_path, monkeypatch):
    long = write_video(tmp_path / "long.mkv", blotches(0, 14), milliseconds=[hour * 3_600_000 for hour in range(14)])
    with long.open("rb") as file, pytest.raises(Broken, match="longer than 12 hours"):
        scan(file)
    monkeypatch.setattr("filterloop.media.video._MOST_FRAME_PIXELS", 1000)
    with write_video(tmp_path / "a.mp4", blotches(0)).open("rb") as file, pytest.raises(Broken, match="1,000 pixels"):
        scan(file)


@pytest.mark.parametrize("title", ['"Export"', "2026"])
def test_a_title_that_happens_to_be_json_does_not_hide_a_table(tmp_path, title):
    (tmp_path / "rows.csv").write_text(f"{title}\nprompt,answer\nWhy?,1\n")
    assert [sample.prompt for sample in inspect(tmp_path / "rows.csv").samples] == ["Why?"]


def test_parquet_with_text_as_bytes_and_numbers_as_text_under_other_spellings(tmp_path):
    row = {"Question": "Zoë?".encode(), "Answer": b"007", "Duration": "8", "Prior_Score": "0.25"}
    [sample] = inspect(write_parquet(tmp_path / "rows.parquet", [row])).samples
    assert (sample.prompt, sample.answer) == ("Zoë?", "007")
    assert (sample.columns["duration"], sample.columns["prior_score"]) == (8, 0.25)


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [("prompt", pa.array(["b"]), "two columns are named"), ("when", pa.array([2**50], pa.timestamp("ms")), "its unit")],
)
def test_parquet_that_is_refused_with_its_cause(tmp_path, name, column, message):
    pq.write_table(pa.table({"prompt": ["a"]}).append_column(name, column), tmp_path / "rows.parquet")
    with pytest.raises(BadInput, match=message):
        inspect(tmp_path / "rows.parquet")


def test_a_file_that_git_lfs_has_not_fetched_is_named_as_that(tmp_path):
    (tmp_path / "rows.parquet").write_text("version https://git-lfs.example/spec/v1\noid sha256:ab\nsize 12\n")
    with pytest.raises(BadInput, match="git lfs pull"):
        inspect(tmp_path / "rows.parquet")


def test_keys_with_spaces_are_found_outside_tables_too(tmp_path):
    row = {"Question": "Why?", "Ground Truth": "7", "Data-Source": "mine", "Prior Score": 0.5}
    for file in (write_jsonl(tmp_path / "rows.jsonl", [row]), write_parquet(tmp_path / "rows.parquet", [row])):
        [sample] = inspect(file).samples
        assert (sample.answer, sample.source, sample.columns["prior_score"]) == ("7", "mine", 0.5)


def test_of_two_spellings_of_a_key_the_exact_one_is_read(read):
    assert read([{"prompt": "q", "answer": "7", "Answer": "It is seven."}], "rows.jsonl")[0][0].answer == "7"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"version": 1, "data": ROWS}), "its rows seem to be under 'data'"),
        (pd.DataFrame(ROWS).to_json(), "prompt holds a whole column"),
        (json.dumps({"question": ["a", "b"], "answer": [1, 2]}), "question holds a whole column"),
    ],
    ids=["wrapped", "pandas", "lists"],
)
def test_json_that_is_no_list_of_rows_is_told_how_to_become_one(read, content, message):
    assert message in read(content, "rows.json")[1].set_aside[0].reason


def test_several_answers_in_a_cell_get_a_warning(read):
    _, reader = read(pd.DataFrame({"prompt": ["a", "b"], "answer": [["NYC", "New York"], "[2, 5]"]}).to_csv())
    assert [warning[:25] for warning in reader.warnings] == ["1 answers look like lists"]


def test_full_width_digits_and_a_percentage_are_numbers(read):
    [sample], _ = read("Title of the sheet,,\nProblem,duration,prior_score\nWhen?,\uff12\uff10,25%\n")
    assert (sample.prompt, sample.columns["duration"], sample.columns["prior_score"]) == ("When?", 20, 0.25)
