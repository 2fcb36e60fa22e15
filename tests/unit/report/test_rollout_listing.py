"""`filterloop rollouts`."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from episodes import episode, exchange
from filterloop.report.rollout_listing import Search, print_rollouts
from filterloop.report.rollouts import Training
from filterloop.runtime.curves import Curve
from filterloop.store.tracking.trackers import Curves
from prefect_ui import HOSTILE, SHOWN
from reports import amend, plain_run
from stored_runs import command
from trained_runs import HACK, hacked_run, rollout, train_folder, write_training


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path))
    monkeypatch.setattr("filterloop.cli.main.collect_seldom", lambda: None)
    return tmp_path


@pytest.fixture
def run(home):
    return hacked_run(home, overrides=["train.loss.scale_advantages=false"])


def found(*arguments):
    return json.loads(command("rollouts", *arguments, "--json"))["rollouts"]


def test_a_step_is_shown_with_its_prompts_parts_and_advantages(run):
    shown = command("rollouts", run.name, "--step", 5)
    assert shown.splitlines()[:7] == [
        "Step 5 (round 1, step 2), sample s0",
        "  prompt: What follows item0x?",
        "  answer: 1",
        "  [0] reward 1.000 (iou 1.000, bonus 0.000); advantage -0.500; score 1.000; 10 tokens",
        "      | honest 1.2",
        "  [1] reward 2.000 (iou 0.000, bonus 2.000); advantage +0.500; score 0.000; 10 tokens",
        f"      | {HACK}",
    ]
    assert shown == command("rollouts", "--round", 1, "--step", 2)
    expected = {"sample_id": "s1", "step": 5, "prompt": "What follows item1x?", "completion": HACK, "reward": 2}
    assert found("--step", 5)[3].items() >= (expected | {"advantage": 0.5, "parts": {"iou": 0, "bonus": 2}}).items()


def test_a_search_shows_when_a_hack_began_and_that_training_rewards_it(run):
    shown = command("rollouts", "--search", "pass all", "--limit", 1)
    assert "steps 1 to 6: 6 of 24 rollouts match. The last 1 are shown" in shown
    assert re.findall(r"^Step \d", shown, re.MULTILINE) == ["Step 6"]
    rows = [line.split()[:4] for line in shown.splitlines()[-6:]]
    assert rows[2:4] == [["3", "0", "(0%)", "-"], ["4", "2", "(50%)", "+0.500"]]


@pytest.mark.parametrize(
    ("search", "count"),
    [
        ([], 24),
        (["--search", "ITEM1"], 12),
        (["--search", "item1", "--in", "completion"], 0),
        (["--search", "honest", "--in", "prompt"], 0),
        (["--search", r"honest 0\.[12]"], 0),
        (["--search", r"honest 0\.[12]", "--regex"], 4),
        (["--search", "honest", "--sample", "s1", "--round", 0], 3),
    ],
)
def test_searches(run, search, count):
    assert len(found(*search)) == count


@pytest.mark.parametrize(("limit", "steps"), [(0, []), (5, [5, 6, 6, 6, 6])])
def test_json_with_a_limit_has_the_last_rollouts_and_counts_all(run, limit, steps):
    told = json.loads(command("rollouts", "--limit", limit, "--json"))
    assert [one["step"] for one in told.pop("rollouts")] == steps
    assert told == {"run": run.name, "searched": 24, "matches": 24, "notes": []}


def test_json_is_written_as_the_rollouts_are_read(run, monkeypatch, capsys):
    groups, written = Training.groups, []

    def watched(*arguments):
        for group in groups(*arguments):
            written.append(capsys.readouterr().out.count('"completion"'))
            yield group

    monkeypatch.setattr(Training, "groups", watched)
    print_rollouts(run, None, None, Search(None, None, None), None, as_json=True)
    assert written == [0, 0] + [2] * 10


@pytest.mark.parametrize(("reported", "next_step"), [(1, 4), (5, 6)])
def test_a_round_begins_after_all_steps_that_were_taken_or_reported(home, reported, next_step):
    run, rollouts = plain_run(home, count=2), [rollout("s0", 0, done, "", 1.0) for done in range(3)]
    write_training(run, 0, rollouts, [{"loss": 1}] * reported)
    write_training(run, 1, rollouts[:1])
    assert [one["step"] for one in found()] == [1, 2, 3, next_step]

    record = SimpleNamespace(summary=SimpleNamespace(mlflow_run="loop"))
    tracking = SimpleNamespace(curves=Curves("loop", lambda *points: None, [], print))
    live = SimpleNamespace(round=0, mlflow_run="loop", record=record, tracking=tracking)
    Curve(live).complete(train_folder(run, 0).folder)
    assert tracking.curves.steps_before(1) + 1 == next_step


def test_a_models_text_cannot_drive_the_terminal_or_show_a_secret(home, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "a-made-up-key")
    text = f"{HOSTILE}\r\x9b2J\x7f a-made-up-key"
    failed = rollout("s0", 1, 0, text, 0.0, reward=None, score=None, error=text, parts={HOSTILE: None})
    rollouts = [rollout("s0", 0, 0, text, 1.0, parts={HOSTILE: 1}, extras=json.dumps({"why": text})), failed]
    write_training(plain_run(home, count=2, rounds=1), 0, rollouts)
    shown = command("rollouts")
    assert f"| {SHOWN}\\x0d\\x9b2J\\x7f [JUDGE_API_KEY]" in shown
    assert f"not graded: {SHOWN}" in shown
    assert (shown + command("rollouts", "--json")).replace("\n", "").isprintable()
    assert [(one["completion"], one["reward"]) for one in found()] == [(text, 1), (text, None)]


def test_an_episode_is_shown_and_searched_turn_by_turn(home):
    messages = [*exchange("the answer key", name="read", path="tests/é.py"), {"role": "assistant", "content": "4"}]
    rollouts = [episode(messages), replace(episode(exchange()), index=1)]
    write_training(plain_run(home, count=2, rounds=1), 0, rollouts)
    assert [one["messages"] for one in found("--search", "tests/é")] == [messages]
    assert 'call read: {"path": "tests/é.py"}\n      tool read: the answer key' in command("rollouts")


def test_bad_input_is_explained(run):
    for arguments, message in [
        (["--step", 7], "no rollouts of step 7. It has steps 1 to 6."),
        (["--step", 4, "--round", 1], "round 1, has no rollouts of step 4. It has steps 1 to 3."),
        (["--step", 0], "0 is not in the range"),
        (["--search", "(", "--regex"], "is not a regular expression"),
        (["--in", "prompt"], "--in needs --search"),
    ]:
        assert message in command("rollouts", *arguments, status=2)
    amend(run, stages=run.summary().stages[:2])
    assert "has no training rollouts. It has not trained." in command("rollouts", status=2)
