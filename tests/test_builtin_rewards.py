import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from filterloop.records.samples import Sample
from filterloop.rewards.builtin import BUILTIN_REWARDS
from filterloop.rewards.numbers import read_number, read_number_like_verl
from filterloop.rewards.spans import read_span, read_span_like_time_r1
from support import shared, vectors


def grade(name, text, answer, mode="default", **columns):
    return BUILTIN_REWARDS[name].grade(text, Sample("id", "prompt", answer, columns=columns), mode)


def test_the_time_r1_mode_matches_the_original():
    for case in vectors("time_r1_rewards", kind="parse"):
        assert read_span_like_time_r1(case["text"]) == (case["expected"] and tuple(case["expected"])), case
    for name in ("iou", "iou_v2", "format"):
        for case in vectors("time_r1_rewards", kind=name):
            score = grade(name, case["text"], case.get("target"), "time-r1", duration=case.get("duration"))
            assert score == pytest.approx(case["expected"], abs=1e-9), case


def test_the_verl_modes_match_the_original():
    for case in vectors("gsm8k_reward"):
        strict = case["method"] == "strict"
        assert read_number_like_verl(case["text"], strict=strict) == case["expected"]["answer"], case
        mode = "verl" if strict else "verl-flexible"
        assert grade("gsm8k", case["text"], case["ground_truth"], mode) == case["expected"]["score"], case


def test_the_compatibility_modes_leave_out_the_faults():
    assert grade("gsm8k", "#### 72.", "72", "verl") == 1
    assert grade("gsm8k", "total 1,234.", "1234", "verl-flexible") == 1
    assert read_span_like_time_r1("<answer>0:12 to 0:17</answer>") is None
    assert grade("iou_v2", "<answer>0 to 100</answer>", [2, 8], "time-r1", duration=10) == 0


@pytest.mark.parametrize(
    ("text", "span"),
    [
        ("3 to 14", (3, 14)),
        ("Step 1: 2 people. <answer>12.5s to 17.8s</answer>", (12.5, 17.8)),
        ("<answer>1:05 to 1:20</answer>", (65, 80)),
        ("<answer>4 to 9</answer> or maybe 1 to 2", (4, 9)),
        ("<answer>9 to 4</answer>", (9, 4)),
        ("<answer>.5 - 1.5</answer>", (0.5, 1.5)),
        ("from 2 minutes 5 seconds until 1:02:03", (125, 3723)),
        ("1 to 2 minutes", (60, 120)),
        ("between 3 and 9", (3, 9)),
        ("3 to 9 and 2 people watch", (3, 9)),
        ("[3, 9]", (3, 9)),
        ("It starts at **3** and ends at **9**.", (3, 9)),
        ("<think>1 to 2</think> 3\u20139", (3, 9)),
        ("<answer>2 to 8", (2, 8)),
        ("<think>1 to 2</think><answer>unsure</answer>", None),
        ("<think>perhaps 1 to 2, or", None),
        ("1, 2, 3", None),
        ("", None),
    ],
)
def test_spans_are_read_as_a_person_would(text, span):
    assert read_span(text) == span


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("#### 42\n" + "Then 7 more words. " * 30, 42),
        ("#### 72.", 72),
        ("#### 72.0", 72),
        ("#### $72", 72),
        ("####-5", -5),
        ("#### -$5", -5),
        ("\\boxed{8,000} after 3 tries", 8000),
        ("\\boxed{8{,}000}", 8000),
        ("\\boxed{x = \\frac{1}{2}}", Fraction(1, 2)),
        ("\\boxed{\\$18 \\text{ dollars}}", 18),
        ("\\boxed{9^{9^{9^9}}}", None),
        ("#### Step 1\nadd them, giving 12", 12),
        ("so 10-4", 4),
        ("The answer is 1,234.", 1234),
        ("<think>it is 5</think>no idea", None),
        ("9" * 5000, None),
    ],
)
def test_numbers_are_read_as_a_person_would(text, number):
    assert read_number(text) == number


@pytest.mark.parametrize(
    ("name", "answer"),
    [("gsm8k", ""), ("gsm8k", None), ("gsm8k", [1, 2]), ("gsm8k", True), ("iou", "18"), ("iou", [5, 5]), ("iou", [1])],
)
def test_an_unusable_answer_is_not_graded_as_wrong(name, answer):
    with pytest.raises(ValueError, match="answer"):
        grade(name, "5 to 5", answer)


@given(st.text("0123456789 .:-,/tosm#<>answer{}\\", max_size=40) | st.text(max_size=40))
def test_any_text_gets_a_score_from_0_to_1(text):
    for name, reward in BUILTIN_REWARDS.items():
        for mode in reward.modes:
            assert 0 <= grade(name, text, "7" if name in ("gsm8k", "geo3k") else [2, 6], mode, duration=15) <= 1


@given(
    st.integers(0, 10**5), st.integers(1, 10**5), st.sampled_from(["{} to {}", "{}s-{}s", "<answer>{} and {}</answer>"])
)
def test_a_span_that_is_written_is_read(start, length, form):
    span = [start / 100, (start + length) / 100]
    assert grade("iou", form.format(*span), span) == 1


def test_every_gsm8k_solution_grades_itself_right():
    lines = [
        line for split in ("train", "test") for line in shared(f"data/gsm8k/{split}.jsonl").read_bytes().splitlines()
    ]
    solutions = [json.loads(line)["answer"] for line in lines]
    for mode in ("default", "verl"):
        assert sum(grade("gsm8k", solution, solution, mode) for solution in solutions) == 8792
