"""What the Prefect UI is given: workers' logs, time left, a failure's first line, and links. test_up.py looks at it."""

import io
import json
import logging
import sys
import threading

import numpy as np
import pytest
from prefect.utilities.names import generate_slug
from rich.console import Console
from rich.text import Text

from filterloop.config.loading import load_config
from filterloop.errors import BadInput, RetryableError, StageFailed
from filterloop.flows.deployed import _title
from filterloop.launch.processes import log_tail
from filterloop.launch.workers import _last_exception
from filterloop.records.summary import RoundSummary, RunSummary, StageSummary
from filterloop.report.progress import Display, EtaEstimator, StageProgress, earlier_seconds, time_left_text
from filterloop.runtime.ui import artifacts
from filterloop.runtime.ui.artifacts import Histogram
from filterloop.runtime.ui.logs import (
    BURST_CHARACTERS,
    CHARACTERS_PER_SECOND,
    ENTRIES_AT_ONCE,
    LONGEST_ENTRY,
    WorkerLogs,
    keep_run_logs_plain,
    resume_advice,
    with_advice,
)
from filterloop.runtime.ui.outlook import loop_outlook
from filterloop.store.home import Home
from filterloop.store.tracking.mlflow_ui import mlflow_run_url, note_own_ui, own_ui_port
from prefect_ui import HOSTILE, SHOWN

SECRET = "a-made-up-key"


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", SECRET)


def say(stage, job, text, file="worker.log"):
    (stage / "jobs" / job).mkdir(parents=True, exist_ok=True)
    with (stage / "jobs" / job / file).open("a") as log:
        log.write(text)


def entries(found):
    return [entry for _, entry in found]


def test_new_whole_lines_are_passed_on_once_as_text_and_without_secrets(tmp_path):
    say(tmp_path, "train", "of an earlier attempt\n")
    logs = WorkerLogs(tmp_path)
    say(tmp_path, "train", f"{HOSTILE}\nthe key is {SECRET[:9]}")
    assert entries(logs.news()) == [f"train: {SHOWN}"]
    assert entries(logs.news()) == []
    say(tmp_path, "train", f"{SECRET[9:]}\n")
    say(tmp_path, "train", "on another host", file="worker.1.log")
    assert entries(logs.news()) == ["train: the key is [JUDGE_API_KEY]"]
    assert entries(logs.read_rest()) == ["train part 1: on another host"]


@pytest.mark.parametrize("shift", range(0, len(SECRET), 3))
def test_no_cut_leaves_a_part_of_a_secret(tmp_path, shift):
    logs = WorkerLogs(tmp_path)
    say(tmp_path, "train", f"{SECRET * 10_000}\n{'.' * shift}{SECRET * 100}\nthe end\n")
    [entry] = entries(logs.news())
    assert "made" not in entry
    assert "130 kB left out" in entry
    assert entry.endswith("…\ntrain: the end")


def test_64_chatty_shards_are_all_heard_within_the_allowance(tmp_path):
    now, sent, shards = [0], [], [f"shard-{number}" for number in range(64)]
    logs = WorkerLogs(tmp_path, clock=lambda: now[0])
    for now[0] in range(0, 1200, 20):
        for shard in shards:
            say(tmp_path, shard, f"{'chatter ' * 100}\n" * 6)
        news = list(logs.news())
        assert len(news) <= ENTRIES_AT_ONCE
        sent += news
    allowance = BURST_CHARACTERS + 1200 * CHARACTERS_PER_SECOND
    assert allowance / 2 < sum(map(len, entries(sent))) <= allowance + LONGEST_ENTRY
    assert {job.folder.name for job, _ in sent} == set(shards)
    for shard in shards:
        say(tmp_path, shard, "the cause\n")
    last = entries(logs.read_rest())
    assert sorted(entry.splitlines()[-1] for entry in last) == sorted(f"{shard}: the cause" for shard in shards)
    assert max(map(len, last)) < LONGEST_ENTRY + 100


def test_time_left_leaves_out_loading_and_resumed_work_and_starts_anew_with_a_wave():
    pace = EtaEstimator()
    seen = [(40, 100, 0), (40, 100, 500), (50, 100, 600), (60, 100, 620), (60, 100, 630), (0, 30, 700), (10, 30, 710)]
    assert [pace.seconds_left(*one) for one in seen] == [None, None, None, 80, 80, None, None]
    assert str(StageProgress(60, 100, "steps", ", loss 1", 80)) == "60/100 steps, loss 1, about 1 min 20 s left"


def summary_of(*stages, rounds=0, **fields):
    row = {"pool": 1, "kept": 1, "dropped": {}, "validation": 1, "validation_sets": {}, "validation_sources": {}}
    return RunSummary(
        run="1234abcd",
        config="mine.yaml",
        started="",
        stages=[StageSummary(round=n, name=name, state=state, seconds=seconds) for n, name, state, seconds in stages],
        rounds=[RoundSummary(round=number, accepted=True, path="", **row) for number in range(rounds)],
        **fields,
    )


