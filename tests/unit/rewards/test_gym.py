import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

from filterloop.api.inspecting import inspect
from filterloop.config.loading import load_config
from filterloop.config.task import DataConfig, GradingConfig, RewardPart
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.data.formats.samples import to_sample
from filterloop.data.generated import generated_rows, generated_version
from filterloop.data.reading import SampleReader
from filterloop.data.source_rows import opened_sources
from filterloop.data.splits import SplitReader
from filterloop.errors import BadInput, RetryableError
from filterloop.records.intake import Splits
from filterloop.rewards.answers.tags import Turn
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.builtin import builtin_reward, why_ungradable
from filterloop.rewards.grader import Grader
from filterloop.rewards.gym import tasks
from filterloop.rewards.gym.reward import ENTRY_COLUMN, stated_answer
from filterloop.sandbox import Limits, Server

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("reasoning_gym"), reason="needs the reasoning-gym extra"),
    pytest.mark.xdist_group("gym"),
]

PART = RewardPart(name="reasoning_gym", options={"timeout_seconds": 0.5, "concurrency": 1})


def samples(source, seed="train"):
    return [to_sample(row, "train") for row in generated_rows(f"reasoning-gym:{source}", seed)]


def started(part):
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    return Grader([part], GradingConfig())


@pytest.fixture(scope="module")
def grader():
    with started(PART) as grader:
        yield grader


def rewards(grader, sample, *replies):
    [[values]] = grader.values_of_all([(sample, [Attempt(reply, []) for reply in replies])])
    assert [value.error for value in values] == [None] * len(replies)
    return [value.number for value in values]


def with_entry(task, **entry):
    return to_sample({"prompt": "Q", ENTRY_COLUMN: [task, json.dumps({"level": 0, "answer": None} | entry)]}, "train")


def test_rows_take_the_levels_in_turn_and_a_larger_count_only_adds_rows():
    few, more = samples("chain_sum@1-3:7"), samples("chain_sum@1-3:90")
    assert [sample.columns["level"] for sample in few] == [1, 2, 3, 1, 2, 3, 1]
    assert few == more[:7]
    assert len({sample.id for sample in more}) == 90
    assert not {sample.id for sample in more} & {sample.id for sample in samples("chain_sum@1-3:90", "test")}


def test_rows_do_not_depend_on_the_tasks_generated_before():
    before = samples("decimal_chain_sum@4:3")
    samples("decimal_arithmetic@0:1")
    assert samples("decimal_chain_sum@4:3") == before


def test_levels_that_a_task_rejects_are_left_out():
    assert [sample.columns["level"] for sample in samples("modulo_grid@0-2:3")] == [0, 2, 0]


def test_only_task_level_and_length_are_features_of_a_mixed_pool():
    found = inspect("reasoning-gym:chain_sum@0-2:30", "reasoning-gym:syllogism@0-1:30")
    assert (len(found.samples), found.set_aside, found.warnings) == (60, [], [])
    assert {sample.source for sample in found.samples} == {"chain_sum", "syllogism"}
    assert all(one.prompt == json.loads(one.columns[ENTRY_COLUMN][1])["question"] for one in found.samples)
    settings = load_config("smoke").filter.similar.model_copy(update={"embedding": None})
    assert set(Similarity.of(found.samples, settings).features()) == {"source", "length", "column level"}


def test_questions_shared_with_a_held_out_set_are_remarked_on(tmp_path):
    source = "reasoning-gym:leg_counting@0:200"
    reader = SplitReader(DataConfig(train=source, test=source), lambda sample: None)
    reader.write(Splits(tmp_path))
    assert any("in both train and test" in warning for warning in reader.warnings)


def test_exported_rows_read_as_the_same_samples(tmp_path):
    with opened_sources(DataConfig(train="reasoning-gym:chain_sum@0-1:4"), {}, tmp_path) as [file]:
        data = DataConfig(train=str(file.path))
        read = list(SampleReader(data, lambda sample: None).samples("train", "train", data.train))
    assert read == samples("chain_sum@0-1:4")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("chain_sun:5", "Did you mean 'chain_sum'"),
        ("chain_sum", "Write reasoning-gym:TASK:N"),
        ("spell_backward@3-9:5", "levels, the lower first: 0, 1, 2, 3"),
        ("spell_backward@2-1:5", "the lower first"),
        ("composite:5", "only mixes other tasks"),
    ],
)
def test_a_wrong_source_is_explained(source, message):
    with pytest.raises(BadInput, match=message):
        samples(source)


def test_the_librarys_version_is_in_both_keys_and_its_absence_is_explained(monkeypatch):
    keys = [lambda: generated_version("reasoning-gym:chain_sum:5"), builtin_reward(PART).keyed]
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.9")
    assert all("9.9" in json.dumps(key()) for key in keys)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: importlib.metadata.distribution("absent-one"))
    for key in keys:
        with pytest.raises(BadInput, match="`reasoning-gym` extra"):
            key()


def test_it_is_the_default_reward_only_if_all_training_data_is_from_the_gym():
    config = load_config("smoke", ["reward=null", "data.train=reasoning-gym:chain_sum@0:5"])
    assert (config.data.train, config.reward[0].name) == (["reasoning-gym:chain_sum@0:5"], "reasoning_gym")
    assert load_config("smoke", ["data.train=reasoning-gym:chain_sum:5"]).reward[0].name == "iou"
    with pytest.raises(BadInput, match="reward"):
        load_config("smoke", ["reward=null", "data.train=[reasoning-gym:chain_sum:5, generated:timeline:5]"])
    assert "not from a source reasoning-gym" in why_ungradable([PART], to_sample({"prompt": "Q"}, "train"))


