import json
import time
import zlib
from types import SimpleNamespace

import psutil
import pytest

from common import USER_CODE, infer, rows_of, run_worker, train_job
from filterloop.config.task import GradingConfig, RewardPart
from filterloop.engines.protocol import Completion, Reported
from filterloop.errors import BadInput, StageFailed
from filterloop.kernels.rl.advantages import group_advantages
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.rollouts import GroupRequest, Sampling
from filterloop.records.samples import Prompt, Sample
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.functions import load_reward
from filterloop.rewards.grader import Grader
from filterloop.rewards.grades import Value, combine, require_enough_grades
from filterloop.rollouts.source import SampleSource

pytestmark = pytest.mark.lengthy

SAMPLE = Sample("id", "prompt", [0, 10])


def mine(name, **settings):
    return RewardPart(name=f"{USER_CODE}/rewards.py:{name}", **settings)


def attempts(*texts):
    return [Attempt(text, [1]) for text in texts]


def graded(parts, *columns):
    return combine(parts, [[Value(number) for number in column] for column in columns])


def test_the_reward_is_a_weighted_sum_and_the_score_leaves_shaping_out():
    parts = [RewardPart(name="iou", weight=3), mine("obeys", range=(0, 2)), RewardPart(name="format", weight=0.1)]
    [grade] = graded(parts, [0.5], [2], [1])
    assert (grade.reward, grade.score) == pytest.approx((3.6, 0.625))
    assert grade.parts == {"iou": 0.5, "obeys": 2, "format": 1}


def test_a_missing_task_score_with_a_format_reward_teaches_nothing():
    grades = graded([mine("obeys"), RewardPart(name="format")], [1, None, 1, 1], [1, 1, 1, 1])
    assert [grade.score for grade in grades] == [1, None, 1, 1]
    assert group_advantages([grade.reward for grade in grades], scale=True, epsilon=1e-4).tolist() == [0, 0, 0, 0]


def test_none_for_a_whole_group_means_that_the_reward_does_not_apply():
    parts = [mine("obeys"), mine("flat")]
    assert [grade.score for grade in graded(parts, [None, None], [0.2, 0.4])] == [0.2, 0.4]
    assert [grade.score for grade in graded(parts, [None, 1], [0.2, 0.4])] == [None, 0.7]
    assert graded(parts, [None], [None])[0].error == "no task reward returned a value"


def test_a_task_reward_outside_its_range_is_refused():
    with pytest.raises(BadInput, match=r"returned 2, outside its range \[0, 1\]"):
        graded([mine("obeys")], [2])


def test_a_function_written_for_trl_works():
    sample = Sample("id", [{"role": "user", "content": "1+1"}], "2", columns={"topic": "sums", "unused": 1})
    assert load_reward(mine("reads_chat", options={"bonus": 0.25}))(sample, attempts("2", "3")) == [0.75, 0.25]
    assert load_reward(mine("judged_slowly"))(SAMPLE, attempts("a")) == [0.25]


def test_a_function_that_fails_costs_only_the_rollout_that_it_failed_on():
    with Grader([mine("obeys")], GradingConfig(timeout_seconds=0.5)) as grader:
        [grades] = grader.grade_all([(SAMPLE, attempts("0.5", "hang", "crash", "words", "nan", "1"))])
    assert [grade.score for grade in grades] == [0.5, None, None, None, None, 1]
    causes = ["took longer than grading.timeout_seconds", "process died", "ValueError", "returned NaN"]
    assert all(cause in grade.error for cause, grade in zip(causes, grades[1:], strict=False))


@pytest.mark.parametrize("group", [["nan"], ["nan", "nan"], ["inf", "-inf"]])
def test_a_part_that_returns_only_nan_is_not_dropped(group):
    with Grader([mine("obeys", weight=0.9), mine("varied", weight=0.1)], GradingConfig()) as grader:
        [grades] = grader.grade_all([(SAMPLE, attempts(*group))])
    assert {(grade.score, grade.error) for grade in grades} == {(None, "obeys: it returned NaN or an infinity")}


@pytest.mark.parametrize("failure", ["raise", "nan", "none"])
@pytest.mark.parametrize(("failures", "score"), [(2, 1), (3, None)])
def test_a_failed_grade_is_tried_twice_more(tmp_path, failure, failures, score):
    part = mine("fails_at_first", options={"log": str(tmp_path / "calls"), "failures": failures, "failure": failure})
    with Grader([part], GradingConfig()) as grader:
        [[grade]] = grader.grade_all([(SAMPLE, attempts("a"))])
    assert (grade.score, (tmp_path / "calls").read_text()) == (score, "...")


def test_a_function_that_returns_too_few_values_grades_nothing():
    with pytest.raises(TypeError, match="one value for each of the 2 completions"):
        load_reward(mine("too_few"))(SAMPLE, attempts("a", "b"))


def test_a_function_that_does_not_load_is_bad_input():
    with pytest.raises(BadInput, match="Did you mean 'obeys'"), Grader([mine("obey")], GradingConfig()):
        pass


