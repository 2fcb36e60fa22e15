"""Reward functions that were written for verl or for TRL."""

import json
import textwrap
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from common import run_worker, train_job
from filterloop.api.grading import grade
from filterloop.config.task import GradingConfig, RewardPart
from filterloop.records.checkpoints import Checkpoint, TrainFolder
from filterloop.records.rollouts import Rollout, read_rollouts, write_rollouts
from filterloop.records.samples import Sample
from filterloop.rewards.attempts import Attempt, Transcript
from filterloop.rewards.functions import load_reward
from filterloop.rewards.grader import Grader

COLUMNS = {"reward_model": {"ground_truth": "42"}, "extra_info": {"index": 7}}
SAMPLE = Sample("a", [{"role": "user", "content": "Six sevens?"}], "other", source="sums", columns=COLUMNS)
ATTEMPTS = [Attempt("42", [1]), Attempt("41", [2])]


@pytest.fixture
def written(tmp_path):
    def write(source):
        (tmp_path / "reward.py").write_text(textwrap.dedent(source))
        return f"{tmp_path}/reward.py:f"

    return write


def graded(name, attempts=ATTEMPTS, **settings):
    with Grader([RewardPart(name=name, **settings)], GradingConfig()) as grader:
        return next(grader.grade_all([(SAMPLE, attempts)]))


def test_verls_function_gets_its_arguments_and_its_dict_is_kept(written):
    name = written("""
        import numpy as np
        def f(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
            right = solution_str == ground_truth
            seen = [data_source, extra_info.pop("index"), extra_info["num_turns"], kwargs]
            return {"score": 1 if right else -1, "acc": np.bool_(right), "seen": seen}
    """)
    right, wrong = graded(name, range=(-1, 1), options={"strict": True})
    assert [(one.reward, one.score, one.metrics) for one in (right, wrong)] == [(1, 1, {"acc": 1}), (-1, 0, {"acc": 0})]
    assert json.loads(wrong.extras) == {"acc": False, "seen": ["sums", 7, 2, {"strict": True}]}


@pytest.mark.parametrize(
    "source",
    [
        "def f(solution_str, ground_truth, method='strict'): return solution_str == ground_truth",
        "async def f(data_source, solution_str, ground_truth, extra_info): return solution_str == ground_truth",
        """
        def f(data_sources, solution_strs, ground_truths, extra_infos):
            return [{"score": said == truth} for said, truth in zip(solution_strs, ground_truths)]
        """,
    ],
)
def test_verls_other_forms_work(written, source):
    assert load_reward(RewardPart(name=written(source)))(SAMPLE, ATTEMPTS) == [1, 0]


def test_trls_function_may_take_a_column_with_verls_name(written):
    name = written("def f(completions, solution_str): return [float(one) for one in solution_str]")
    sample = replace(SAMPLE, columns={"solution_str": "41"})
    assert load_reward(RewardPart(name=name))(sample, ATTEMPTS) == [41, 41]


def test_verls_function_reads_a_whole_episode(written):
    said = [("assistant", "a"), ("tool", "b"), ("tool", "c"), ("assistant", "d")]
    episode = Attempt("d", [], transcript=Transcript([{"role": role, "content": text} for role, text in said]))
    name = written(
        "def f(solution_str, extra_info): return extra_info['num_turns'] * (solution_str == 'a\\nb\\nc\\nd')"
    )
    assert load_reward(RewardPart(name=name))(SAMPLE, [episode]) == [4]


def test_a_dict_without_a_score_is_named_as_the_cause(written):
    name = written("def f(solution_str, ground_truth): return {'score': 1} if ground_truth == 2 else {'reward': 1}")
    good, bad = grade([{"completion": "2", "answer": 2}, {"completion": "2", "answer": 3}], name)
    assert good.score == 1
    assert "needs a 'score', and has only ['reward']" in bad.error


def test_faulty_logging_costs_no_grade_and_stores_no_secret(written, monkeypatch, capfd):
    monkeypatch.setenv("JUDGE_API_KEY", "a81f-03bc-77de")
    name = written("""
        import os
        class Odd:
            def __str__(self): return os.environ["JUDGE_API_KEY"]
        def f(completions, log_metric, log_extra):
            for value in (1, 2, float("nan")):
                log_metric("m", value)
            log_extra("short", [1])
            for _ in completions:
                log_extra("odd", [Odd()])
            return [1, 0]
    """)
    first, _ = graded(name)
    assert (first.score, first.metrics, json.loads(first.extras)) == (1, {"m": 1.5}, {"odd": "[JUDGE_API_KEY]"})
    assert "1 values of 'short' for 2 completions" in capfd.readouterr().err


def test_training_tells_its_step_and_reports_what_is_logged(written, tiny_model, launcher, tmp_path):
    name = written("""
        def f(completions, trainer_state, log_metric, log_extra, **columns):
            log_metric("loss", trainer_state.global_step / trainer_state.max_steps)
            log_extra("state", [vars(trainer_state)] * len(completions))
            return [place % 2 for place in range(len(completions))]
    """)
    settings = ["train.steps=2", "train.prompts_per_step=2", "train.carry.schedule=true"]
    settings += [f"reward={name}", "train.schedule.total_steps=10", "train.eval_steps=2"]
    start = Checkpoint(model=tiny_model, steps=4)
    job = train_job(tmp_path, tiny_model, *settings, checkpoint=start, validation=tmp_path / "train.parquet")
    assert [step["logged/loss"] for step in run_worker(job, tmp_path, launcher=launcher)] == pytest.approx([0.4, 0.5])
    output = TrainFolder(job.output)
    trained, held_out = (read_rollouts(file)[-1] for file in (output.rollouts(2), output.validation(2)))
    assert json.loads(trained.extras) == {"state": {"global_step": 5, "max_steps": 10, "epoch": 0.25}}
    assert json.loads(held_out.extras) == {"state": {"global_step": 0, "max_steps": 1, "epoch": 0}}


def test_rollouts_from_before_these_columns_still_open(tmp_path):
    rollout, file = Rollout("a", "train", "train", None, 0, "", 0, "", "stop", 1, 1, {}, 1, 1, None), tmp_path / "old"
    write_rollouts(file, [rollout])
    pq.write_table(pq.read_table(file).drop_columns(["metrics", "extras"]), file)
    assert read_rollouts(file) == [rollout]
