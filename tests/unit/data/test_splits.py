import gzip
import json
import re
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import shared, write_jsonl
from filterloop import plugins
from filterloop.config.task import DataConfig
from filterloop.data.splits import SplitReader
from filterloop.errors import BadInput
from filterloop.records.intake import Splits
from filterloop.records.samples import read_samples, sample_table, write_samples
from filterloop.records.stored import write_table

ROWS = [
    {"messages": [{"role": "user", "content": "Café\u2028or tea?"}], "answer": "007", "source": "menu"},
    {"prompt": "Two?", "answer": [1, 2], "id": 5},
]


def read(**settings):
    files = {key: str(value) if hasattr(value, "exists") else value for key, value in settings.items()}
    reader = SplitReader(DataConfig(**files), check=lambda sample: None)
    with tempfile.TemporaryDirectory() as folder:
        reader.write(splits := Splits(Path(folder)))
        return {name: read_samples(splits.file(name)) for name in ("train", "validation", "test")}, reader


def numbered(count):
    return [{"prompt": f"question {number}", "answer": number} for number in range(count)]


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n").encode(),
        ("\n" + LINES.replace("\n", "\n  \n")).encode(),
        LINES.rstrip().encode(),
        b"".join(json.dumps(row).encode("utf-8-sig") + b"\n" for row in ROWS),
        gzip.compress(LINES.encode()),
        json.dumps(ROWS, indent=2).encode(),
        LINES.replace('"answer"', '"Answer "').replace('"role"', '"Role"').encode(),
    ],
    ids=["bom", "utf-16", "crlf", "blank-lines", "no-last-newline", "joined", "gzip", "json-list", "key-case"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "saved").write_bytes(content)
    clean, saved = (
        read(train=path)[0]["train"] for path in (write_jsonl(tmp_path / "clean", ROWS), tmp_path / "saved")
    )
    assert [(s.id, s.prompt, s.answer, s.source) for s in saved] == [
        (s.id, s.prompt, s.answer, s.source) for s in clean
    ]
    assert [sample.answer for sample in saved] == ["007", [1, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no usable rows"),
        (
            b'{"text": "a"}\n{"text": "b"}\n',
            "2 set aside (first: file, row 1): no messages, prompt or question (its keys: text)",
        ),
        (b'{"prompt": "caf\xc3\xa9"}\n{"prompt": "caf\xe9"}\n', "line 2: this is not UTF-8"),
        (b'[{"prompt": "a"},\n{"prompt": ]', "line 2: this JSON list is malformed"),
        (b"PAR1\x00\x01", "not a text file"),
        (gzip.compress(b"x" * 99, mtime=0)[:-9], "Cannot read"),
    ],
)
def test_an_unusable_file_is_explained(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(BadInput) as raised:
        read(train=tmp_path / "file")
    assert message in str(raised.value)


def test_each_bad_row_is_set_aside_with_its_line_and_reason(tmp_path):
    lines = {
        '{"id": 1, "prompt": "fine"}': None,
        '{"prompt": "cut of': "not valid JSON",
        "[1, 2]": "not a JSON object",
        '{"id": "1", "prompt": "same id"}': "its id was used",
        '{"prompt": " "}': "no text from the user",
        '{"prompt": 7}': "neither text nor a list",
        '{"messages": ["hello"]}': "no role",
        '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}': "something other than text",
        '{"prompt": "\\ud83d"}': "surrogate",
        "[" * 100_000: "not valid JSON",
    }
    (tmp_path / "file").write_text("\n".join(lines))
    splits, reader = read(train=tmp_path / "file")
    assert len(splits["train"]) == 1
    assert [row.row for row in reader.set_aside] == list(range(2, len(lines) + 1))
    assert all(reason in row.reason for reason, row in zip(list(lines.values())[1:], reader.set_aside, strict=True))


def test_a_closing_assistant_message_is_the_answer_and_never_part_of_the_prompt(tmp_path):
    chat = [{"role": "user", "content": [{"type": "text", "text": "1+1"}]}, {"role": "assistant", "content": "2"}]
    first, second = read(train=write_jsonl(tmp_path / "f", [{"messages": chat}, {"messages": chat, "answer": 0}]))[0][
        "train"
    ]
    assert first.prompt == second.prompt == [{"role": "user", "content": "1+1"}]
    assert (first.answer, second.answer) == ("2", 0)


def test_ids_survive_reordering_and_repeated_rows_are_kept(tmp_path):
    rows = numbered(5)
    ids = [
        [s.id for s in read(train=write_jsonl(tmp_path / "f", order))[0]["train"]]
        for order in (rows, rows[::-1], rows * 2)
    ]
    assert ids[0] == ids[1][::-1]
    assert len(set(ids[2])) == 10


def test_held_out_samples_leave_training_and_ignore_order_and_limit(tmp_path):
    def answers(rows, **settings):
        splits, reader = read(
            train=write_jsonl(tmp_path / "f", rows), validation={"a": 5, "b": 0.1}, test=4, **settings
        )
        assert not reader.warnings
        return {
            name: {s.answer for samples in splits.values() for s in samples if s.set == name}
            for name in ("train", "a", "b", "test")
        }

    sets = answers(numbered(40))
    assert [len(members) for members in sets.values()] == [27, 5, 4, 4]
    assert set().union(*sets.values()) == set(range(40))
    assert answers(numbered(40)[::-1]) == sets
    assert all(len(members) == 3 and members <= sets[name] for name, members in answers(numbered(40), limit=3).items())
    with pytest.raises(BadInput, match="leaves none"):
        read(train=write_jsonl(tmp_path / "f", numbered(3)), validation=3)


@given(st.lists(st.integers(0, 99), min_size=12, unique=True), st.integers(1, 5), st.integers(1, 5), st.integers(1, 99))
def test_no_held_out_sample_is_among_those_that_pools_are_drawn_from(
    tmp_path_factory, numbers, validation, test, limit
):
    file = write_jsonl(tmp_path_factory.mktemp("rows") / "f", [numbered(100)[number] for number in numbers])
    splits, _ = read(train=file, validation=validation, test=test, limit=limit)
    assert all(splits[name] for name in ("train", "validation", "test"))
    for trait in ("id", "answer"):
        values = [getattr(sample, trait) for samples in splits.values() for sample in samples]
        assert len(set(values)) == len(values)


def test_prompts_shared_between_splits_are_reported(tmp_path):
    _, reader = read(train=write_jsonl(tmp_path / "a", numbered(5)), test=write_jsonl(tmp_path / "b", numbered(2)))
    assert reader.warnings == ["2 prompts are in both train and test, so test scores will flatter."]


def test_generated_splits_differ_and_have_the_right_answers():
    splits, reader = read(
        train="generated:timeline:64", validation="generated:timeline:64", test="generated:timeline:64"
    )
    assert not reader.warnings
    for sample in splits["train"]:
        *lines, question = sample.prompt[0]["content"].splitlines()
        events = [re.fullmatch(r"Ann \w+ (.*) from (\d+) to (\d+)\.", line).groups() for line in lines]
        asked = [span for thing, *span in events if thing in question]
        assert sample.answer == [int(asked[0][0]), int(asked[-1][1])]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "answer": "B", "duration": 9, "path": "a.mp4"},
        {"question": "q", "answer": "3-5", "duration": 9, "path": "a.mp4"},
        {"question": "q", "answer": "B", "video": "a.mp4", "timestamp": [1, 2], "sentence": "s"},
        {"prompt": "q", "solution": "B", "reward_model": {"ground_truth": "C"}},
    ],
)
def test_a_text_row_that_resembles_another_systems_is_still_itself(tmp_path, row):
    [sample] = read(train=write_jsonl(tmp_path / "f", [row]))[0]["train"]
    assert (sample.prompt, sample.answer) == ("q", row.get("answer", "B"))