def test_a_file_named_like_a_standard_module_imports_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_math.py").write_text("VALUE = 0.5")
    (tmp_path / "math.py").write_text("from neighbour_of_math import VALUE\ndef f(completions): return [VALUE]")
    assert load_reward(RewardPart(name=f"{tmp_path}/math.py:f"))(SAMPLE, attempts("a")) == [0.5]


def test_too_many_ungraded_rollouts_fail_the_stage():
    require_enough_grades([None, "down"], GradingConfig())
    with pytest.raises(StageFailed, match=r"3 of 4 rollouts could not be graded.*cause: down"):
        require_enough_grades([None, "down", "odd", "down"], GradingConfig())


def test_calls_run_at_once_and_grades_keep_their_order(tmp_path):
    part = mine("meets_others", options={"folder": str(tmp_path), "expected": 3})
    groups = [(SAMPLE, attempts(str(tenths / 10), "1")) for tenths in range(7)]
    with Grader([part, RewardPart(name="format")], GradingConfig(concurrency=3)) as grader:
        scores = [[grade.score for grade in grades] for grades in grader.grade_all(groups)]
    assert scores == [[tenths / 10, 1] for tenths in range(7)]
    assert len(list(tmp_path.iterdir())) == 3
    assert GradingConfig(concurrency=3).keyed() == {}


def test_a_call_that_fails_does_not_disturb_those_beside_it():
    groups = [(SAMPLE, attempts(text)) for text in ("hang", "0", "crash", "1")]
    with Grader([mine("obeys")], GradingConfig(concurrency=2, timeout_seconds=1)) as grader:
        grades = [grade for [grade] in grader.grade_all(groups)]
    assert [grade.score for grade in grades] == [None, 0, None, 1]
    assert "took longer" in grades[0].error
    assert "process died" in grades[2].error


def test_leaving_a_grader_ends_the_calls_under_way():
    before, started = psutil.Process().children(), time.monotonic()
    with Grader([mine("obeys")], GradingConfig(concurrency=2, timeout_seconds=100)) as grader:
        [first] = next(grader.grade_all((SAMPLE, attempts(text)) for text in ("1", "hang", "hang", "hang")))
    assert first.score == 1
    assert time.monotonic() - started < 50
    assert set(psutil.Process().children()) <= set(before)


def test_async_calls_share_one_event_loop():
    reward = load_reward(mine("keeps_a_client"))
    assert [reward(SAMPLE, attempts("a")) for _ in range(2)] == [[1], [1]]


def test_rollouts_are_the_same_at_any_concurrency():
    def generate(requests):
        for request in reversed(list(requests)):
            yield request.id, [Completion([1], reported=Reported(str(seed), "stop", 1)) for seed in request.seeds]

    engine, renderer = SimpleNamespace(generate=generate), SimpleNamespace(form=SimpleNamespace(retagged=str))
    codec = SimpleNamespace(prompt=lambda sample: Prompt([1]), renderer=renderer)
    samples = [Sample(str(index), "?", "1", source="ab"[index % 2]) for index in range(40)]
    sampling = Sampling(temperature=1, top_p=1, top_k=0, max_tokens=1)
    requests = [GroupRequest(sample=s, split="train", rollouts=3, sampling=sampling, seed=int(s.id)) for s in samples]
    parts = [mine("varied", sources="a"), RewardPart(name="exact_match", sources="b")]
    made = []
    for concurrency in (1, 2):
        with Grader(parts, GradingConfig(concurrency=concurrency)) as grader:
            made.append(list(SampleSource(engine, codec, grader, "digest").stream(requests)))
    assert made[0] == made[1]
    assert [position for position, _ in made[1]] == list(reversed(range(40)))
    for position, group in made[1]:
        for rollout in group.rollouts:
            by_a = zlib.crc32(rollout.text.encode()) % 100 / 100
            assert list(rollout.parts.values()) == ([None, 0] if position % 2 else [by_a, None])


@pytest.mark.parametrize("stage", ["infer", "train"])
def test_a_real_worker_has_several_calls_under_way(tmp_path, tiny_model, launcher, stage):
    (callers := tmp_path / "callers").mkdir()
    reward = {"name": f"{USER_CODE}/rewards.py:varied_in_company", "options": {"folder": str(callers), "expected": 2}}
    settings = (f"reward={json.dumps([reward])}", "grading.concurrency=2", "score.temperature=2")
    if stage == "infer":
        rollouts = infer(tmp_path, tiny_model, launcher, *settings)
    else:
        job = train_job(tmp_path, tiny_model, *settings, "train.steps=1", "train.prompts_per_step=2")
        run_worker(job, tmp_path, launcher=launcher)
        rollouts = rows_of(TrainFolder(job.output).all_rollouts()[0])
    assert len(list(callers.iterdir())) == 2
    assert len({row["score"] for row in rollouts}) > 2
    for row in rollouts:
        assert row["score"] == zlib.crc32(str([{"role": "assistant", "content": row["text"]}]).encode()) % 100 / 100
