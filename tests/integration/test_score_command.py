import json
import shutil

import pytest
from click.testing import CliRunner

from common import rows_of, write_jsonl
from filterloop.api.filtering import filter
from filterloop.api.scoring import score
from filterloop.cli.main import main
from filterloop.config.inference import KEY_VARIABLE
from filterloop.errors import BadInput
from mock_servers import Reply, chat_answer, mock_server
from shell import prefect_states
from table_files import read_rows, write_rows

KEY = "a-key-for-the-mock-server"


def sets(*overrides):
    return [part for override in overrides for part in ("--set", override)]


def served(server, model="m", revision="first"):
    return sets("infer.engine=openai", f"infer.server={{url: '{server.url}', model: {model}, revision: {revision}}}")


@pytest.fixture
def questions(tmp_path, tiny_model):
    """A config whose model has no weights, and whose filter would score nothing."""
    shutil.copytree(tiny_model, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors"))
    answers = {"easy": [0, 10], "half": [0, 5], "hard": [20, 30], "withheld": [0, 10]}
    write_jsonl(tmp_path / "rows.jsonl", [{"id": name, "prompt": name, "answer": answers[name]} for name in answers])
    settings = {"model": "./tokenizer", "reward": "iou", "data": {"train": "rows.jsonl"}, "filter": {"policy": "none"}}
    (tmp_path / "config.yaml").write_text(json.dumps(settings | {"score": {"rollouts": 2}}))
    return tmp_path / "config.yaml"


def answer(call):
    if call.headers["Authorization"] != f"Bearer {KEY}":
        return Reply(401)
    return chat_answer("0 to 10", "content_filter" if call.body["messages"][0]["content"] == "withheld" else "stop")


@pytest.mark.loop
def test_a_server_scores_the_samples_once(warm_shell, questions, tmp_path):
    shell = warm_shell.with_variables(**{KEY_VARIABLE: KEY})
    with mock_server(answer) as server, mock_server(answer) as moved:
        first = shell("score", questions, "--json", "--out", tmp_path / "scores.jsonl", *served(server))
        again = shell("score", questions, "--out", tmp_path / "scores.parquet", *served(moved))
    assert [(row["id"], row["score"], row["status"]) for row in first.json["samples"]] == [
        ("easy", 1, "too_easy"),
        ("half", 0.5, "trainable"),
        ("hard", 0, "too_hard"),
        ("withheld", None, "broken"),
    ]
    assert first.stages("computed") == [(None, "intake"), (None, "baseline"), (None, "score")]
    assert set(prefect_states(shell, first.json["flow_run"])) == {"Completed"}
    assert "0 to 10" in shell("why", "half", first.json["run"]).stdout
    lines = (tmp_path / "scores.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == rows_of(tmp_path / "scores.parquet") == first.json["samples"]
    assert not moved.calls
    assert "0 stages computed, 3 cached" in again.stdout
    assert "Scored 4 samples: 1 too_easy" in again.stdout
    weights = json.loads((first.folder(None, "baseline") / "key.json").read_text())["inputs"]["weights"]
    assert weights == {"model": "m", "revision": "first"}
    assert not [file for file in shell.home.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert "only scores" in shell("resume", first.json["run"], status=2).stderr


@pytest.mark.loop
def test_from_python_score_then_filter_on_a_table_without_ids(warm_shell, questions, tmp_path, monkeypatch):
    for name, value in (warm_shell.variables | {"FILTERLOOP_HOME": warm_shell.home, KEY_VARIABLE: KEY}).items():
        monkeypatch.setenv(name, str(value))
    spans = {"easy": "[0, 10]", "half": "[0, 5]", "unusable": "", "withheld": "[0, 10]", "most": "[0, 7]"}
    file = write_rows(tmp_path / "rows.csv", [{"Prompt": name, "Answer": span} for name, span in spans.items()])
    with mock_server(answer) as server:
        scored = score(questions, [f"data.train={file}", *served(server)[1::2]], out=tmp_path / "scores.jsonl")
    assert [one.score for one in scored] == [1, 0.5, None, 0.7]
    done = filter(file, "time-r1", tmp_path / "next.csv", scores=tmp_path / "scores.jsonl")
    assert done.dropped == {"too_easy": 1, "broken": 1, "unscored": 1}
    assert [row["Prompt"] for row in read_rows(done.path)] == ["most", "half"]
    with pytest.raises(BadInput, match=r"^data\.train: there is no file"):
        score(questions, ["data.train=gone.csv"])


@pytest.mark.slow
@pytest.mark.loop
def test_another_name_or_rerun_asks_the_server_again(warm_shell, questions):
    shell = warm_shell.with_variables(**{KEY_VARIABLE: KEY})
    with mock_server(answer) as server:
        assert KEY_VARIABLE in warm_shell("score", questions, *served(server, "one"), status=2).stderr
        for options in (served(server, "one"), served(server, "two"), [*served(server, "two"), "--rerun"]):
            assert (None, "baseline") in shell("score", questions, "--json", *options).stages("computed")


@pytest.mark.slow
@pytest.mark.loop
def test_a_server_without_a_revision_may_have_other_weights_by_the_next_run(warm_shell, questions):
    def easy_score(reply):
        with mock_server(lambda call: chat_answer(reply)) as server:
            return warm_shell("score", questions, "--json", *served(server, revision="null")).json["samples"][0][
                "score"
            ]

    assert [easy_score("0 to 10"), easy_score("0 to 5")] == [1, 0.5]


@pytest.mark.slow
@pytest.mark.loop
def test_a_loop_that_scores_its_pool_first_finds_those_scores(warm_shell):
    scored = warm_shell("score", "smoke", "--json", *sets("seed=77"))
    assert len(scored.json["samples"]) == sum(scored.json["statuses"].values()) == 32
    loop = warm_shell.run("smoke", "seed=77", "baseline.score_pool=true", "rounds=1", "test.enabled=false")
    assert {(None, "baseline"), (None, "score")} <= set(loop.stages("cached"))
    assert loop.json["baseline"] == scored.json["baseline"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(
            ([command, *sets("infer.engine=openai")], "each round's checkpoint")
            for command in ("run", "check", "compare")
        ),
        (["score", *sets("infer.engine=openai")], "needs infer.server.url and infer.server.model"),
        (["score", "--out", "scores.txt"], ".jsonl or .parquet"),
        (["score", "--out", "nowhere/scores.jsonl"], "no folder nowhere"),
        (["score", "--out", "rows.jsonl"], "one of the data files"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(questions, monkeypatch, arguments, cause):
    monkeypatch.chdir(questions.parent)
    monkeypatch.delenv("FILTERLOOP_HOME", raising=False)
    result = CliRunner().invoke(main, [*arguments, str(questions)])
    assert result.exit_code == 2
    assert cause in result.stderr
    assert not (questions.parent / ".filterloop" / "runs").exists()
