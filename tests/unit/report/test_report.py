"""What the report says, of runs in every state. test_report_page.py has what needs a browser."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import plotly.graph_objects as go
import pyarrow as pa
import pytest
from click.testing import CliRunner

from common import REPOSITORY, rows_of
from filterloop.api.results import RunResult
from filterloop.cli.main import main
from filterloop.curriculum.histories import rounds_of
from filterloop.kernels.stats import mean_interval
from filterloop.records.samples import Sample
from filterloop.records.stored import write_table
from filterloop.records.summary import Alignment, Best, Fork, Rescoring
from filterloop.report.decisions import explain_sample
from filterloop.report.html import samples as sample_table
from filterloop.report.html.overview import time_spent
from filterloop.store.runs import RunFolder
from reports import amend, compared, embedded, plain_run, readable, report_of, source_of
from synthetic_store import write_run
from trained_runs import HACK, hacked_run, rollout, write_training


@pytest.fixture
def run(tmp_path):
    return plain_run(tmp_path / "home")


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("filterloop.cli.main.collect_seldom", lambda: None)
    return lambda *arguments: CliRunner().invoke(main, ["report", *map(str, arguments)])


def folder_of(run, number, name):
    return Path(next(s.path for s in run.summary().stages if (s.round, s.name) == (number, name)))


def copy_of(run, name, **changes):
    copy = RunFolder(Path(shutil.copytree(run.folder, run.folder.with_name(name))))
    amend(copy, run=name, started="2999-01-01T00:00:00+00:00", **changes)
    return copy


@pytest.mark.parametrize(("shape", "sizes"), [((0.01, 0.09), [30]), ((8, 2), [20]), ((0.5, 0.5), [10, 100])])
def test_the_interval_covers_the_true_score(shape, sizes):
    rng, truth = np.random.default_rng(0), shape[0] / sum(shape)
    intervals = np.array([mean_interval([rng.beta(*shape, size) for size in sizes]) for _ in range(1000)])
    assert ((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])).mean() > 0.935


def test_the_interval_is_agresti_and_coulls_and_narrows_with_partial_credit():
    assert mean_interval([np.repeat([1.0, 0.0], [20, 80])]) == pytest.approx((0.1326, 0.2896), abs=1e-4)
    assert np.ptp(mean_interval([np.full(100, 0.2)])) < 0.06
    assert mean_interval([np.ones(16)]) == pytest.approx((0.7731, 1), abs=1e-4)


def test_scores_from_before_and_after_a_rescoring_are_shown_apart(run):
    summary, rescoring = run.summary(), Rescoring(before_round=1, round=0, validation=0.987)
    amend(run, rescorings=[rescoring], best=Best(round=0, validation=0.987, path=""))
    html, (first, *later) = report_of(run), (row.validation for row in summary.rounds)
    lines = embedded(html, "figure")["score"][0]["data"]
    assert [line["y"] for line in lines] == [[summary.baseline, first], [0.987, *later]]
    assert (html.count("(best)"), "0, scored again (best)" in html) == (1, True)


def test_the_charts_show_the_runs_own_figures(run):
    summary, figures = run.summary(), embedded(report_of(run), "figure")
    for views in figures.values():
        assert all(go.Figure(view).data for view in views)
    tokens, seconds, _ = (view["data"][0] for view in figures["score"])
    assert tokens["y"] == [summary.baseline, *(row.validation for row in summary.rounds)]
    assert (tokens["x"], seconds["x"]) == ([0, 2500, 5400], [0, 1500, 3600])
    assert all(0.03 < reach < 0.07 for reach in tokens["error_y"]["array"] + tokens["error_y"]["arrayminus"])

    ledgers = [[row["status"] for row in rows_of(folder_of(run, n, "filter") / "ledger.parquet")] for n in (0, 1)]
    ledgers = [[status.replace("_", " ") for status in ledger] for ledger in ledgers]
    traces = figures["moves"][0]["data"]
    bars = {trace["name"]: trace["y"] for trace in traces if trace["type"] == "bar"}
    assert bars == {status: [ledger.count(status) for ledger in ledgers] for status in set(ledgers[1])}
    ribbons = [text for trace in traces if trace["type"] == "scatter" for text in trace.get("hovertext", ())]
    moves = Counter(zip(*ledgers, strict=True))
    assert {text.partition("<br>")[2] for text in ribbons} == {f"{a} → {b}: {n}" for (a, b), n in moves.items()}
    assert sum(sum(trace["y"]) for trace in figures["time"][0]["data"]) == pytest.approx((130 + 2 * 2107) / 60)


@pytest.mark.parametrize(("number", "note"), [(1, "; the model is round 1&#39;s"), (None, "")])
def test_a_round_that_only_ties_the_start_is_not_called_the_best(run, number, note):
    assert "best in round 1" in readable(report_of(run))
    amend(run, best=Best(round=number, validation=run.summary().baseline, path=""))
    shown = readable(report_of(run))
    assert f"no round beat the start{note}<" in shown
    assert re.findall(r">([^<>]*) \((best|chosen)\)", shown) == [("1", "chosen") if number else ("start", "best")]
    assert "best in round" not in shown


def curves_of(html):
    views = (views for name, views in embedded(html, "figure").items() if name.startswith("curve"))
    return {trace["name"]: (trace["x"], trace["y"]) for [figure] in views for trace in go.Figure(figure).data}


def test_curves_go_on_through_the_rounds_and_a_long_one_is_averaged(tmp_path):
    run, one = hacked_run(tmp_path), [rollout("s0", 0, 0, "", 1.0)]
    curves = curves_of(report_of(run))
    assert curves.keys() == {"reward", "score", "iou", "bonus"}
    assert curves["reward"] == ((1, 2, 3, 4, 5, 6), (0.5, 0.5, 0.5, 1.5, 1.5, 1.5))

    metrics = [{"entropy": step % 2, "reward_std": 0.25} for step in range(800)]
    metrics[99] |= {"validation": 0.5, "validation/pass_at_4": 0.75}
    metrics[199] |= {"validation/aime": 0.1, "validation/aime/pass_at_4": 0.2}
    write_training(run, 1, one, metrics)
    curves = curves_of(report_of(run))
    assert curves["entropy"] == (tuple(range(5, 804, 2)), (0.5,) * 400)
    assert (curves["validation"], curves["pass@4"]) == (((103,), (0.5,)), ((103,), (0.75,)))
    assert curves["aime/pass@4"] == ((203,), (0.2,))
    assert set(curves["reward_std"][1]) == {0.25}


def test_a_long_runs_rollouts_are_bounded_and_keep_the_last_step_and_the_highest_rewards(tmp_path):
    run = plain_run(tmp_path, count=50, rounds=1)
    rollouts = [
        rollout(f"s{n}", index, done, HACK * 300, 0.0, bonus=2.0 * ((n, index) == (45, 1)))
        for done in range(20)
        for n in range(50)
        for index in range(2)
    ]
    write_training(run, 0, rollouts)
    html = report_of(run, details=0, rollouts=200)
    steps = embedded(html, "rollout")["steps"]
    assert [(one["step"], one["count"], len(one["groups"])) for one in steps] == [(n, 100, 32) for n in (1, 11, 20)]
    assert {(one["groups"][0]["id"], one["groups"][0]["rollouts"][0]["reward"]) for one in steps} == {("s45", 2)}
    assert steps[0]["reward"] == 0.02, "a step's means are of all its rollouts"
    assert len(json.dumps(steps)) < 200 * 1200
    assert "192 of 2,000 training rollouts are shown, from 3 of 20 steps" in html
    assert 'id="rollouts"' not in report_of(run, rollouts=0)


def test_samples_are_told_as_why_tells_them(run):
    samples = embedded(report_of(run), "sample")
    for row in (0, 33):
        for told, one in zip(
            samples["details"][str(row)]["rounds"].values(), rounds_of(run.summary(), f"s{row}"), strict=True
        ):
            assert [text for _, text in told["completions"]] == [example.text for example in one.examples]
            assert samples["rounds"][one.round]["percents"][row] == round(100 * one.score)
        assert samples["inPool"][row] == one.kept


def test_a_sample_has_one_status_in_the_report_in_why_and_in_python(tmp_path, capsys):
    run = plain_run(tmp_path / "home", overrides=["filter.policy=time-r1"])
    first, second = (folder_of(run, n, "filter") / "ledger.parquet" for n in (0, 1))
    before, after = rows_of(first), rows_of(second)
    dropped = {row: was["reason"] for row, was in enumerate(before) if not was["kept"]}
    unscored = {"rollouts": 0, "training_rollouts": 0, "graded": 0, "score": None, "status": "unsure"}
    for row in dropped:
        after[row] |= unscored | {"kept": False, "reason": "dropped_earlier"}
    write_table(second, pa.Table.from_pylist(after))

    samples = embedded(report_of(run), "sample")
    for one in samples["rounds"]:
        assert {row: samples["statuses"][one["statuses"][row]]["name"].replace(" ", "_") for row in dropped} == dropped
    above_the_line = next(row for row in dropped if before[row]["status"] == "trainable")
    explain_sample(run, f"s{above_the_line}", as_json=False)
    assert re.findall(r"Round \d: (.*)", capsys.readouterr().out) == ["too_easy"] * 2
    for number in (0, 1):
        assert RunResult(run).ledger(number)["status"][list(dropped)].to_dict() == dropped


def test_a_rounds_ledger_needs_no_later_round(tmp_path):
    run = plain_run(tmp_path / "home")
    before = RunResult(run).ledger(0)
    shutil.rmtree(folder_of(run, 1, "filter"))
    assert RunResult(run).ledger(0).equals(before)


def test_a_named_run_is_headed_by_its_name(run):
    amend(run, name="high rate")
    assert "<h1><bdi>high rate</bdi>" in report_of(run)


def test_a_refused_round_leaves_the_pool_as_it_was(run):
    first, second = run.summary().rounds
    assert first.kept != second.kept
    amend(run, rounds=[first, second.model_copy(update={"accepted": False, "warnings": ["Most were cut off."]})])
    html = report_of(run)
    assert sum(embedded(html, "sample")["inPool"]) == first.kept
    assert "1 (best) (refused)" in html
    assert "<dt>round 1</dt><dd>Most were cut off.</dd>" in html


def test_it_says_what_it_leaves_out_and_keeps_the_rare_ways(tmp_path, monkeypatch):
    run = plain_run(tmp_path, count=300)
    whole = embedded(report_of(run), "sample")
    monkeypatch.setattr(sample_table, "MOST_ROWS", 100)
    html = report_of(run, details=9)
    assert "lists 100 of 300 samples" in html
    assert "9 of 100 samples have their whole prompt" in html

    def ways(samples):
        return {tuple(one["statuses"][int(row)] for one in samples["rounds"]) for row in samples["details"]}

    part = embedded(html, "sample")
    assert ways(part) == ways(whole)
    assert all(told["parts"][0][1] == part["prompts"][int(row)] for row, told in part["details"].items())


def test_a_failed_run_gives_its_cause_and_the_command(run):
    summary = run.summary()
    stages = [*summary.stages[:2], summary.stages[2].model_copy(update={"state": "failed"})]
    amend(run, state="failed", reason="Out of memory.", stages=stages, rounds=[])
    html = report_of(run)
    for part in ("Failed in round 0 train", "Out of memory.", "filterloop resume aaaaaaaa", "No sample has been"):
        assert part in readable(html)
    assert len(embedded(html, "sample")["ids"]) == 60

    amend(run, warnings=["The grader keeps failing."], kind="arm")
    assert "The grader keeps failing." in (shown := readable(report_of(run)))
    assert "filterloop resume" not in shown

    amend(run, kind="score", config="my config.yaml", overrides=["seed=1"])
    assert "filterloop score &#39;my config.yaml&#39; --set seed=1" in report_of(run)
    run.config.unlink()
    amend(run, stages=[], baseline=None, best=None)
    assert "To go on" not in readable(report_of(run))


def test_a_running_loop_is_told_from_a_killed_one(run):
    summary = run.summary()
    stages = [*summary.stages[:-1], summary.stages[-1].model_copy(update={"state": "running", "seconds": None})]
    amend(run, state="running", stages=stages, rounds=summary.rounds[:1])
    with run.lock():
        html = report_of(run)
    assert "Still running in round 1 filter" in html
    assert "filterloop resume" not in readable(html)
    assert len(embedded(html, "sample")["rounds"]) == 1
    assert "Its process ended without a result" in report_of(run)
    run.stage_clock.write_text("95.0")
    assert time_spent(source_of(run))[-1].seconds == 95


def test_a_resumed_run_counts_the_time_of_what_it_took_over(run):
    *done, last = run.summary().stages
    work = run.folder.parent.parent / "work" / Path(last.path).name.rpartition("-")[0] / "output"
    failed = last.model_copy(update={"state": "failed", "path": str(work), "seconds": 7})
    amend(run, state="failed", stages=[*done, failed])
    cached = [stage.model_copy(update={"state": "cached", "seconds": 0}) for stage in done]
    resumed = copy_of(run, "bbbbbbbb", state="completed", resumes=run.name, stages=[*cached, last])
    expected = [*((0, stage.seconds) for stage in done), (last.seconds, 7)]
    assert [(one.here, one.earlier) for one in time_spent(source_of(resumed))] == expected
    assert "Run bbbbbbbb has since gone on from it" in report_of(run)


def test_a_fork_has_its_own_samples_and_each_rounds_own_policy(run, tmp_path):
    fork = plain_run(tmp_path / "home", "bbbbbbbb", count=62, overrides=["filter.policy=time-r1"])
    own, earlier = fork.summary().stages, run.summary().stages
    amend(fork, fork=Fork(run=run.name, round=1), resumes=run.name, stages=[own[0], *earlier[:6], *own[6:]])
    samples = embedded(report_of(fork), "sample")
    assert samples["statuses"][samples["rounds"][0]["statuses"][61]]["name"] == "not scored"
    assert list(samples["details"]["61"]["rounds"]) == ["1"]
    first, second = (told["decision"] for told in samples["details"]["0"]["rounds"].values())
    assert "`band`" in first
    assert "`time-r1`" in second


def test_what_is_gone_or_damaged_is_named_and_the_rest_is_shown(run):
    shutil.rmtree(folder_of(run, 0, "infer"))
    (folder_of(run, 1, "infer") / "train.parquet").write_text("damaged")
    html = report_of(run)
    assert "gone, as after <code>filterloop gc</code>: round 0 infer." in html
    assert "The completions (round 1) cannot be read" in html
    assert [one["title"] for one in embedded(html, "sample")["rounds"]] == ["round 1"]

    shutil.rmtree(run.folder.parent.parent / "stages")
    html = report_of(run)
    assert "The stages that held this are gone." in html
    [curve] = embedded(html, "figure")["score"][0]["data"]
    assert curve["error_y"]["array"] == [None] * len(curve["y"]) == [None] * 3


def test_an_outside_trainers_run_is_drawn_against_rounds_and_an_alignment_has_its_figures(run):
    rounds = [row.model_copy(update={"training": None}) for row in run.summary().rounds]
    amend(run, rounds=rounds, alignment=Alignment(held_out_pairs=8, sft_loss=1.25, reward_accuracy=0.875))
    html = report_of(run)
    assert [view["data"][0]["x"] for view in embedded(html, "figure")["score"]] == [[0, 1, 2]]
    assert "1.250" in readable(html)
    assert "87.5%" in readable(html)


def test_a_run_that_only_scores_has_evidence_and_no_decision(run):
    stages = run.summary().stages
    kept = [stages[0], stages[3].model_copy(update={"name": "baseline"}), stages[4]]
    amend(run, kind="score", rounds=[], best=None, stages=[s.model_copy(update={"round": None}) for s in kept])
    samples, figures = (embedded(report_of(run), name) for name in ("sample", "figure"))
    counts = np.sum([trace["y"] for trace in figures["moves"][0]["data"]], 0)
    percents = samples["rounds"][0]["percents"]
    assert counts[[0, 5, 10, 15, 19]].tolist() == [percents.count(percent) for percent in (0, 25, 50, 75, 100)]
    [told] = samples["details"]["0"]["rounds"].values()
    assert told["evidence"].startswith("Rollouts: 4 to score it. Its score is")
    assert (told["decision"], samples["inPool"], samples["rounds"][0]["decisions"]) == ("", None, None)


def test_after_a_comparison_it_takes_the_configs_run_and_shows_the_controls(tmp_path, command):
    own = compared(tmp_path / "home", ["band", "none"])
    told = json.loads(command("--json").stdout)
    assert told["run"] == own[-1].name
    html = Path(told["path"]).read_text()
    assert "band against none: no measurable difference" in html
    lines = {trace.get("name"): trace for trace in embedded(html, "figure")["score"][0]["data"]}
    assert lines["band"]["y"][-1] == pytest.approx(np.mean([run.summary().rounds[-1].validation for run in own]))
    assert {"none", "this run"} < lines.keys()
    assert "against none" in report_of(copy_of(own[0], "repeated"))
    assert "against none" not in report_of(plain_run(tmp_path / "home", "stranger"))


def test_no_secret_and_no_half_of_one_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", secret := "hush&hush" + "Zq7" * 10)
    address = "postgresql://me:Zq7Zq7pass@db/x"
    sample = Sample(secret, "a" * 85 + secret + "b" * 1870 + secret + "c" * 5000, address, source=secret)
    run = write_run(tmp_path, "aaaaaaaa", [sample, replace(sample, id="2")], lambda n: [secret] * n, 1)
    amend(run, state="failed", reason=f"{secret} {address}", config=secret)
    html = report_of(run)
    own = readable(html) + json.dumps([embedded(html, name) for name in ("sample", "figure", "rollout")])
    assert "hush" not in html
    assert "Zq7" not in own
    assert "[SOME_API_KEY]" in own


def test_the_command_harms_no_file_and_explains_bad_input(run, command, tmp_path):
    (data := tmp_path / "data.jsonl").write_text("mine")
    for arguments, message in [
        (["--out", data], "would be lost"),
        (["--out", data / "report.html"], "cannot write"),
        (["--out", tmp_path], "is a directory"),
        (["--out", folder_of(run, 0, "train") / "report.html"], "must not change"),
        (["nonesuch"], "There is no run"),
    ]:
        result = command(*arguments)
        assert (result.exit_code, message in result.stderr) == (2, True), result.output
    assert data.read_text() == "mine"
    assert "0 of 60 samples" in command("--details", 0).stdout
    assert (tmp_path / "report-aaaaaaaa.html").exists()


def test_it_imports_neither_torch_nor_a_server_and_its_assets_are_shipped():
    code = "import sys, filterloop.report.html.page; assert not {'torch', 'prefect', 'mlflow'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
    patterns = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    package = REPOSITORY / "src/filterloop"
    shipped = {file for pattern in patterns["filterloop"] for file in package.glob(pattern)}
    assert shipped >= set(package.glob("report/html/assets/**/*")) != set()
