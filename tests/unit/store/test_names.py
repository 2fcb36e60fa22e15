"""Runs' names, and what `runs` and `diff` say of made-up records."""

import json
from dataclasses import replace

import pytest

from filterloop.api.running import mention_edited_config
from filterloop.config.defaults import decided
from filterloop.config.loading import save_config
from filterloop.errors import BadInput
from filterloop.records.summary import Best, Rescoring, RoundSummary, RunSummary
from filterloop.runtime.request import Request
from filterloop.store.home import Home
from filterloop.store.runs import find_run
from stored_runs import command, config_of_defaults, finished, publishing, record_run

ROW = RoundSummary(
    round=0,
    pool=9,
    kept=7,
    dropped={},
    validation=0.5,
    validation_sets={},
    validation_sources={},
    accepted=True,
    path="",
)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path))
    return Home(tmp_path)


def named(home, run_id, name, *overrides, **fields):
    run = record_run(home, run_id, *overrides, **fields)
    with run.alive():
        run.update(name=name)
    return run


def test_a_name_stands_for_the_latest_run_that_has_it_even_if_it_ends_in_an_id(home):
    for run_id, name in (("aaaaaaaa", "mine"), ("bbbbbbbb", "mine"), ("cccccccc", "after-aaaaaaaa")):
        named(home, run_id, name)
    found = [find_run(home, text).name for text in ("mine", "aaaaaaaa", "after-aaaaaaaa", "smoke aaaaaaaa")]
    assert found == ["bbbbbbbb", "aaaaaaaa", "cccccccc", "aaaaaaaa"]
    assert "Did you mean 'mine'" in command("status", "mien", status=2)
    for text in ("", "..", "../runs", "/"):
        assert "There is no run" in command("rm", text, "--yes", status=2)


def test_a_name_follows_a_resume_but_not_a_fork_or_the_resume_of_an_earlier_run(home):
    named(home, "1", "mine", rounds=[ROW])
    named(home, "2", "mine", rounds=[ROW], resumes="1")
    order = Request(resume="mine", overrides=["rounds=5"]).resolve(home)
    assert (order.name, order.resumes) == ("mine", "2")
    assert Request(resume="mine", from_round=1).resolve(home).name is None
    assert Request(resume="mine", from_round=1, name="fork").resolve(home).name == "fork"
    assert Request(resume="1").resolve(home).name is None


def test_a_taken_name_passes_only_to_a_repeat_or_from_a_run_that_has_nothing_to_show(home):
    run = named(home, "1", "mine", rounds=[ROW])
    named(home, "2", "broken", state="failed")
    assert Request("smoke", name="mine").resolve(home).name == "mine"
    assert Request("smoke", ["seed=1"], name="broken").resolve(home).name == "broken"
    assert "run 1, which differs in seed" in command("run", "smoke", "--set=seed=1", "--name=mine", status=2)
    assert "is the id of a run" in command("run", "smoke", "--name=2", status=2)
    with run.alive():
        run.update(state="running")
        assert "still running" in command("run", "smoke", "--name=mine", status=2)
        # Prefect's Retry comes back as the same run.
        assert Request("smoke", name="mine").resolve(home, run.summary).name == "mine"


def test_a_repeat_keeps_its_name_if_the_earlier_run_has_only_decided_its_defaults(home):
    file, config = config_of_defaults(home.folder)
    values = {"train.steps": 100, "train.epochs": None, "prompt.max_completion_tokens": 4096}
    for run_id, name, resumes in (("1", "mine", None), ("2", "mine", "1"), ("3", "typed", None), ("4", "late", "2")):
        save_config(decided(config, values), named(home, run_id, name, resumes=resumes).files.config)
    find_run(home, "1").note_defaults(values)
    assert [Request(file, name=name).resolve(home).name for name in ("mine", "late")] == ["mine", "late"]
    for request in (Request(file, ["train.steps=5"], name="mine"), Request(file, name="typed")):
        with pytest.raises(BadInput, match=r"differs in .*train\.steps"):
            request.resolve(home)


def test_a_retry_resumes_or_forks_the_run_that_its_first_attempt_did(home):
    named(home, "1", "mine", rounds=[ROW])
    retried = named(home, "2", "mine", resumes="1", state="running")
    with retried.alive():
        assert Request(resume="mine").resolve(home, retried.summary).resumes == "1"
    fork = named(home, "3", None, resumes="1", state="failed")
    named(home, "4", "mine", rounds=[ROW])
    assert Request(resume="mine", from_round=1).resolve(home, fork.summary).fork.run == "1"


def test_an_evaluation_keeps_the_run_that_a_name_stood_for(home, capsys):
    named(home, "1234e567", "mine")
    request = Request("smoke", ["evaluate.arms.trained.run=mine"], kind="evaluate", name="scores")
    evaluation = named(home, "2", "scores", kind="evaluate")
    with evaluation.alive():
        evaluation.update(overrides=request.overrides)
    save_config(replace(request, name=None).resolve(home).config, evaluation.files.config)
    mention_edited_config(evaluation.files)
    assert not capsys.readouterr().err
    assert request.resolve(home).name == "scores"
    named(home, "3", "mine")
    assert Request(resume="2", kind="evaluate").resolve(home).config.evaluate.arms["trained"].run == "1234e567"
    assert request.resolve(home, evaluation.summary).config.evaluate.arms["trained"].run == "1234e567"
    named(home, "4", "other")
    edited = replace(request, overrides=["evaluate.arms.trained.run=other"])
    assert edited.resolve(home, evaluation.summary).config.evaluate.arms["trained"].run == "4"


