import subprocess
import sys

import pytest

from common import USER_CODE, write_jsonl
from filterloop.api.grading import grade
from filterloop.errors import BadInput
from shell import Shell

pytestmark = pytest.mark.lengthy


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, {})


def test_every_row_gets_a_score_or_a_reason(shell):
    rows = [
        {"completion": "<answer>1:05 to 1:20</answer>", "answer": [65, 80], "duration": 90},
        {"completion": "<answer>9 to 4</answer>", "answer": [4, 9], "duration": 15},
        {"answer": [4, 9]},
        {"completion": "4 to 9", "answer": "", "duration": 15},
        {"completion": [{"role": "assistant", "content": "4 to 9"}], "Answer": [4, 9], "Duration": "15"},
    ]
    write_jsonl(shell.folder / "rows.jsonl", rows)
    done = shell("grade", "rows.jsonl", "--reward", "iou_v2", "--json")
    assert done.json["scores"] == [1, 0, None, None, 1]
    assert done.json["ungraded"] == [
        {"row": 3, "reason": "it has no completion (its keys: answer)"},
        {"row": 4, "reason": "the answer is not a span [start, end]"},
    ]
    assert "Graded 3 of 5 rows" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_users_reward_takes_options_and_cannot_spoil_the_json(shell):
    write_jsonl(shell.folder / "rows.jsonl", [{"completion": "abc", "answer": 1}, {"completion": "", "answer": "x"}])
    done = shell("grade", "rows.jsonl", "--reward", f"{USER_CODE}/rewards.py:prints", "--option", "bonus=2", "--json")
    assert done.json["scores"] == [6, None]
    assert done.json["ungraded"][0]["reason"].startswith("TypeError")
    assert "thinking" in done.stderr


def test_a_mode_is_chosen_by_name(shell):
    write_jsonl(
        shell.folder / "rows.jsonl", [{"completion": text, "answer": "72"} for text in ("#### 72.0", "#### 72")]
    )
    assert shell("grade", "rows.jsonl", "--reward", "gsm8k", "--mode", "verl").stdout == "1\t0.000\n2\t1.000\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward": "maths"}, "Did you mean 'math'"),
        ({"reward": "math", "options": {"mode": "verl"}}, "takes only the option `mode`"),
        ({"reward": "math", "timeout_seconds": 0}, "timeout_seconds: .*greater than 0"),
        ({"reward": "math"}, r"Row 1: it has no completion \(its keys: reply\)"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(BadInput, match=message):
        grade([{"reply": "1"}], **arguments)


def test_a_plain_script_grades_from_a_thread_without_the_heavy_libraries(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(r"""
import sys
from concurrent.futures import ThreadPoolExecutor
import filterloop.cli.grade
from filterloop.api.grading import grade
rows = [{"completion": rf"\boxed{{{box}}}", "answer": "2"} for box in (r"\sqrt{4}", "9^{9^{9^9}}")]
print([result.score for result in ThreadPoolExecutor().submit(grade, rows, "math").result()])
print([name for name in ("torch", "prefect", "mlflow", "sympy") if name in sys.modules])
""")
    assert subprocess.check_output([sys.executable, script], text=True, timeout=120) == "[1.0, 0.0]\n[]\n"


@pytest.mark.parametrize(
    ("reward", "row", "completion"),
    [
        ("exact_match", {"question": "How many?", "answer": "6 * 7 = 42\n#### 42"}, "42"),
        ("math", {"answer": "We get 11, not 12.", "final_answer": ["11"]}, "#### 11"),
        ("multiple_choice", {"ctx": "She", "endings": ["sits", "runs"], "label": "1"}, "runs"),
        ("multiple_choice", {"question": "?", "choices": [{"text": "oak"}, {"text": "tin"}], "answerKey": "B"}, "tin"),
        ("iou", {"video": "a.mp4", "sentence": "She sits.", "timestamp": [4, 9]}, "4 to 9"),
        ("math", {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "7"}]}, "#### 7"),
    ],
)
def test_a_known_layout_has_the_answer_that_training_would_use(reward, row, completion):
    assert [one.score for one in grade([row | {"completion": text} for text in (completion, "0")], reward)] == [1, 0]


def test_other_layouts_take_a_column_mapping(shell):
    (shell.folder / "rows.csv").write_text("Input,Output,GTs\na,#### 72,72\nb,,72\nc,#### 1,\n")
    mapping = ("--column", "completion=Output", "--column", "answer=gts")
    assert shell("grade", "rows.csv", "--reward", "gsm8k", *mapping, "--json").json["scores"] == [1, 0, None]