@pytest.mark.parametrize(
    ("turn", "answer"),
    [
        (Turn(" 12\n"), "12"),
        (Turn("<think><answer>3</answer></think>So <answer>\n1 2\n3 4\n</answer>."), "1 2\n3 4"),
        (Turn("<answer>\\boxed{12}</answer>"), "12"),
        (Turn("<think>\\boxed{3}</think>12"), "12"),
        (Turn("\\boxed{3}", opening="<think>"), ""),
        (Turn("12</answer>", opening="<answer>"), "12"),
        (Turn(" 12", opening="The answer is"), "12"),
        (Turn("12", is_cut_off=True), ""),
        (Turn("<answer>12", is_cut_off=True), ""),
        (Turn("<answer>12</answer> as", is_cut_off=True), "12"),
        (Turn("\\boxed{12} or \\boxed{1", is_cut_off=True), "12"),
    ],
)
def test_the_stated_answer(turn, answer):
    assert stated_answer(turn) == answer


def test_partial_credit_is_rewarded_but_only_full_marks_score(grader):
    sample = with_entry("string_insertion", answer="AB", metadata={})
    [grades] = grader.grade_all([(sample, [Attempt(reply, []) for reply in ("AB", "['A', 'B']", "")])])
    assert [(grade.reward, grade.score) for grade in grades] == [(1, 1), (0.1, 0), (0, 0)]


@pytest.mark.parametrize("task", ["letter_counting", "chain_sum"])
def test_a_wrong_answer_earns_nothing_for_containing_the_right_one(grader, task):
    assert rewards(grader, with_entry(task, answer="14", metadata={}), "14", "2148", "13 or 14") == [1, 0, 0]


def test_a_reply_is_never_run_as_code(grader):
    sample = with_entry("string_insertion", answer="AB", metadata={})
    assert (
        rewards(grader, sample, "print(1); exit()", "(print(1), exit())", "entry['answer']", "'ab'.upper()") == [0] * 4
    )
    sample = with_entry("simple_integration", metadata={"variable": "x", "integrand": "2*x + cos(x)"})
    replies = ["x**2 + sin(x) + C", "integrate(2*x + cos(x), x)", "x**2 + sin('Symbol(chr(120))')"]
    assert rewards(grader, sample, *replies) == [1, 0, 0]


def test_a_grader_that_hangs_or_raises_gives_0(grader):
    [countdown], [factors] = samples("countdown@0:1"), samples("prime_factorization@0:1")
    assert rewards(grader, countdown, "9**9**9**9", countdown.answer[0]) == [0, 1]
    assert rewards(grader, factors, "no idea", factors.answer[0]) == [0, 1]


def test_a_sandbox_that_ends_leaves_its_rollout_ungraded_and_is_replaced():

    started(PART)
    server = Server("while True: print(1 / int(input()), flush=True)", Limits())
    assert server.ask("2") == "0.5"
    with pytest.raises(RetryableError, match="ZeroDivisionError"):
        server.ask("0")
    assert server.ask("4") == "0.25"
    server.stop()
    with pytest.raises(RetryableError, match="cancelled"):
        server.ask("2")


def test_corrected_graders(grader):
    halting = with_entry("game_of_life_halting", answer="False", metadata={})
    assert rewards(grader, halting, "false", "True", "no idea") == [1, 0, 0]
    puzzle = with_entry("puzzle24", answer="(1+2+3)*4", metadata={"numbers": [1, 2, 3, 4]})
    assert rewards(grader, puzzle, "1*2*3*4", "6*4*1*1") == [1, 0.01]


def test_tasks_without_a_reference_answer_can_be_solved(grader):
    cars = with_entry("rush_hour", metadata={"board_config": "o" * 12 + "AAoooo" + "o" * 18})
    assert rewards(grader, cars, "A+4", "A+1") == [1, 0.01]
    boxes = with_entry("boxnet", metadata={"initial_state": {"0.5_0.5": ["box_red", "target_red"]}})
    assert rewards(grader, boxes, '[{"Agent[0.5, 0.5]": "move(box_red, target_red)"}]', "[]") == [1, 0.05]


_ROWS = """import json, sys
from filterloop.data.generated import generated_rows
print(json.dumps([list(generated_rows(source, "train")) for source in reversed(sys.argv[1:])][::-1]))"""


@pytest.mark.slow
def test_every_level_of_every_task():
    import reasoning_gym.factory

    assert len(reasoning_gym.factory.DATASETS) == len(tasks.task_names()) + len(tasks.REFUSED) == 106
    sources = {task: f"reasoning-gym:{task}:{2 * len(tasks.level_settings(task))}" for task in tasks.task_names()}
    # Another process, with another hash seed, generates them in the opposite order.
    command, variables = [sys.executable, "-c", _ROWS, *sources.values()], os.environ | {"PYTHONHASHSEED": "7"}
    failures, rows = [], {}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as other:
        with started(RewardPart(name="reasoning_gym")) as grader:
            for task, source in sources.items():
                rows[task] = list(generated_rows(source, "train"))
                for row in rows[task]:
                    right = [f"<answer>{answer}</answer>" for answer in row.get("answer", ())]
                    junk, empty, *full = rewards(grader, to_sample(row, "train"), "no idea", "", *right)
                    if junk >= tasks.FULL_MARKS or empty or min(full, default=1) < tasks.FULL_MARKS:
                        failures.append((task, row["level"], junk, empty, full))
        again = json.loads(other.communicate()[0])
    differing = [task for task, theirs in zip(rows, again, strict=True) if rows[task] != theirs]
    assert not failures + differing, str(failures + differing)
    assert {task for task in rows if "answer" not in rows[task][0]} == {"boxnet", "rush_hour"}
