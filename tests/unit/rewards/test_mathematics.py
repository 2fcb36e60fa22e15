import builtins
import time

import pytest

from filterloop.records.samples import Sample
from filterloop.rewards.answers import symbolic
from filterloop.rewards.builtin import BUILTIN_REWARDS


def grade(text, answer):
    return BUILTIN_REWARDS["math"].grade(text, Sample("id", "?", answer), "default")


@pytest.mark.parametrize(
    ("box", "answer"),
    [
        ("0.5", "\\frac{1}{2}"),
        ("\\sqrt{12}", "$2\\sqrt{3}$"),
        ("(x+1)^2", "x^2+2x+1"),
        ("0.5x", "\\frac{x}{2}"),
        ("ba", "ab"),
        ("x = 5", 5),
        ("2^{10}", "1,024"),
        ("10^{-7}", 1e-7),
        ("3, 1", "1, 3"),
        ("\\left(1, \\dfrac{\\pi}{2}\\right)", "(1,\\pi/2)"),
        ("(-\\infty, 2] \\cup (3, 4)", "(3,4) \\cup (-\\infty,2]"),
        ("\\begin{pmatrix} 0.5 \\\\ 2 \\end{pmatrix}", "\\begin{pmatrix}1/2\\\\2\\end{pmatrix}"),
        ("2i + 1", "1+2i"),
        ("10\\%", "10"),
        ("10\\%", "0.1"),
        ("90^\\circ", "90"),
        ("\\$18.50", "18.5"),
        ("2\\sqrt{3} \\, \\text{cm}^2", "\\sqrt{12}"),
        ("5", "5\\text{ cm}"),
        ("6", "6 apples"),
        ("2√3", "\\sqrt{12}"),
        ("x² + x⁻¹", "x^2 + 1/x"),
        ("2*x**10", "2x^{10}"),
        ("East", "\\text{east}"),
        ("C", "\\text{(C)}"),
        ("4:30 \\text{ PM}", "4:30\\text{ p.m.}"),
        ("101_{2}", "101_2"),
        ("\\binom{5}{2}", "10"),
        ("\\cos(\\pi/3)", "0.5"),
        ("(-1)^{1000000}", "1"),
    ],
)
def test_an_answer_that_is_written_in_another_way_is_right(box, answer):
    assert grade(f"So it is $\\boxed{{{box}}}$.", answer) == 1


@pytest.mark.parametrize(
    ("box", "answer"),
    [
        ("0.333333", "1/3"),
        ("1.414214", "\\sqrt{2}"),
        ("0.0000002", "0.0000001"),
        ("\\frac{1}{2^{998}}", "\\frac{1}{2^{999}}"),
        ("\\frac{\\pi}{2^{98}}", "\\frac{\\pi}{2^{99}}"),
        ("5, 6", "5"),
        ("5 \\text{ or } 6", "5"),
        ("5 \\text{ or more}", "5"),
        ("\\pm 5", "5"),
        ("5i", "5"),
        ("2s", "2t"),
        ("2 ab", "2"),
        ("2", "2 ab"),
        ("2", "2 sin x"),
        ("x = 5", "y = 5"),
        ("(2,1)", "(1,2)"),
        ("[1,2]", "[1,2)"),
        ("4 8", "12"),
        ("seat", "east"),
        ("on", "no"),
        ("2:15", "4:30"),
        ("4:30 \\text{ a.m.}", "4:30 \\text{ p.m.}"),
        ("101_3", "101_2"),
        ("\\frac{1}{0}", "0"),
        ("99999999!", "1"),
        ("2^{2^{2^{2^{2^2}}}}", "x"),
        ("", "0"),
    ],
)
def test_an_answer_that_only_looks_alike_is_wrong(box, answer):
    assert grade(f"\\boxed{{{box}}}", answer) == 0


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("x^2 + 1", "1+x^2", 1),
        ("#### 5 m", "5", 1),
        ("#### 5 x", "5", 0),
        ("<answer>\\sqrt{4}</answer>", "2", 1),
        ("The final answer is $2\\sqrt{3}$. I used $x = 2$.", "\\sqrt{12}", 1),
        ("The answer is $2\\sqrt{3}$ metres", "\\sqrt{12}", 1),
        ("The answer is:\n\\[\n\\sqrt{2}\n\\]", "\\sqrt{2}", 1),
        ("With \\(x = 2\\) we get \\(2^3\\).", "8", 1),
        ("With $x = 2$ we get $y + 1$.", "1+y", 1),
        ("She pays $5 and then $6.", "6", 1),
        ("The answer is east.", "\\text{East}", 1),
        ("The answer is $\\pi$ or $2\\pi$.", "\\pi", 0),
        ("The answer is 5 or 6.", "6", 0),
        ("The answer is 5 or 6.", "5", 0),
        ("We get $1 + \\frac{1}{2}$.", "1/2", 0),
        ("We get $x + 2$.", "2", 0),
        ("\\boxed{1}, or rather \\boxed{2}", "1", 0),
        ("<think>\\boxed{2}</think>I give up.", "2", 0),
    ],
)
def test_the_final_answer_is_found_without_a_box_too(text, answer, score):
    assert grade(text, answer) == score


def test_no_text_reaches_eval(monkeypatch):
    texts = ["\\boxed{31337 + x}", "\\boxed{\\text{print(31337)}}", "so 31337*2+1", "\\boxed{f(31337.5)}"]
    evaluated, original = [], builtins.eval

    def noting(code, *arguments):
        evaluated.append(str(getattr(code, "co_consts", code)))
        return original(code, *arguments)

    monkeypatch.setattr(builtins, "eval", noting)
    assert [grade(text, "\\sqrt{2}") for text in texts] == [0] * len(texts)
    assert not [code for code in evaluated if "31337" in code]
    # The same watch does see math-verify on its own.
    symbolic.math_verify.parse("\\boxed{31337 + y}")
    assert [code for code in evaluated if "31337" in code]


def test_a_comparison_that_takes_too_long_is_an_error_and_not_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(symbolic, "CPU_SECONDS", 0.3)
    started = time.process_time()
    with pytest.raises(TimeoutError, match=r"more than 0\.3 seconds"):
        grade("\\boxed{9^{9^{9^9}}}", "9^{9^{9^8}}")
    assert time.process_time() - started < 3


def test_boxes_side_by_side_are_one_list():
    both = "The roots are $\\boxed{2}$ and $\\boxed{3}$."
    assert [grade(both, "2, 3"), grade("\\boxed{2, 3}", both), grade("\\boxed{3}", both)] == [1, 1, 0]


def test_a_direction_is_no_unit():
    truth = "5\\text{ km east}"
    assert [grade(f"\\boxed{{5\\text{{ km{way}}}}}", truth) for way in (" east", "", " west")] == [1, 1, 0]