def test_a_loops_time_left_follows_the_last_round_that_was_computed():
    now, half = (1, "train", "running", None), StageProgress(5, 10, "steps")
    computed = summary_of((0, "train", "computed", 3000), (0, "infer", "computed", 600), now, rounds=1)
    expected = ["25% · about 3 h 40 min left", "1 of 5 rounds done", "Now round 1 train: 5/10 steps"]
    assert loop_outlook(computed, 5, half, stage_seconds=1200).lines() == expected
    cached = summary_of((0, "train", "cached", 1), now, rounds=1)
    assert loop_outlook(cached, 5).lines() == ["20%", "1 of 5 rounds done", "Now round 1 train"]
    stopped = summary_of(rounds=1, state="stopped", reason="The pool is empty.")
    assert loop_outlook(stopped, 5).lines() == ["100% · stopped", "1 of 5 rounds done", "The pool is empty."]


def test_a_loops_time_left_is_never_less_than_its_stages():
    last_round = summary_of(
        (0, "train", "computed", 60), (0, "infer", "computed", 120), (1, "train", "running", None), rounds=1
    )
    slower = StageProgress(5, 10, "steps", seconds_left=600)
    assert loop_outlook(last_round, 2, slower, stage_seconds=600).news == time_left_text(600 + 120)


def test_a_resumed_loop_has_the_time_left_that_its_stages_took_in_earlier_runs():
    def at(summary, *paths, **fields):
        stages = [stage.model_copy(update={"path": path}) for stage, path in zip(summary.stages, paths, strict=True)]
        return summary.model_copy(update={"stages": stages, **fields})

    first = summary_of((0, "train", "computed", 3000), (1, "train", "failed", 1000), rounds=1)
    second = summary_of((0, "train", "cached", 0), (1, "train", "running", None), rounds=1)
    first = at(first, "stages/a-1", "work/b/output", run="first")
    second = at(second, "stages/a-1", "work/b/output", resumes="first")
    earlier = earlier_seconds(second, {"first": first}, [])
    assert loop_outlook(second, 3, None, 200, earlier).news == time_left_text(3000 - 1000 - 200 + 3000)


def test_a_typed_name_is_kept_and_a_made_up_one_gives_way_to_the_config():
    for typed in ("lr-test", "no-filter", "Big-Batch", "Tasty-Experiment", "my run"):
        assert _title("mine", typed) == typed
    for either in ("tiny-llama", "Small-Batch"):
        assert _title("mine", either) == f"mine {either}"
    assert {_title("mine", name) for name in ("", "brave-otter", "Tasty-Vicuña")} == {"mine"}
    assert all(_title("mine", generate_slug(2)).startswith("mine") for _ in range(300))


def test_a_score_on_an_edge_is_in_the_bin_that_starts_there():
    found = Histogram.of(np.array([0, 0.3, 0.7, 0.7, 1, np.nan]), np.array([False, True, True, False, False, True]))
    assert (found.totals, found.unscored) == ([1, 0, 0, 1, 0, 0, 0, 2, 0, 1], 1)
    assert found.kept == [0, 0, 0, 1, 0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("error", "kind", "cause"),
    [
        (RetryableError("Training was killed.\nThe last lines"), RetryableError, "Training was killed."),
        (BadInput("No row can be used:\n  3 are too long"), BadInput, "No row can be used: 3 are too long."),
        (KeyError(SECRET), StageFailed, "KeyError: '[JUDGE_API_KEY]'."),
        (StageFailed(HOSTILE), StageFailed, f"{SHOWN}."),
        (StageFailed("x" * 9000), StageFailed, f"{'x' * 500}…"),
    ],
    ids=["fault", "list", "unforeseen", "hostile", "long"],
)
def test_a_failures_first_line_has_the_cause_and_the_command_once(error, kind, cause):
    summary = summary_of((2, "train", "failed", 1))
    for _level in ("stage", "run"):
        error = with_advice(error, resume_advice(summary, error, can_retry=False))
    assert type(error) is kind
    assert str(error).startswith(f"{cause} To go on from round 2 train, run `filterloop resume 1234abcd`")
    assert str(error).count("filterloop resume") == 1


@pytest.mark.parametrize(("command", "is_arm"), [("score", False), ("compare", True)])
def test_what_cannot_be_resumed_is_repeated(command, is_arm):
    advice = resume_advice(summary_of(only_scores=not is_arm, is_arm=is_arm), StageFailed(""), can_retry=False)
    assert advice == f"To go on, repeat `filterloop {command}`."