@pytest.mark.parametrize("name", ["", " a", "a ", "-a", "../a", "a/b", "<b>", "$(id)", "a\n", "\x1b[2J", "a" * 65])
def test_a_name_that_is_not_plain_is_refused(home, name):
    with pytest.raises(BadInput, match="--name: a name has up to 64") as refusal:
        Request("smoke", name=name).resolve(home)
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize("name", ["lr=1e-5", "first try", "größer", "20270101"])
def test_names_that_people_give_are_taken(home, name):
    assert Request("smoke", name=name).resolve(home).name == name


def test_runs_lists_each_with_its_model_state_and_best_score(home):
    assert json.loads(command("runs", "--json"))["runs"] == []
    assert "There are no runs" in command("runs")
    named(home, "1", "mine", "model=some/\x1bmodel", rounds=[ROW], best=Best(round=0, validation=0.5, path=""))
    named(home, "2", "mine", model="other/model", state="running")
    record_run(home, "3").files.summary_file.write_text("{")
    listed = json.loads(command("runs", "--json"))
    assert [[run[key] for key in ("run", "name", "state", "model", "started", "best")] for run in listed["runs"]] == [
        ["1", "mine", "completed", "some/\x1bmodel", "1", 0.5],
        ["2", "mine", "failed", "other/model", "2", None],
    ]
    assert listed["damaged"] == ["3"]
    _, first, _, damaged = command("runs").splitlines()
    assert first.split() == ["1", "mine", "(earlier)", "1", "completed", r"some/\x1bmodel", "1", "0.500", "-"]
    assert "run 3 is damaged" in damaged


def test_diff_shows_settings_results_and_an_input_that_changed_under_the_same_settings(home):
    stages = []
    for number, (name, inputs) in enumerate(
        [("model", {}), ("intake", {"rows": "a" * 64}), ("intake", {"rows": "b" * 64})]
    ):
        with publishing(home, name, number, **inputs) as folder:
            stages.append(finished(folder))
    long = "Think it over. " * 20
    named(home, "1", "one", f"prompt.system={long}Be brief.{long}", rounds=[ROW], stages=stages[:2])
    changes = f"prompt.system={long}Be \x1bbold.{long}", "train.learning_rate=0.5", "reward.weight=2"
    rounds = [ROW.model_copy(update={"round": number, "validation": 0.75}) for number in (0, 1)]
    named(home, "2", "two", *changes, rounds=rounds, stages=stages[::2])
    found = json.loads(command("diff", "one", "two", "--json"))
    assert found["settings"].keys() == {"prompt.system", "train.learning_rate", "reward.0.weight"}
    assert found["settings"]["train.learning_rate"] == [1e-4, 0.5]
    assert [found["results"][f"round.{number}.validation"] for number in (0, 1)] == [[0.5, 0.75], [None, 0.75]]
    assert found["shared_stages"] == 1
    assert found["diverges_at"] == {"stage": "intake", "why": ["rows: its content has changed"]}
    shown = command("diff", "one", "two")
    assert "Be brief." in shown
    assert r"Be \u001bbold." in shown
    assert "The settings are the same." in command("diff", "one", "1")


def test_diff_says_when_scores_do_not_compare(home):
    rescorings = [[], [Rescoring(before_round=1, round=0, validation=0.25)]]
    for number, rescored in enumerate(rescorings):
        reward = [{"function": "mine"} | ({"version": 2} if number else {})]
        with publishing(home, "test", number, reward=reward, **{"test samples": str(number)}) as folder:
            results = {"rounds": [ROW], "rescorings": rescored, "test": {"start": 0, "best": 1}}
            record_run(home, str(number), stages=[finished(folder)], **results)
    assert "do not compare, since the runs differ in: test samples." in command("diff", "0", "1")
    assert json.loads(command("diff", "0", "1", "--json"))["results"]["round.0.scored_again"] == [None, 0.25]


def test_diff_shows_no_secret_that_an_earlier_release_left_in_a_key(home):
    for number, reward in enumerate([{"name": "iou"}, {"name": "mine", "options": {"api_key": "sk-made-up-here"}}]):
        with publishing(home, "baseline", number, reward=[reward]) as folder:
            record_run(home, str(number), stages=[finished(folder)])
    for runs in (("0", "1"), ("1", "0")):
        shown = command("diff", *runs)
        assert "reward.options.api_key" in shown
        assert "sk-made-up" not in shown


def test_a_summary_of_an_earlier_release_has_no_name():
    summary = RunSummary.model_validate({"run": "1", "config": "smoke", "started": ""})
    assert (summary.name, summary.title) == (None, "1")
