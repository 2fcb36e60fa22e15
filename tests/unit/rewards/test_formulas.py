import pytest
from hypothesis import given
from hypothesis import strategies as st
from mathruler.grader import grade_answer

from common import vectors
from filterloop.config.loading import load_config
from filterloop.records.samples import Sample
from filterloop.rewards.answers.formulas import matches, matches_like_mathruler
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.builtin import BUILTIN_REWARDS
from filterloop.rewards.grader import Grader

FORMULAS = [
    *(
        "48",
        "48.0",
        "x = 48",
        "48^\\circ",
        "48 cm",
        "\\frac{96}{2}",
        "6*8",
        "1,200",
        "1200",
        "-3",
        "3",
        "0",
        "2^3",
        "8",
    ),
    *("0.5", "1/2", "\\frac{1}{2}", "\\frac12", "\\frac{2}{4}", "0.25", "\\frac{1}{4}", "0.1", "1/10", "1/3", "0.333"),
    *(
        "2\\sqrt{3}",
        "2 \\sqrt { 3 }",
        "\\sqrt{12}",
        "\\sqrt3",
        "\\sqrt{3}2",
        "3.46",
        "\\frac{6}{\\sqrt{3}}",
        "\\sqrt{3}\\cdot 2",
    ),
    *("9\\pi", "\\pi 9", "4.5\\pi", "\\frac{9\\pi}{2}", "\\frac{9}{2}\\pi", "7 1/2", "7.5", "7\\frac{1}{2}", "15/2"),
    *("2x+2", "2(x+1)", "x^2", "x\\cdot x", "(1,2)", "(1, 2.0)", "[1,2]", "1+\\sqrt{2}", "\\sqrt{2}+1", "A", "a", ""),
]


def test_the_recipes_reward_matches_verl_and_its_task_score_is_the_accuracy():
    config = load_config("geo3k")
    with Grader(config.reward, config.grading) as grader:
        for case in vectors("geo3k_reward"):
            sample = Sample("id", "?", case["ground_truth"], source="hiyouga/geometry3k")
            [[grade]] = grader.grade_all([(sample, [Attempt(case["text"], [0])])])
            assert (grade.reward, grade.score) == (
                pytest.approx(case["expected"]["score"]),
                case["expected"]["accuracy"],
            )
        [[grade]] = grader.grade_all([(Sample("id", "?", "42", source="openai/gsm8k"), [Attempt("#### 42", [0])])])
    assert (grade.reward, grade.parts) == (1, {"geo3k": None, "gsm8k": 1})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.lengthy
def test_our_parser_leaves_mathrulers_verdicts_as_they_are():
    for index, truth in enumerate(FORMULAS):
        for answer in FORMULAS[max(0, index - 7) : index + 8]:
            assert matches_like_mathruler(answer, truth) == grade_answer(answer, truth), (answer, truth)


@pytest.mark.parametrize(
    ("given_answer", "truth", "is_right"),
    [
        ("\\frac{2}{4}", "\\frac { 1 } { 2 }", True),
        ("\\frac{96}{2}", "48", True),
        ("m\\angle ABC = 48.0^{\\circ}", "48", True),
        ("48\\text{ cm}^2", "48", True),
        ("12 \\, \\text{square units}", "12", True),
        ("\\dfrac{1+\\sqrt5}{2}", "0.5 + \\frac{\\sqrt{5}}{2}", True),
        ("2\u221a3", "\\sqrt{12}", True),
        ("7\\frac12", "7.5", True),
        ("7\\frac{1}{2}", "7.5", True),
        ("\\sqrt[3]{8}", "2", True),
        ("1{,}200", "1200", True),
        ("x = 5", "y = 5", False),
        ("5m", "5", False),
        ("3.4641016151377544", "2\\sqrt{3}", False),
        ("\\sqrt{x^2}", "x", False),
        ("48, 50", "48", False),
        ("4 8", "48", False),
        ("on", "no", False),
        ("1/0", "0", False),
    ],
)
def test_by_default_answers_are_judged_by_value(given_answer, truth, is_right):
    assert matches(given_answer, truth) == is_right


@pytest.mark.parametrize("mode", ["default", "verl"])
@pytest.mark.parametrize(
    "box", ["9^{9^{9^9}}", "9**9**9**9", "99999999!", "(" * 390, "\\frac{" * 150, "{" * 10**5, "1e999999999", " " * 999]
)
def test_no_answer_is_run_as_code_or_takes_for_ever(mode, box):
    assert BUILTIN_REWARDS["geo3k"].grade(f"\\boxed{{{box}}}", Sample("id", "?", "\\sqrt{2}"), mode) == 0


@given(st.lists(st.sampled_from([*"0123456789.+-*/^(){}[]x=, ", "\\frac", "\\sqrt", "\\pi", "\\ln", "\\tan"])))
def test_any_text_gets_a_verdict(pieces):
    for judge in (matches, matches_like_mathruler):
        assert judge("".join(pieces), "\\frac{\\sqrt{7}}{11}") is False