@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
def test_a_workers_exception_is_found_among_its_last_lines(tmp_path, prefix):
    lines = [
        "Traceback (most recent call last):",
        '  File "a.py", line 1, in f',
        "    g()",
        "    ^^^",
        "OSError: why",
        "more",
    ]
    (tmp_path / "log").write_text("".join(f"{prefix}{line}\n" for line in lines))
    assert _last_exception(log_tail(tmp_path / "log")) == "OSError: why"


@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
def test_a_workers_last_lines_hold_a_traceback_that_it_repeated_once(tmp_path, prefix):
    def raised(place, message):
        return ["Traceback (most recent call last):", f'  File "{place}", line 1, in f', "    g()", message]

    calls = [line for n in range(300) for line in raised("reward.py", f"ValueError: sample {n}")]
    lines = [*calls, *raised("trainer.py", "OSError: why"), "the end"]
    (tmp_path / "log").write_text("".join(f"{prefix}{line}\n" for line in lines))
    assert log_tail(tmp_path / "log").splitlines()[1:] == [f"  {prefix}{line}" for line in lines[-9:]]


def test_a_failures_details_are_logged_by_its_flow_and_not_also_by_its_task():
    keep_run_logs_plain()
    error, logged = StageFailed("Training failed.\nTraceback"), []
    for logger in map(logging.getLogger, ("prefect.task_runs", "prefect.flow_runs")):
        record = logger.makeRecord(logger.name, logging.ERROR, "", 0, "It met %r", (error,), (type(error), error, None))
        assert logger.filter(record)
        logged.append(logging.Formatter().format(record))
    assert logged == ["Training failed.", "Training failed.\nTraceback"]


def test_prefects_own_lines_about_an_error_are_text_without_secrets():
    keep_run_logs_plain()
    logger = logging.getLogger("prefect.task_runs")
    try:
        raise ValueError(f"{SECRET} {HOSTILE} [/INST] [link=http://evil.test]x")
    except ValueError as error:
        record = logger.makeRecord(logger.name, logging.ERROR, "", 0, "It met %r", (error,), sys.exc_info())
    assert logger.filter(record)
    text = logging.Formatter().format(record)
    assert f"ValueError: [JUDGE_API_KEY] {SHOWN}" in text
    assert SECRET not in text
    assert "\x1b" not in text
    # As `prefect deployment run --watch` reads it.
    assert "[/INST] [link=http://evil.test]x" in Text.from_markup(text).plain.replace("\u2060", "")


@pytest.mark.parametrize("block", ["arms", "suites"])
def test_an_evaluations_table_can_hold_no_markup_because_its_names_cannot(block):
    with pytest.raises(BadInput, match="may hold only letters"):
        load_config("demo-eval", [f"evaluate.{block}={json.dumps({HOSTILE: {}})}"])


def test_a_stages_title_is_text_in_a_terminals_bar():
    display, terminal = Display(lambda line: None), io.StringIO()
    display._console = Console(file=terminal, force_terminal=True, force_interactive=True, width=200)
    with display.working_on(f"[/b] {{x}} {HOSTILE}"):
        display.advance(1, 2, "steps")
    assert f"[/b] {{x}} {SHOWN}" in terminal.getvalue()


@pytest.mark.parametrize(
    ("uri", "url"),
    [
        ("", "http://127.0.0.1:5000/#/runs/ab"),
        ("postgresql://me:hush@db/mlflow", "http://127.0.0.1:5000/#/runs/ab"),
        (
            "https://me:hu/sh@mlflow.example:8443/team (a)/?token=hush",
            "https://mlflow.example:8443/team%20%28a%29/#/runs/ab",
        ),
        ("databricks://profile", None),
    ],
)
def test_a_link_to_mlflow_holds_no_credentials(tmp_path, monkeypatch, uri, url):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert mlflow_run_url(Home(tmp_path), "ab") == url


def test_up_takes_the_port_again_that_links_lead_to(tmp_path):
    note_own_ui(Home(tmp_path), "http://127.0.0.1:5123")
    assert own_ui_port(Home(tmp_path)) == 5123


def test_a_server_that_hangs_and_then_refuses_costs_one_line_and_only_the_latest_is_sent(monkeypatch):
    said, tried, answers = [], [], threading.Event()

    class Refusing:
        def request(self, method, path, json):
            tried.append(json["data"])
            answers.wait()
            raise ConnectionError("it is away")

    monkeypatch.setattr(artifacts, "get_client", lambda sync_client: Refusing())
    monkeypatch.setattr(artifacts, "_PATIENCE_SECONDS", 0.5)
    shown = artifacts.ArtifactWriter(said.append, is_retry=False)
    for percent in range(50):
        shown.show("progress", "progress", percent, "", "0" * 32)
    answers.set()
    shown.wait()
    assert tried == [0, 49]
    [line] = said
    assert line.endswith("does not affect the run. ConnectionError: it is away")
