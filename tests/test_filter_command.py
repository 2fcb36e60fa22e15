import gzip
import json

import pytest
from click.testing import CliRunner

from filterloop.cli.main import main
from support import USER_CODE, shared, vectors, write_jsonl

ROWS = [{"qid": "same", "sentence": "Zoë", "difficulty": value} for value in (30, "65.5", 0, 90, None, 250)]


@pytest.fixture
def run(tmp_path):
    def invoke(file, policy, *options, out="kept.json", status=0):
        arguments = ["filter", file, "--policy", policy, "--out", tmp_path / out, *options]
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == status, result.output
        return result

    return invoke


def write_list(path, rows):
    path.write_text(json.dumps(rows))
    return path


def test_time_r1_keeps_the_originals_rows_in_its_order(tmp_path, run):
    for case in vectors("time_r1_filter"):
        run(write_list(tmp_path / "in.json", case["rows"]), "time-r1", "--max-samples", case["k"])
        assert [row["qid"] for row in json.loads((tmp_path / "kept.json").read_text())] == case["expected"]


def test_the_published_training_file_is_filtered_with_its_rows_unchanged(tmp_path, run):
    file = shared("data/time_r1/train_2k5.json")
    run(file, "time-r1")
    band = [row for row in json.loads(file.read_text()) if 0 < row["difficulty"] <= 70]
    assert json.loads((tmp_path / "kept.json").read_text()) == sorted(band, key=lambda row: -row["difficulty"])


def test_lines_come_back_as_lines_and_every_row_is_accounted_for(tmp_path, run):
    counts = json.loads(run(write_jsonl(tmp_path / "in", ROWS), "time-r1", "--json", out="kept.gz").stdout)
    assert (counts["kept"], counts["dropped"]) == (2, {"too_easy": 1, "too_hard": 1, "broken": 2})
    lines = gzip.decompress((tmp_path / "kept.gz").read_bytes()).splitlines()
    assert list(map(json.loads, lines)) == [ROWS[1], ROWS[0]]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["none"], [0, 1, 2, 3, 4, 5]),
        (["random", "--max-samples", 99], [0, 1, 2, 3]),
        (["gaussian", "--max-samples", 99], [0, 1, 3]),
        (["band", "--low", 0.5], [1, 3]),
    ],
)
def test_other_policies(tmp_path, run, options, kept):
    run(write_list(tmp_path / "in", ROWS), *options)
    assert json.loads((tmp_path / "kept.json").read_text()) == [ROWS[position] for position in kept]


def test_a_draw_follows_its_seed(tmp_path, run):
    file = write_list(tmp_path / "in", [{"difficulty": value} for value in range(1, 99)])
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run(file, "gaussian", "--max-samples", 9, "--seed", seed, out=name)
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text() != (tmp_path / "c").read_text()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('[{"difficulty": 0}, {"difficulty": 85}]', ["time-r1"], "Dropped: 1 too_easy, 1 too_hard"),
        ('[{"score": 0.5}]', ["time-r1"], "no row with a `difficulty`"),
        ('{"difficulty": 5}\n{"difficulty": 6', ["time-r1"], "row 2: not valid JSON"),
        ('[{"difficulty": 5}]', ["time_r1"], "Did you mean 'time-r1'"),
        ('[{"difficulty": 5}]', ["band", "--high", 70], "--high: Input should be less than or equal to 1"),
        ('[{"difficulty": 5}]', [f"{USER_CODE}/policies.py:invents_ids"], "must return values of the `id` column"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, run, content, options, message):
    (tmp_path / "in").write_text(content)
    assert message in run(tmp_path / "in", *options, status=2).stderr
    assert not (tmp_path / "kept.json").exists()


def test_the_input_is_never_overwritten(tmp_path, run):
    run(write_list(tmp_path / "in", ROWS), "time-r1", out="in", status=2)
    assert json.loads((tmp_path / "in").read_text()) == ROWS
