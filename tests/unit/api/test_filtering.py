import gzip
import json

import pytest
from click.testing import CliRunner

from common import USER_CODE, shared, vectors, write_jsonl
from filterloop.api.filtering import filter
from filterloop.cli.main import main
from filterloop.config.task import DataConfig
from filterloop.data.reading import SampleReader
from table_files import SUFFIXES, read_rows, write_rows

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


def questions(*scores, column="Pass Rate"):
    return [{"Task": f"Zoë {n}?", "answer": f"00{n}", column: score} for n, score in enumerate(scores)]


@pytest.mark.parametrize("suffix", [*SUFFIXES, *(f"{suffix}.gz" for suffix in SUFFIXES)])
def test_each_format_comes_back_as_it_was(tmp_path, run, suffix):
    file = write_rows(tmp_path / f"in{suffix}", questions(0.25, 1.0, None, 0.5, 0.0))
    counts = json.loads(run(file, "time-r1", "--score-column", "pass rate", "--json", out=f"out{suffix}").stdout)
    assert counts["dropped"] == {"too_easy": 1, "too_hard": 1, "broken": 1}
    assert read_rows(tmp_path / f"out{suffix}") == [read_rows(file)[3], read_rows(file)[0]]


def test_a_spreadsheets_file_keeps_its_separator_and_its_spelling(tmp_path, run):
    text = "My tasks\r\n\r\nTask;Answer;Difficulty\r\nZoë?;007;12,5\r\nEasy?;NA;100\r\nWhich?;-x;50\r\n"
    (tmp_path / "in.csv").write_text(text, "utf-16")
    assert "keeps 1 cells from running" in run(tmp_path / "in.csv", "band", out="out.csv").stdout
    assert (tmp_path / "out.csv").read_text() == "Task;Answer;Difficulty\nZoë?;007;12,5\nWhich?;'-x;50\n"
    run(tmp_path / "in.csv", "band", "--no-formula-guard", out="out.csv")
    assert (tmp_path / "out.csv").read_text().endswith(";-x;50\n")


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_a_score_may_be_inside_a_column(tmp_path, run, suffix):
    file = write_rows(tmp_path / f"in{suffix}", questions({"rate": 1.0}, {"rate": 0.5}, column="extra_info"))
    run(file, "band", "--score-column", "extra_info.rate", out=f"out{suffix}")
    assert read_rows(tmp_path / f"out{suffix}") == read_rows(file)[1:]


def test_random_needs_no_scores(tmp_path):
    done = filter(write_rows(tmp_path / "in.csv", questions(1, 2, 3)), "random", tmp_path / "out.csv", max_samples=2)
    assert (done.rows, done.kept, done.dropped, len(read_rows(done.path))) == (3, 2, {"over_max_samples": 1}, 2)


@pytest.mark.parametrize("takes_media", [False, True])
@pytest.mark.parametrize("reads_spans", [False, True])
def test_scores_find_rows_without_ids_however_the_model_and_the_reward_read_them(
    tmp_path, run, takes_media, reads_spans
):
    rows = [{"Task": f"When {n}?", "video": "a.mp4", "answer": f"[{n}, 9]"} for n in (0, 1, 2, 1, 4)]
    data = DataConfig(train=str(file := write_rows(tmp_path / "in.csv", rows)), columns={"prompt": "Task"})
    reader = SampleReader(data, lambda sample: None, takes_media=takes_media, reads_spans=reads_spans)
    scored = zip(reader.samples("train", "train", data.train), (0.2, 1, None, 0.6), strict=False)
    scores = write_rows(tmp_path / "s.parquet", [{"id": sample.id, "score": score} for sample, score in scored][::-1])
    assert "No id in" in run(file, "time-r1", "--scores", scores, out="out.csv", status=2).stderr
    result = run(file, "time-r1", "--scores", scores, "--column", "prompt=Task", "--json", out="out.csv")
    assert json.loads(result.stdout)["dropped"] == {"broken": 1, "too_easy": 1, "unscored": 1}
    assert read_rows(tmp_path / "out.csv") == [rows[3], rows[0]]


def test_new_scores_become_time_r1s_difficulty(tmp_path, run):
    rows = [{"video": "a.mp4", "sentence": "x", "timestamp": [1, 2], "qid": n, "difficulty": 99.0} for n in (1, 2)]
    scores = write_jsonl(tmp_path / "scores.jsonl", [{"id": "1", "score": 0.07}, {"id": "2", "score": 0}])
    run(write_list(tmp_path / "in.json", rows), "time-r1", "--scores", scores)
    assert read_rows(tmp_path / "kept.json") == [rows[0] | {"difficulty": 7.0}]


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ([], ["--score-column", "pas_rate"], "Did you mean 'pass_rate'"),
        ([], ["--score-column", "Pass Rate"], "row 2: its Pass Rate is 50, but a score runs from 0 to 1"),
        ([], ["--scores", "s.jsonl"], "has no rows"),
        ([{"id": "a"}], ["--scores", "s.jsonl"], "row 1: it needs an id and a score"),
        ([{"id": "a", "score": 1}] * 2, ["--scores", "s.jsonl"], "row 2: the id 'a' has a score already"),
        ([], ["--scores", "s.jsonl", "--score-column", "x"], "not from both"),
        ([], ["--scores", "s.jsonl", "--out", "s.jsonl"], "would be lost"),
        ([], ["--scores", "gone.jsonl"], "Cannot read gone.jsonl"),
    ],
)
def test_scores_that_cannot_be_used(tmp_path, run, monkeypatch, scores, options, message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "s.jsonl", scores)
    assert message in run(write_list(tmp_path / "in", questions(1, 50)), "band", *options, status=2).stderr
