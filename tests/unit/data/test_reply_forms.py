"""Reading pairs and examples in each form."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common import vectors, write_jsonl
from filterloop.config.task import DataConfig
from filterloop.data.preferences.readers import ExampleReader, PairReader
from filterloop.errors import BadInput
from filterloop.records.calibration import CALIBRATION_FILE, Calibration
from filterloop.records.intake import Splits
from filterloop.records.preferences import Example, Pair, split_pairs
from filterloop.records.samples import read_samples
from pairs import BLUE, GREEN, TALK, assistant, user

DIALOGUE = "\n\nHuman: Hello\n\nAssistant: Hi.\n\nHuman: Sky?\n\nAssistant:"


ASKED = [user("Sky?")]


def reader(kind, file, **settings):
    return kind(DataConfig(train=str(file), **settings), takes_media=True)


@pytest.mark.parametrize(
    ("row", "prompt", "chosen", "rejected"),
    [
        ({"prompt": DIALOGUE, "chosen": " Blue.", "rejected": " Green."}, DIALOGUE, " Blue.", " Green."),
        ({"chosen": f"{DIALOGUE} It is blue.", "rejected": f"{DIALOGUE} It is."}, DIALOGUE, " It is blue.", " It is."),
        ({"prompt": "Sky?", "chosen": f"{DIALOGUE} A", "rejected": f"{DIALOGUE} B"}, DIALOGUE, " A", " B"),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, "The sky is", " blue.", " black."),
        ({"prompt": TALK, "chosen": BLUE, "rejected": GREEN}, TALK, "Blue.", "Green."),
        ({"chosen": TALK + BLUE, "rejected": TALK + GREEN}, TALK, "Blue.", "Green."),
        ({"prompt": TALK[:1], "chosen": TALK[1:] + BLUE, "rejected": TALK[1:] + GREEN}, TALK, "Blue.", "Green."),
        (
            {"prompt": "Sky?", "messages": ASKED + BLUE, "chosen": ASKED + BLUE, "rejected": ASKED + GREEN},
            *(ASKED, "Blue.", "Green."),
        ),
        ({"system": "Be brief.", "Question": "Sky?", "Chosen": 0, "Rejected": 1}, "Sky?", "0", "1"),
    ],
)
def test_each_form_of_a_pair(tmp_path, row, prompt, chosen, rejected):
    [pair] = reader(PairReader, write_jsonl(tmp_path / "pairs.jsonl", [row])).pairs()
    assert (pair.sample.prompt, pair.chosen, pair.rejected, pair.sample.answer) == (prompt, chosen, rejected, chosen)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": " Blue.\n"}, "its replies are equal"),
        ({"chosen": f"{DIALOGUE} A", "rejected": f"{DIALOGUE} A"}, "its replies are equal"),
        ({"prompt": "Sky?", "chosen": " ", "rejected": "Green."}, "its chosen reply is empty"),
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": None}, "its rejected reply is empty"),
        ({"chosen": f"{DIALOGUE} A", "rejected": f"{DIALOGUE} "}, "its rejected reply is empty"),
        ({"chosen": "The sky is", "rejected": "The sky is green."}, "its chosen reply is empty"),
        ({"prompt": ASKED, "chosen": BLUE, "rejected": []}, "its rejected reply is empty"),
        ({"chosen": ASKED + BLUE, "rejected": [*ASKED, assistant("")]}, "its rejected reply is empty"),
        ({"chosen": TALK + BLUE, "rejected": ASKED + GREEN}, "its replies answer different prompts"),
        ({"chosen": f"{DIALOGUE} A", "rejected": "\n\nHuman: Hi\n\nAssistant: B"}, "its replies answer different"),
        ({"chosen": "Blue.", "rejected": "Black."}, "its replies answer different prompts"),
        ({"chosen": "Human: Hello", "rejected": "Human: Hi"}, "a transcript has no Assistant: turn"),
        ({"chosen": TALK, "rejected": ASKED}, "its chosen reply does not end with an assistant message"),
        ({"prompt": ASKED + BLUE, "chosen": "A", "rejected": "B"}, "its prompt ends with an assistant message"),
        ({"prompt": ASKED, "chosen": [assistant([{"type": "image"}])], "rejected": GREEN}, "its chosen reply holds"),
        ({"chosen": BLUE, "rejected": GREEN}, "its prompt is empty"),
        ({"prompt": "Sky?", "answer": "Blue."}, "no chosen and rejected"),
    ],
)
def test_a_pair_that_teaches_nothing_is_set_aside_with_its_reason(tmp_path, row, reason):
    good = {"prompt": "Sea?", "chosen": "Wet.", "rejected": "Dry."}
    read = reader(PairReader, write_jsonl(tmp_path / "pairs.jsonl", [good, row]))
    assert [pair.chosen for pair in read.pairs()] == ["Wet."]
    assert [(aside.row, aside.reason[: len(reason)]) for aside in read.set_aside] == [(2, reason)]


def test_pairs_keep_their_media(tmp_path):
    video = {"prompt": "Why?", "better_output": "A", "worse_output": "B", "video_path": ["a.mp4", "b.mp4"]}
    [pair] = reader(PairReader, write_jsonl(tmp_path / "next.jsonl", [video])).pairs()
    assert [(medium.kind, medium.location) for medium in pair.sample.media] == [("video", "a.mp4"), ("video", "b.mp4")]
    parts = [{"type": "text", "text": "What?"}, {"type": "image", "text": None}]
    replies = {name: [assistant([{"type": "text", "text": name}])] for name in ("chosen", "rejected")}
    row = {"prompt": [user(parts)], "images": [{"bytes": b"picture", "path": None}], **replies}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "trl.parquet")
    [pair] = reader(PairReader, tmp_path / "trl.parquet").pairs()
    assert pair.sample.prompt == [user([{"type": "text", "text": "What?"}, {"type": "image"}])]
    assert (len(pair.sample.media), pair.chosen, pair.rejected) == (1, "chosen", "rejected")


def test_replies_in_a_table_stay_as_they_are_written(tmp_path):
    rows = [["Sort.", " [1, 2]", "[2,1]"], ["", json.dumps(ASKED + BLUE), json.dumps(ASKED + GREEN)]]
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=";", quoting=csv.QUOTE_ALL)
        writer.writerows([["Export", "", ""], ["Prompt", "Chosen", "Rejected"], *rows])
    pairs = reader(PairReader, tmp_path / "pairs.csv").pairs()
    assert [(pair.chosen, pair.rejected) for pair in pairs] == [(" [1, 2]", "[2,1]"), ("Blue.", "Green.")]


def test_pairs_on_one_question_are_all_kept_and_come_back_from_a_split(tmp_path):
    rows = [{"id": 7, "prompt": "Sky?", "response": "R", "chosen": "Blue.", "rejected": other} for other in "AB"]
    reader(PairReader, write_jsonl(tmp_path / "pairs.jsonl", rows)).write(splits := Splits(tmp_path / "splits"))
    pairs = [Pair.of(sample) for sample in read_samples(splits.file("train"))]
    assert [(pair.sample.answer, pair.rejected) for pair in pairs] == [("R", "A"), ("R", "B")]
    examples = [example for pair in pairs for example in pair.examples(chosen_only=False)]
    assert [example.response for example in examples] == ["Blue.", "A", "Blue.", "B"]
    assert len({example.sample.id for example in examples}) == 4
    assert [example.response for example in pairs[0].examples(chosen_only=True)] == ["Blue."]


@pytest.mark.parametrize(
    ("row", "prompt", "videos"),
    [
        ({"prompt": "Sky?", "response": "Blue."}, "Sky?", []),
        ({"prompt": "Sky?", "completion": "Blue."}, "Sky?", []),
        ({"prompt": TALK, "completion": BLUE}, TALK, []),
        ({"messages": TALK + BLUE, "prompt": "Sky?"}, TALK, []),
        ({"question": "Sky?", "answer": "Blue."}, "Sky?", []),
        ({"instruction": "Name its colour.", "input": "Sky", "output": "Blue."}, "Name its colour.\n\nSky", []),
        ({"prompt": "Sky?", "response": "Green.", "chosen": "Blue.", "rejected": "Green."}, "Sky?", []),
        (
            {"prompt": "Sky?", "output": "Blue.", "video_path": "a.mp4"},
            [user([{"type": "video"}, {"type": "text", "text": "Sky?"}])],
            ["a.mp4"],
        ),
    ],
)
def test_each_form_of_an_example(tmp_path, row, prompt, videos):
    rows = [row, {"prompt": "Sea?", "response": ""}, {"prompt": "Sea?"}]
    read = reader(ExampleReader, write_jsonl(tmp_path / "examples.jsonl", rows))
    [example] = map(Example.of, read.samples("train", "train", [str(tmp_path / "examples.jsonl")]))
    assert (example.sample.prompt, example.response) == (prompt, "Blue.")
    assert [medium.location for medium in example.sample.media] == videos
    assert [aside.reason[:21] for aside in read.set_aside] == ["its response is empty", "no response, completi"]


def test_the_split_is_verls_where_that_is_sound():
    for case in vectors("hh_split"):
        assert split_pairs(case["n"]) == (range(*case["expected"]["train"]), range(*case["expected"]["test"]))


def test_train_and_test_never_overlap():
    for count in range(1, 50):
        train, test = split_pairs(count)
        assert [*train, *test] == list(range(count))
        assert train
        assert test or count == 1


def test_a_calibration_keeps_order_and_stays_within_0_and_1(tmp_path):
    assert Calibration.beside(tmp_path) is None
    Calibration.fit([8.0, 12.0]).write_beside(tmp_path)
    scores = [Calibration.beside(tmp_path).score(raw) for raw in (-1e30, 8, 10, 12, 1e30)]
    assert scores == pytest.approx([0, 0.1402, 0.5, 0.8598, 1], abs=1e-4)
    assert Calibration.fit([3.0, 3.0]) == Calibration(center=3.0, scale=1.0)


@pytest.mark.parametrize("text", ['{"center": 0, "scale": 0}', '{"mean": 1, "std": 2}', "{"])
def test_a_damaged_calibration_is_refused(tmp_path, text):
    (tmp_path / CALIBRATION_FILE).write_text(text)
    with pytest.raises(BadInput, match="should look like"):
        Calibration.beside(tmp_path)