def test_a_fault_deep_in_a_long_file_is_found_at_its_line(tmp_path):
    (tmp_path / "f").write_bytes(b'{"prompt": "caf\xc3\xa9"}\n' * 5000 + b'{"prompt": "caf\xe9"}\n')
    with pytest.raises(BadInput, match="line 5001: this is not UTF-8"):
        read(train=tmp_path / "f")


def test_a_users_format(tmp_path):
    (tmp_path / "own.py").write_text("def convert(row): return {'prompt': row['q'], 'answer': row['a']}")
    splits, reader = read(
        train=write_jsonl(tmp_path / "f", [{"q": "x", "a": 1}, {}]), format=f"{tmp_path}/own.py:convert"
    )
    assert [(sample.prompt, sample.answer) for sample in splits["train"]] == [("x", 1)]
    assert reader.set_aside[0].reason == "data.format failed (KeyError: 'q')"


def test_samples_come_back_as_they_were_stored(tmp_path):
    samples = read(train=write_jsonl(tmp_path / "f", ROWS))[0]["train"]
    write_samples(tmp_path / "stored", samples)
    assert read_samples(tmp_path / "stored") == samples
    assert read_samples(tmp_path / "stored", ["5"]) == samples[1:]


def test_a_streamed_split_has_the_bytes_of_one_written_whole_and_the_same_rows_in_several_groups(tmp_path, monkeypatch):
    settings = DataConfig(train=str(write_jsonl(tmp_path / "f", numbered(3000))), validation={"a": 300, "b": 5})
    whole, grouped = Splits(tmp_path / "whole"), Splits(tmp_path / "grouped")
    SplitReader(settings, check=lambda sample: None).write(whole)
    monkeypatch.setattr("filterloop.records.stored._ROW_GROUP_BYTES", 20_000)
    SplitReader(settings, check=lambda sample: None).write(grouped)
    for split in ("train", "validation", "test"):
        samples = read_samples(whole.file(split))
        write_table(tmp_path / "expected", sample_table(samples).drop_columns(["media", "system", "tools"]))
        assert whole.file(split).read_bytes() == (tmp_path / "expected").read_bytes()
        assert read_samples(grouped.file(split)) == samples
    assert pq.read_metadata(grouped.file("train")).num_row_groups > 1


