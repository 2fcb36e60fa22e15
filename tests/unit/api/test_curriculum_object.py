"""The sampler that users put into a trainer of their own."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from common import REPOSITORY
from filterloop.api.curriculum import Curriculum
from filterloop.curriculum.adaptive.features import plain_columns
from filterloop.errors import BadInput

ROWS = [{"prompt": "?", "extra": {"level": ["solved", "open", "hopeless"][n % 3]}} for n in range(600)]


def play(curriculum, steps, wrong=0.0, right=1.0):
    rng, drawn = np.random.default_rng(0), []
    for _ in range(steps):
        drawn += (indices := curriculum.choose(8))
        are_right = rng.random((8, 8)) < np.array([1, 0.5, 0])[np.mod(indices, 3), None]
        curriculum.observe(indices, np.where(are_right, right, wrong))
    return drawn


@pytest.mark.parametrize(("wrong", "right"), [(0, 1), (-1, 1), (0, 2.5), (1, 2), (-1, 0)])
def test_it_draws_what_is_worth_training_on_whatever_the_rewards_range(wrong, right):
    drawn = play(curriculum := Curriculum(ROWS), 20, wrong, right)
    assert np.mean(np.mod(drawn[80:], 3) == 1) > 0.8
    solved, mixed, hopeless = (curriculum.why(next(one for one in drawn if one % 3 == kind)) for kind in range(3))
    assert [solved.status, mixed.status, hopeless.status] == ["too_easy", "trainable", "too_hard"]
    assert [solved.score, hopeless.score] == pytest.approx([right, wrong], abs=0.1)
    assert solved.groups == drawn.count(solved.index)
    assert f"is solved, after {solved.groups} group" in str(solved)
    untried = curriculum.why(next(one for one in range(2, 600, 3) if one not in drawn))
    assert (untried.status, untried.groups) == ("untried", 0)
    assert untried.weight < 0.3
    metrics = curriculum.metrics()
    assert metrics["untried"] == pytest.approx(1 - len(set(drawn)) / 600)
    assert metrics["mixed_if_steered"] > 2 * metrics["mixed_if_uniform"]


def test_a_first_step_with_one_reward_or_none_does_not_fix_the_range():
    curriculum = Curriculum(3)
    curriculum.observe([2], [[None]])
    curriculum.observe([0], [[10] * 8])
    (loaded := Curriculum(3)).load_state_dict(json.loads(json.dumps(curriculum.state_dict(), allow_nan=False)))
    loaded.observe([1], [[11] * 8])
    assert 10 < loaded.why(0).score < 10.5 < loaded.why(1).score < 11


def test_rewards_may_come_by_group_or_by_rollout_and_may_be_missing():
    by_group, by_rollout = Curriculum(3), Curriculum(3)
    by_group.observe([2, 0, 1], [[1, 0, None], [0.0], [None]])
    by_rollout.observe(np.array([0, 2, 1, 2, 2]), [0, 1, np.nan, np.nan, 0])
    assert [by_group.why(n) for n in range(3)] == [by_rollout.why(n) for n in range(3)]
    assert by_group.why(1).status == "untried"


def test_keys_that_differ_from_row_to_row_do_not_each_become_a_feature():
    rows = [{"counts": {f"word {n}": 1}, "level": n % 3} for n in range(1000)]
    columns = plain_columns(rows, None, "columns")
    assert len(columns) == 128
    assert columns["level"][:4] == [0, 1, 2, 0]
    assert list(plain_columns(rows, ["counts.word 999"], "columns")) == ["counts.word 999"]


def test_a_saved_state_keeps_what_was_learned_and_fits_only_its_rows(tmp_path):
    drawn = play(saved := Curriculum(ROWS), 20, wrong=-1)
    saved.save(file := tmp_path / "curriculum.json")
    (loaded := Curriculum(ROWS)).load(file)
    assert loaded.state_dict() == saved.state_dict()
    assert [loaded.why(one).status for one in drawn[:24]] == [saved.why(one).status for one in drawn[:24]]
    assert np.mean(np.mod(loaded.choose(50), 3) == 1) > 0.8
    for others in (ROWS[1:], [{"prompt": "Another?"}, *ROWS[1:]]):
        with pytest.raises(BadInput, match="other rows"):
            Curriculum(others).load(file)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Curriculum(["a prompt"]), "mapping of columns"),
        (lambda: Curriculum(ROWS, columns=["level"]), "Did you mean 'extra.level'"),
        (lambda: Curriculum(3).choose(4), "4 different samples of 3"),
        (lambda: Curriculum(3).observe([0, 1], [1, 0, 1, 0]), "There are 2 and 4"),
        (lambda: Curriculum(3).observe([-1], [[1, 0]]), "from 0 to 2"),
        (lambda: Curriculum(3).observe([1], [[1, np.inf]]), "Sample 1 has an infinite"),
        (lambda: Curriculum(3).load_state_dict({}), "not the state"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(BadInput, match=message):
        call()


def test_the_manuals_loop_runs_with_numpy_alone(tmp_path):
    for package in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / package.name).symlink_to(package)
    [loop] = re.findall(
        r"```python\n(from filterloop.api.curriculum.*?)```", (REPOSITORY / "docs/own-trainer.md").read_text(), re.S
    )
    given = f"import sys; sys.path += {[str(tmp_path), str(REPOSITORY / 'src')]}\n"
    given += "rows, steps = [{'prompt': 'a'}] * 40, 3\n"
    given += "def train_step(batch): return [[0, 1]] * len(batch)\n"
    # Without site-packages, any other import fails.
    printed = subprocess.check_output([sys.executable, "-I", "-S", "-c", given + loop], cwd=tmp_path, text=True)
    assert "Sample 7 " in printed
    assert (tmp_path / "curriculum.json").is_file()


def test_with_partial_credit_an_untried_sample_has_the_score_of_similar_ones():
    curriculum, rng, drawn = Curriculum(ROWS), np.random.default_rng(0), []
    for _ in range(20):
        drawn += (indices := curriculum.choose(8))
        means = np.array([0.9, 0.5, 0.1])[np.mod(indices, 3), None]
        curriculum.observe(indices, means + rng.uniform(-0.05, 0.05, (8, 8)))
    untried = [next(one for one in range(kind, 600, 3) if one not in drawn) for kind in range(3)]
    assert [curriculum.why(one).score for one in untried] == pytest.approx([0.9, 0.5, 0.1], abs=0.1)
