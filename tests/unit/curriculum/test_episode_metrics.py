"""What is measured of stored episodes, and what is warned of."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from common import config_with
from episodes import episode, exchange
from filterloop.comparison.evaluation.outcomes import Answers, SampleOutcomes
from filterloop.config.curriculum import SimilarConfig
from filterloop.config.evaluation import ArmConfig
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.evaluation import measure, scoring_metrics
from filterloop.curriculum.ledger import tally_file
from filterloop.curriculum.warnings import about_rollouts, read_outcomes, tally_rollouts, tally_steps
from filterloop.records.evaluation import ArmResult, EvaluationReport, SuiteFacts
from filterloop.records.rollouts import ROLLOUT_SCHEMA, write_rollouts
from filterloop.records.samples import Sample, write_samples
from filterloop.records.stored import read_table, write_table
from filterloop.report.comparison import evaluation_metrics, evaluation_notes
from filterloop.runtime.reporting import report_baseline

CONFIG = config_with("reward=gsm8k")
ONE_TURN = replace(episode([]), messages=None, turns=None, tool_calls=None, failed_calls=None)


@pytest.fixture
def stored(tmp_path):
    def store(rollouts, name="rollouts"):
        write_rollouts(tmp_path / name, rollouts)
        return tmp_path / name

    return store


@pytest.fixture
def earlier_file(stored):
    file = stored([ONE_TURN], "earlier")
    write_table(file, read_table(file, ROLLOUT_SCHEMA.names[: ROLLOUT_SCHEMA.names.index("messages")]))
    return file


def warnings_of(*files):
    return about_rollouts([tally_rollouts(read_outcomes(files), "in scoring", is_training=False)], CONFIG)


def test_the_counts_are_metrics_of_each_set_that_has_episodes(stored):
    rollouts = [episode(exchange() * 3, set_name="a", failed_calls=1), episode(exchange(), set_name="a", score=None)]
    file = stored([*rollouts, replace(ONE_TURN, set="a"), replace(ONE_TURN, set="b")])
    counts = {"v/a/turns": 2, "v/a/tool_calls": 2, "v/a/failed_calls": 0.5}
    passes = {"v/a/pass_at_1": pytest.approx(2 / 3), "v/a/pass_at_2": 1, "v/a/pass_at_3": 1}
    assert measure(file, None, CONFIG).metrics("v") == {"v": 1, "v/a": 1, "v/b": 1} | counts | passes


def test_single_turns_get_no_new_metric(stored, earlier_file):
    for file in (stored([ONE_TURN]), earlier_file, stored([], "empty")):
        assert measure(file, None, CONFIG).task_metrics == scoring_metrics(file) == {}


def test_a_run_that_only_scores_reports_the_training_samples_counts(stored):
    logged, summary = {}, SimpleNamespace(only_scores=True, baseline_metrics={})
    run = SimpleNamespace(
        record=SimpleNamespace(summary=summary, update=vars(summary).update),
        tracking=SimpleNamespace(log_metrics=lambda _, metrics: logged.update(metrics)),
        unless_mlflow_fails=nullcontext,
        mlflow_run="",
    )
    validation = measure(stored([], "validation"), None, CONFIG)
    inference = SimpleNamespace(validation=validation, scoring=None, train_rollouts=stored([episode(exchange())]))
    report_baseline.__wrapped__(run, inference)
    assert summary.baseline_metrics == {"train": {"turns": 1, "tool_calls": 1, "failed_calls": 0}}
    assert logged == {"scoring/turns": 1, "scoring/tool_calls": 1, "scoring/failed_calls": 0}


def test_an_evaluation_has_the_counts_and_charges_only_sampled_tokens(stored, tmp_path):
    write_samples(samples := tmp_path / "samples", [Sample("s0", "?")])
    file = stored([episode(exchange()), episode(exchange() * 4, finish_reason="max_turns", failed_calls=3)])
    arm = ArmConfig(strategy="sample", n=2, temperature=1)
    result = SampleOutcomes({"a": Answers(arm, CONFIG, samples, 0, file, None)}).result("a")
    arms = [ArmResult(name="a", strategy="sample", model="", scores={}, suites={"s": result})]
    report = EvaluationReport(arms=arms, suites={"s": SuiteFacts(measure="score", size=1)})
    assert [evaluation_metrics(report)[f"s/a/{name}"] for name in ("turns", "generated_tokens")] == [2.5, 20]
    *_, figures, cut_off = evaluation_notes(report)
    assert figures.endswith("turns 2.50, tool_calls 2.50, failed_calls 1.50")
    assert cut_off == "  a: 50% of the episodes were cut off at max_completion_tokens or max_turns."


def test_the_ledger_counts_an_episode_out_of_turns_as_truncated(stored):
    file = stored([episode(exchange(), finish_reason=reason) for reason in ("stop", "stop", "length", "max_turns")])
    assert tally_file(file, ["s0"]).table(["s0"])["truncated_share"].tolist() == [0.5]


@pytest.mark.parametrize("prompt", ["", []])
def test_samples_without_a_prompt_can_be_compared(prompt):
    samples = [Sample(f"s{n}", prompt, columns={"level": f"l{n % 2}"}) for n in range(8)]
    assert "column level" in Similarity.of(samples, SimilarConfig(embedding="ngrams")).features()


@pytest.mark.parametrize(
    ("changes", "start", "part"),
    [
        ({"finish_reason": "max_turns"}, "Most episodes run out of turns: 90%", "at max_turns. Raise it"),
        ({"finish_reason": "length"}, "Most completions are cut off: 88%", "or shorten the results of tools"),
        ({"failed_calls": 1}, "Most tool calls fail: 90%", "The most common result: refused [TOOL_KEY]"),
        ({"score": None, "error": "no sandbox"}, "Episodes keep failing: 88%", "The most common cause: no sandbox"),
    ],
)
def test_a_warning_about_episodes_names_the_cause(stored, earlier_file, monkeypatch, changes, start, part):
    monkeypatch.setenv("TOOL_KEY", "made-up-value")
    rollouts = [episode(exchange("refused\nmade-up-value"), **changes)] * 36 + [episode(exchange())] * 4
    [warning] = warnings_of(earlier_file, stored(rollouts))
    assert warning.startswith(start)
    assert part in warning


def test_healthy_episodes_and_a_few_with_many_failed_calls_raise_no_alarm(stored):
    assert warnings_of(stored([episode(exchange() * 3, failed_calls=1)] * 40)) == []
    assert warnings_of(stored([episode(exchange() * 50, failed_calls=50)] * 2)) == []


def test_failing_calls_are_seen_in_the_steps_metrics():
    steps = [{"turns": 3, "tool_calls": 2, "failed_calls": 1.8}] * 3
    [warning] = about_rollouts([tally_steps(steps, CONFIG.train, 600, "in steps 1 to 3")], CONFIG)
    assert warning.startswith("Most tool calls fail: 90% in steps 1 to 3.")
