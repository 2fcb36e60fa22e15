"""pass@k and the scores by source, from stored rollouts to the terminal."""

import pytest

from common import config_with
from filterloop.curriculum.evaluation import measure
from filterloop.records.rollouts import Rollout, write_rollouts
from filterloop.records.summary import Best, RoundSummary, RunSummary
from filterloop.report.progress import validation_text
from filterloop.report.tables import print_summary


def measured(file, **sets):
    rollouts = [
        Rollout(str(sample), "validation", name, None, index, "", 0, "", "stop", 1, 1, {}, score, score, None)
        for name, samples in sets.items()
        for sample, scores in enumerate(samples)
        for index, score in enumerate(scores)
    ]
    write_rollouts(file, rollouts)
    return measure(file, None, config_with("reward=gsm8k")).metrics("validation")


def test_pass_at_k_is_unbiased_and_leaves_out_samples_without_a_grade(tmp_path):
    metrics = measured(tmp_path / "file", validation=[[0, 0, 1], [0.9, 0, None], [None] * 3])
    passes = [metrics[f"validation/pass_at_{k}"] for k in (1, 2, 3)]
    assert passes == pytest.approx([1 / 6, 1 / 3, 1 / 2])
    assert validation_text(metrics) == "validation 0.392, pass@1 0.167, pass@2 0.333, pass@3 0.500"


def test_pass_at_k_is_by_set_and_needs_several_rollouts(tmp_path):
    assert measured(tmp_path / "file", validation=[[1], [0]]) == {"validation": 0.5}
    text = validation_text(measured(tmp_path / "file", a=[[1, 0]], b=[[0, 0]]))
    assert text == "validation 0.250, a/pass@1 0.500, a/pass@2 1.000, b/pass@1 0.000, b/pass@2 0.000"


def closing_lines(capsys, sources):
    same = {"pool": 1, "kept": 1, "dropped": {}, "validation": 0, "validation_sets": {}, "accepted": True, "path": ""}
    rounds = [RoundSummary(round=n, validation_sources=dict.fromkeys(sources, n / 10), **same) for n in range(7)]
    fields = {"baseline_sources": {sources[0]: 0.05}, "best": Best(round=1, validation=0, path="")}
    print_summary(RunSummary(run="a", config="", started="", rounds=rounds, **fields), as_json=False)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_closing_table_has_each_source_at_the_start_and_in_the_best_and_latest_rounds(capsys):
    lines = closing_lines(capsys, ["validation/algebra", "validation/[red]\x1b"])
    assert "validation by source start round 1 round 3 round 4 round 5 round 6" in lines
    assert "algebra 0.050 0.100 0.300 0.400 0.500 0.600" in lines
    assert "[red]\\x1b - 0.100 0.300 0.400 0.500 0.600" in lines


def test_one_source_gets_no_table_and_many_are_cut_short(capsys):
    assert "by source" not in "".join(closing_lines(capsys, ["validation/algebra"]))
    assert "and 5 more" in closing_lines(capsys, [f"validation/{n}" for n in range(25)])
