"""Kinds of completions and answers that public data sets and real replies have."""

import json

import pytest

import common
from filterloop.api.grading import CompletionReader
from filterloop.config.task import RewardPart
from filterloop.data.formats.builtin import load_format
from filterloop.data.io.rows import Row
from filterloop.records.samples import Sample
from filterloop.rewards.builtin import BUILTIN_REWARDS, why_ungradable, why_unmatchable
from filterloop.rewards.functions import load_reward

# The scores are model-labelled.
CASES = [json.loads(line) for line in (common.CASES / "grades.jsonl").read_text().splitlines()]
PROSE = "We divide eighteen by two, and nine is what is left over."


def grade(name, text, answer, prompt="?", **columns):
    return BUILTIN_REWARDS[name].grade(text, Sample("id", prompt, answer, columns=columns), "default")


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_a_row_gets_its_right_score(case):
    sample, attempts = CompletionReader(load_format("auto"), {}, None, False).work(Row(1, case))
    part = RewardPart(name=case["reward"])
    if case["right"] is None:
        assert why_ungradable([part], sample)
    else:
        assert load_reward(part)(sample, attempts) == [case["right"]]


@pytest.mark.parametrize(
    ("box", "answer", "score"),
    [
        ("4.5E+33", "4.5 \\times 10^{33}", 1),
        ("4.5 \\times 10^{32}", "4.5e33", 0),
        ("3.15 \\times 10^{-20}", "3.15e-19", 0),
        ("2 \\times 10^{3} \\, \\mathrm{m} / \\mathrm{s}^{2}", "2e3", 1),
        ("2e - 1", "2e-1", 1),
        ("12", "12 (km/h)", 1),
        ("12", "12 ($)", 1),
        ("12", "12 (T-shirts)", 1),
        ("12", "12cm", 1),
        ("z = 1 - i", "\\frac{2}{1+i}", 1),
        ("7", "The sum of all of the parts is therefore $7.$", 1),
        ("12", "12 (x)", 0),
        ("12", "12 (or more)", 0),
        ("3\\sqrt2", "3\\sqrt{2}\\,cm", 1),
        ("4\\pi", "4\\pi cm^2", 1),
        ("2m", "2\\,m", 1),
        ("1.6 \\mathrm{~cm}", "1.6", 1),
        ("\\mathbf{40}\\textit{ miles}", "40", 1),
        ("I_1", "I_2", 0),
        ("e_2 + e_1", "e_{1}+e_{2}", 1),
        ("x \\ge 2", "[2, \\infty)", 1),
        ("x > 2", "[2, \\infty)", 0),
        ("(1, \\infty)", "\\left\\{x \\in \\mathbb{R} : x > 1\\right\\}", 1),
        ("(-\\infty, 0) \\cup (1, \\infty)", "\\{x | x < 0 \\text{ or } x > 1\\}", 1),
        ("x < 0 \\text{ or } x > 1", "(-\\infty, 0) \\cup (1, \\infty)", 1),
        ("[-5, 2]", "\\{x|-5\\leq x < 2\\}", 0),
        ("2i", "(1+i)^2", 1),
        ("1 + i", "\\frac{2}{1+i}", 0),
        ("e^{i\\pi}", "-1", 1),
        ("12.5 \\%", "12.5", 1),
        ("0.125", "12.5%", 1),
        ("12 \\text{ percent}", "12\\%", 1),
        ("0.12\\%", "12\\%", 0),
        ("\\textbf{(C)}\\ \\frac{1}{2}", "0.5", 1),
        ("\\mathrm{(C)\\ }18", "C", 1),
        ("18", "\\textbf{(C) } 18", 1),
        ("\\textbf{(C) } 18", "19", 0),
        ("\\textbf{(B) } 18", "\\textbf{(C) } 18", 0),
        ("(A) 17 \\text{ or } (C) 18", "18", 0),
        ("(A) \\text{ or } B", "A", 0),
        ("\\left\\{ x \\right.", "\\left\\{ x \\right.", 1),
        ("6630", ["6630.65\n", "6630\n"], 1),
        ("42", [42], 1),
        ("5", "The answer is 5.", 1),
        ("5", "<think>2 + 3</think><answer> 5 </answer>", 1),
        ("2\\sqrt3", "The height bisects the base, and so the side is $\\sqrt{12}$.", 1),
        ("5", "She has 5 apples.", 1),
        ("\\text{no real solutions}", "No real solutions.", 1),
    ],
)
def test_a_box_is_compared_by_what_it_means(box, answer, score):
    assert grade("math", f"\\boxed{{{box}}}", answer) == score