def test_all_of_gsm8k_reads():
    splits, reader = read(train=shared("data/gsm8k/train.jsonl"), test=shared("data/gsm8k/test.jsonl"))
    assert (len(splits["train"]), len(splits["test"]), reader.set_aside) == (7473, 1319, [])
    assert splits["train"][0].answer == "72"
    assert splits["train"][0].columns["solution"].endswith("#### 72")


def test_the_reward_that_stored_runs_of_the_alignment_demo_name_still_loads():
    assert callable(plugins.load("filterloop.data.word_lists:true_rule"))


@pytest.mark.parametrize(
    ("rows", "limit", "counts"),
    [
        (numbered(199), None, (199, 0)),
        (numbered(200), None, (180, 20)),
        (numbered(5200), None, (4700, 500)),
        (numbered(900), 16, (16, 0)),
        (numbered(900), 300, (270, 30)),
        ([{"prompt": f"question {number % 2}", "id": number} for number in range(300)], None, (300, 0)),
        ([{"prompt": "question", "id": number} for number in range(300)], None, (300, 0)),
    ],
    ids=["few", "enough", "many", "small-limit", "limit", "two-prompts", "one-prompt"],
)
def test_auto_holds_out_a_tenth_where_that_is_enough_to_measure(tmp_path, rows, limit, counts):
    splits, _ = read(train=write_jsonl(tmp_path / "rows", rows), validation="auto", limit=limit)
    assert (len(splits["train"]), len(splits["validation"])) == counts


@pytest.mark.parametrize(("untrained", "held_out"), [(100, 30), (25, 25), (19, 0)])
def test_auto_holds_out_only_what_a_fork_has_not_trained_on(tmp_path, untrained, held_out):
    file = write_jsonl(tmp_path / "rows", [row | {"id": f"row-{row['answer']}"} for row in numbered(300)])
    reader = SplitReader(DataConfig(train=str(file), validation="auto"), check=lambda sample: None)
    reader.trained_ids = {f"row-{number}" for number in range(untrained, 300)}
    reader.write(splits := Splits(tmp_path / "splits"))
    ids = {sample.id for sample in read_samples(splits.file("validation"))}
    assert (len(ids), ids & reader.trained_ids) == (held_out, set())
