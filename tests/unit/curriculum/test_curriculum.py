import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import USER_CODE, vectors
from filterloop.config.curriculum import FilterConfig, SelectConfig
from filterloop.curriculum.evaluation import evaluate
from filterloop.curriculum.ledger import Tally
from filterloop.curriculum.rules import RULES, count_dropped, filter_samples, why_pool_is_too_small
from filterloop.curriculum.selection import Standing, judge
from filterloop.errors import BadInput
from filterloop.kernels.curriculum.steering import evenly_spaced
from filterloop.records.rollouts import ROLLOUT_SCHEMA
from filterloop.records.stored import write_rows


def apply(scores, seed=0, all_ids=None, **settings):
    table = pd.DataFrame({"id": pd.array(list(scores), "str"), "score": np.array(list(scores.values()), float)})
    return filter_samples(table, all_ids or list(scores), FilterConfig(**settings), seed)


def test_time_r1_keeps_what_the_original_keeps():
    for case in vectors("time_r1_filter"):
        scores = {row["qid"]: pd.to_numeric(row.get("difficulty"), errors="coerce") / 100 for row in case["rows"]}
        assert apply(scores, policy="time-r1", max_samples=case["k"])[0] == case["expected"]


@given(st.integers(2, 8000), st.integers(1, 3000))
def test_even_spacing_rounds_as_torch_does(n, k):
    assert evenly_spaced(n, k).tolist() == torch.linspace(0, n - 1, min(n, k)).round().long().tolist()


def test_every_sample_gets_its_reason():
    scores = {"zero": 0, "low": 0.2, "mid": 0.5, "edge": 0.8, "one": 1, "ungraded": None}
    pool, decisions = apply(scores, all_ids=[*scores, "gone"], policy="band", low=0.2, high=0.8)
    assert pool == ["mid"]
    assert list(decisions["reason"]) == [
        "too_hard",
        "too_hard",
        "kept",
        "too_easy",
        "too_easy",
        "broken",
        "dropped_earlier",
    ]
    assert why_pool_is_too_small(1, count_dropped(decisions), min_samples=2) == (
        "The pool has 1 samples, fewer than filter.min_samples (2). "
        "Dropped: 1 broken, 1 dropped_earlier, 2 too_easy, 2 too_hard."
    )


@given(
    st.lists(st.sampled_from([None, 0, 1]) | st.floats(0, 1), max_size=30),
    st.sampled_from(list(RULES)),
    st.none() | st.integers(1, 10),
)
def test_decisions_are_complete_and_ignore_input_order(values, policy, max_samples):
    scores = {f"s{index}": value for index, value in enumerate(values)}
    pool, decisions = apply(scores, policy=policy, max_samples=max_samples)
    assert list(decisions["id"]) == list(scores)
    assert sorted(pool) == sorted(decisions.loc[decisions["kept"], "id"])
    assert list(decisions["kept"]) == list(decisions["reason"] == "kept")
    assert len(pool) == len(scores) if policy == "none" else len(pool) <= (max_samples or math.inf)
    if policy != "time-r1":
        assert set(apply(dict(reversed(scores.items())), policy=policy, max_samples=max_samples)[0]) == set(pool)


def test_gaussian_draws_by_weight_and_never_a_zero():
    scores = {"zero": 0, "centre": 0.3, "one_std_off": 0.5}
    draws = [apply(scores, seed, policy="gaussian", max_samples=1)[0][0] for seed in range(400)]
    assert "zero" not in draws
    assert draws.count("centre") / 400 == pytest.approx(1 / (1 + math.exp(-0.5)), abs=0.07)
    assert apply(scores, policy="gaussian", max_samples=2500)[0] == ["centre", "one_std_off"]


def test_random_needs_no_scores_and_follows_its_seed():
    scores = dict.fromkeys(map(str, range(40)))
    first, again, other = (apply(scores, seed, policy="random", max_samples=9)[0] for seed in (1, 1, 2))
    assert len(first) == 9
    assert first == again != other


def test_a_users_policy():
    policy = f"{USER_CODE}/policies.py:hardest"
    pool, decisions = apply({"a": 0.9, "b": 0.1, "c": 0.5, "d": None}, policy=policy, options={"count": 2})
    assert (pool, count_dropped(decisions)) == (["b", "c"], {"broken": 1, "not_chosen": 1})
    with pytest.raises(BadInput, match="must return values of the `id` column"):
        apply({"a": 0.5}, policy=f"{USER_CODE}/policies.py:invents_ids")


def test_scores_keep_broken_apart_from_hard_and_missing_apart_from_wrong():
    values = {"hard": [0, 0], "easy": [1, None], "broken": [None, None], "mixed": [0.7, 0.7, 0.7], "half": [0, 1] * 5}
    rows = [(name, score, "length" if name == "hard" else "stop") for name, group in values.items() for score in group]
    rollouts = pd.DataFrame(rows, columns=["sample_id", "score", "finish_reason"])
    ids = [*values, "unseen"]
    scores = Tally.of(pa.table(rollouts), ids).table(ids).set_index("id")
    assert list(scores["status"]) == ["too_hard", "too_easy", "broken", "trainable", "trainable", "unscored"]
    assert (scores.loc["mixed", "score"], scores.loc["easy", "graded"]) == (0.7, 1)
    assert scores.loc["hard", "truncated_share"] == 1
    assert list(scores.loc["half", ["low", "high"]]) == pytest.approx([0.2366, 0.7634], abs=1e-4)
    assert list(scores.loc["broken", ["low", "high"]]) == pytest.approx([0, 1])


def test_validation_is_the_mean_over_sets_of_the_mean_over_samples(tmp_path):
    rows = [("a", "1", "x", 1), ("a", "1", "x", 0), ("a", "2", "y", 1), ("a", "3", "y", None), ("b", "1", None, 0.25)]
    names = ("set", "sample_id", "source", "score")
    write_rows(tmp_path / "r", (dict(zip(names, row, strict=True)) for row in rows), ROLLOUT_SCHEMA)
    result = evaluate(tmp_path / "r")
    assert (result.score, result.sets, result.ungraded_samples) == (0.5, {"a": 0.75, "b": 0.25}, 1)
    assert result.sources == {"a/x": 0.5, "a/y": 1.0}
    assert evaluate(tmp_path / "r", ["b"]).score == 0.25
    write_rows(tmp_path / "empty", [], ROLLOUT_SCHEMA)
    assert evaluate(tmp_path / "empty").score is None


def verdicts(baseline, scores, **settings):
    standing, found = Standing(current=baseline, best=baseline, last_gain=baseline), []
    for score in scores:
        found.append(judge(score, standing, SelectConfig(**settings)))
        standing = found[-1].standing
    return found


def test_a_worse_checkpoint_is_refused_only_when_asked():
    assert [(v.accepted, v.is_best) for v in verdicts(0.5, [0.4, 0.6])] == [(True, False), (True, True)]
    careful = verdicts(0.5, [0.4, 0.48, 0.45, 0.6], refuse_worse=True, tolerance=0.02)
    assert [verdict.accepted for verdict in careful] == [False, True, False, True]


def test_patience_counts_rounds_in_a_row_and_small_gains_add_up():
    found = verdicts(0.5, [0.53, 0.56, 0.56, 0.6], patience=2, min_gain=0.05)
    assert [verdict.stop_reason is not None for verdict in found] == [False, False, False, True]


def test_without_validation_the_latest_is_the_best():
    assert all(verdict.accepted and verdict.is_best for verdict in verdicts(None, [None, None]))