@pytest.mark.parametrize(
    "between",
    [
        "",
        "$ and $",
        ",\\qquad ",
        "; ",
        "\\]\nand\n\\[",
        " \\text{, or } ",
        " (or maybe ",
        "\\) and \\( x_2 = ",
        " cats and ",
    ],
)
def test_boxes_that_are_listed_together_are_one_answer(between):
    text = f"\\boxed{{4}}{between}\\boxed{{5}}"
    assert [grade("math", text, "5, 4"), grade("math", text, "5"), grade("gsm8k", text, "5")] == [1, 0, 0]


@pytest.mark.parametrize("between", [", so the total is ", ". No: ", ", or rather ", "\n\nFinal answer: "])
def test_a_later_box_replaces_an_earlier_one(between):
    assert grade("math", f"\\boxed{{4}}{between}\\boxed{{5}}", "5") == 1


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("It cools to 20 C, and then", None),
        ("From part (b) we know the mass, so", None),
        ("Let D be the distance, so that", None),
        ("Option A: oak is a wood, since it grows.\nOption B: it is", None),
        ("A) oak: no, because it grows.\nB) tin: yes.\nSo it is B.", "B"),
        ("At 44\u00b0C it melts, so I pick B.", "B"),
        ("A and D are points.\nAnswer C", "C"),
        ("A and D are points.\nAns - (C)", "C"),
        ("A and D are points.\nC is the answer.", "C"),
        ("Answer A is wrong. I pick C.", "C"),
    ],
)
def test_only_a_letter_that_names_an_option_picks_it(text, letter):
    picked = [one for one in "ABCD" if grade("multiple_choice", text, one, options=["oak", "tin", "wool", "chalk"])]
    assert picked == ([letter] if letter else [])


@pytest.mark.parametrize(
    "options", ["\n1) oak\n2) tin\n3) ash", "\n1. oak\n2. tin\n3. ash", " (1) oak (2) tin (3) ash"]
)
def test_options_may_be_numbered(options):
    replies = ["2", "(2)", "2) tin", "tin", "The answer is 2.", "I pick option 2", "3", "2 or 3", "2) ash", "2.5"]
    for answer in (2, "2", "tin"):
        assert [grade("multiple_choice", text, answer, f"Which?{options}") for text in replies] == [1] * 6 + [0] * 4


@pytest.mark.parametrize("answer", [1, "B", "b", "tin", ["B"]])
def test_a_letter_matches_an_answer_in_any_form(answer):
    assert grade("multiple_choice", "B", answer, "Which?\nA. oak\nB. tin") == 1
    assert grade("multiple_choice", "B", answer, "Which? a) oak b) tin") == 1
    assert grade("multiple_choice", "B", answer, options=["A)oak", "B)tin"]) == 1


@pytest.mark.parametrize(
    ("name", "mode", "answer", "reason"),
    [
        ("math", "default", PROSE, "prose without a final value"),
        ("math", "default", "After trying each of the cases we are left with 3 or 4.", "prose without a final value"),
        ("math", "default", "\\frac{1}{2", "braces do not pair up"),
        ("math", "default", [3, 9], "not a number or a formula"),
        ("geo3k", "default", PROSE, "prose without a final value"),
        ("gsm8k", "default", PROSE, "not a number"),
        ("gsm8k", "verl", "14 (pears)", "not in a form"),
        ("exact_match", "default", "<think>Hm.</think>Paris", "not in a form"),
    ],
)
def test_an_answer_that_nothing_matches_is_refused_with_the_reason(name, mode, answer, reason):
    assert reason in why_ungradable([RewardPart(name=name, options={"mode": mode})], Sample("id", "?", answer))


def test_without_a_reward_only_what_no_built_in_reads_is_unmatchable():
    assert all(map(why_unmatchable, [PROSE, [PROSE], " ", {"value": 1}]))
    assert not any(map(why_unmatchable, ["Paris", 0, True, [3, 9], ["a", "b"], "B", f"{PROSE}\n#### 9"]))
