"""The score and filter stages' work, from files to files."""

import math
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import USER_CODE, config_with, rows_of
from filterloop.config.curriculum import SimilarConfig
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.policies import policy_of
from filterloop.curriculum.rules import RULES
from filterloop.errors import BadInput
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.posteriors import Posteriors
from filterloop.records.ledger import FilterFolder, History, SampleRound, ScoreFolder
from filterloop.records.rollouts import ROLLOUT_SCHEMA
from filterloop.records.samples import Sample, read_ids, write_pool
from filterloop.records.stored import write_rows
from filterloop.report.decisions import decision_sentence, evidence_sentence
from filterloop.rewards.grades import Value, combine

STATUSES = {"trainable", "too_easy", "too_hard", "unsure", "broken"}


class Rounds:
    """Ids say their source before a dash."""

    def __init__(self, folder, ids, *overrides):
        self.folder, self.number, self.evidence = Path(folder), 0, ()
        self.config = config_with("train.group_size=8", "train.prompts_per_step=1", *overrides)
        self.ids, self.similarity = self.folder / "ids", self.folder / "similarity"
        write_pool(self.ids, ids)
        Similarity.of([Sample(name, "?", source=name.partition("-")[0]) for name in ids], SimilarConfig()).write(
            self.similarity
        )

    def play(self, scoring, training=None, cut_off=()):
        """Each maps ids to their rollouts' scores. Returns the ledger, by id."""
        self.number += 1
        folder, step = self.folder / str(self.number), 10 * self.number
        for name, scores in (("scoring", scoring), ("training", training or {})):
            ends = {sample: "length" if sample in cut_off else "stop" for sample in scores}
            rows = [
                {"sample_id": s, "score": v, "step": 5, "finish_reason": ends[s]} for s in scores for v in scores[s]
            ]
            write_rows(folder / name, rows, ROLLOUT_SCHEMA)
        write_pool(folder / "scored", list(scoring))
        known = {"similarity": self.similarity, "evidence": self.evidence, "training_rollouts": [folder / "training"]}
        scored, self.filtered = ScoreFolder(folder), FilterFolder(folder)
        history = History(**known, first_step=step - 10, step=step)
        policy_of(self.config).write_scores(scored, history, folder / "scoring", folder / "scored", self.ids)
        policy_of(self.config).write_decisions(self.filtered, scored, self.similarity, self.ids, seed=self.number)
        self.evidence += (scored.evidence,)
        self.pool, rows = read_ids(self.filtered.pool), rows_of(self.filtered.ledger)
        assert [row["id"] for row in rows] == read_ids(self.ids)
        return {row["id"]: row for row in rows}


def adaptive(folder, ids, *overrides):
    return Rounds(folder, list(ids), "filter.policy=adaptive", *overrides)


@pytest.mark.parametrize("policy", ["band", "adaptive"])
def test_four_wrong_answers_with_different_format_rewards_are_too_hard(tmp_path, policy):
    config = config_with("reward=[gsm8k, format]")
    grades = combine(config.reward, [[Value(0)] * 4, [Value(0), Value(1), Value(0), Value(1)]])
    assert len({grade.reward for grade in grades}) == 2
    # However well its neighbours do.
    scores = {f"a-{n}": [0, 1] * 4 for n in range(60)} | {"a-wrong": [grade.score for grade in grades]}
    row = Rounds(tmp_path, list(scores), f"filter.policy={policy}").play(scores)["a-wrong"]
    assert row["status"] == "too_hard"
    assert row["reason"] in ("too_hard", "explored")


def test_the_ledger_counts_training_rollouts_and_keeps_the_share_cut_off(tmp_path):
    rounds = Rounds(tmp_path, ["a", "b", "c", "d"], "filter.policy=band")
    ledger = rounds.play({"a": [1, 0, None], "b": [0, 0]}, {"a": [1] * 8, "c": [1, 1]}, cut_off="b")
    names = ("rollouts", "training_rollouts", "graded", "score", "truncated_share", "status", "reason")
    assert [tuple(map(row.get, names)) for row in ledger.values()] == [
        (11, 8, 10, 0.5, 0, "trainable", "kept"),
        (2, 0, 2, 0, 1, "too_hard", "too_hard"),
        (2, 2, 2, 1, 0, "too_easy", "dropped_earlier"),
        (0, 0, 0, None, None, "unsure", "dropped_earlier"),
    ]


@pytest.mark.parametrize("policy", ["band", "adaptive"])
def test_a_broken_sample_gets_another_try(tmp_path, policy):
    rounds = Rounds(tmp_path, ["a", "b"], f"filter.policy={policy}")
    first = rounds.play({"a": [0, 1], "b": [None, None]})["b"]
    assert (first["status"], first["reason"], first["score"], rounds.pool) == ("broken", "broken", None, ["a"])
    assert read_ids(rounds.filtered.to_score) == ["a", "b"]
    assert rounds.play({"a": [0, 1], "b": [1, 0]})["b"]["kept"]


@pytest.mark.parametrize("policy", ["band", "time-r1", "adaptive"])
def test_a_grader_that_is_down_for_a_whole_round_drops_nothing(tmp_path, policy):
    rounds = Rounds(tmp_path, ["a", "b"], f"filter.policy={policy}")
    ledger = rounds.play({"a": [None], "b": [None]}, {"a": [None] * 8})
    assert {(row["status"], row["reason"]) for row in ledger.values()} == {("broken", "grader_was_down")}
    assert rounds.pool == ["a", "b"]


def test_a_sample_that_was_never_tried_is_not_dropped_however_its_neighbours_do(tmp_path):
    hard, easy = [f"hard-{n}" for n in range(200)], [f"easy-{n}" for n in range(200)]
    rounds = adaptive(tmp_path, hard + easy, "filter.explore=0")
    ledger = rounds.play({}, dict.fromkeys(hard[:100], [0] * 8) | dict.fromkeys(easy[:100], [0, 1] * 4))
    assert [ledger[name]["status"] for name in (hard[0], hard[-1], easy[-1])] == ["too_hard", "unsure", "trainable"]
    assert ledger[hard[-1]]["chance_to_differ"] < 0.1
    assert sorted(rounds.pool) == sorted(easy + hard[100:])


def test_a_dropped_sample_returns_unseen_when_those_like_it_come_within_reach(tmp_path):
    hard = [f"hard-{n}" for n in range(200)]
    rounds = adaptive(tmp_path, hard, "filter.explore=0")
    assert not rounds.play({}, dict.fromkeys(hard[:100], [0] * 8))[hard[0]]["kept"]
    for _ in range(2):
        later = rounds.play({}, dict.fromkeys(hard[1:100], [0, 1] * 4))
    assert (later[hard[0]]["kept"], later[hard[0]]["rollouts"]) == (True, 0)


def test_the_pool_explores_and_never_falls_below_what_a_round_draws(tmp_path):
    scores = {f"a-{n}": [0, 1] * 4 if n < 5 else [1] * 8 for n in range(100)}
    ledger = adaptive(tmp_path, scores, "train.steps=40", "filter.explore=0.1").play({}, scores)
    assert Counter(row["reason"] for row in ledger.values()) == {
        "kept": 5,
        "topped_up": 31,
        "explored": 4,
        "too_easy": 60,
    }


def test_exploring_displaces_no_sample_for_which_there_is_room(tmp_path):
    scores = {f"a-{n}": [0, 1] * 4 for n in range(40)}
    assert {row["reason"] for row in adaptive(tmp_path, scores).play({}, scores).values()} == {"kept"}


def test_samples_that_have_been_learned_from_often_give_way(tmp_path):
    worn, fresh = [f"a-{n}" for n in range(50)], [f"a-{n}" for n in range(50, 100)]
    rounds = adaptive(tmp_path, worn + fresh, "filter.max_samples=20")
    for _ in range(4):
        ledger = rounds.play(dict.fromkeys(fresh, [0, 1] * 4), dict.fromkeys(worn, [0, 1] * 4))
    assert (ledger[worn[0]]["uses"], ledger[fresh[0]]["uses"]) == (4, 0)
    assert len(set(rounds.pool) & set(worn)) <= 3


@pytest.mark.parametrize(("keeps_shares", "of_small"), [("false", 40), ("true", 10)])
def test_each_source_can_keep_its_share(tmp_path, keeps_shares, of_small):
    scores = {f"small-{n}": [0, 1] * 4 for n in range(50)} | {f"large-{n}": [0] * 8 for n in range(150)}
    rounds = adaptive(
        tmp_path, scores, "filter={max_samples: 40, explore: 0}", f"filter.keep_source_shares={keeps_shares}"
    )
    rounds.play({}, scores)
    assert (len(rounds.pool), sum(name.startswith("small") for name in rounds.pool)) == (40, of_small)


def test_a_users_policy_can_read_the_posteriors(tmp_path):
    policy = f"filter={{policy: '{USER_CODE}/policies.py:hardest', options: {{count: 2}}}}"
    rounds = Rounds(tmp_path, ["a-1", "a-2", "b-1", "b-2"], policy, "score.plan=adaptive")
    rounds.play({}, {"a-1": [1] * 8, "b-1": [0] * 8})
    assert rounds.pool == ["b-1", "b-2"]


GROUPS = st.lists(st.sampled_from([None, 0, 0, 1, 1, 0.4]), max_size=5)


@pytest.mark.lengthy
@settings(max_examples=40)
@given(
    st.lists(st.tuples(GROUPS, GROUPS), min_size=1, max_size=12),
    st.sampled_from([*RULES, "adaptive", "adaptive"]),
    st.none() | st.integers(1, 8),
    st.booleans(),
)
def test_one_decision_for_each_sample_whatever_the_order(samples, policy, max_samples, keeps_shares):
    named = {f"{'ab'[n % 2]}-{n}": groups for n, groups in enumerate(samples)}
    overrides = [f"filter.policy={policy}", f"filter.max_samples={max_samples or 'null'}"]
    ledgers = []
    for ids in (list(named), random.Random(0).sample(list(named), len(named))):
        with tempfile.TemporaryDirectory() as folder:
            rounds = Rounds(folder, ids, *overrides, f"filter.keep_source_shares={str(keeps_shares).lower()}")
            for swap in (0, 1):
                ledger = rounds.play(*({name: named[name][part ^ swap] for name in ids} for part in (0, 1)))
                assert sorted(rounds.pool) == sorted(name for name, row in ledger.items() if row["kept"])
                assert len(rounds.pool) <= (max_samples or math.inf) or policy == "none"
                assert {row["status"] for row in ledger.values()} <= STATUSES
            ledgers.append(ledger)
    assert ledgers[0] == ledgers[1] or policy == "time-r1"
    for row in ledger.values():
        one = SampleRound(**row, round=1, was_in_pool=True, refused=False, examples=[])
        sentences = evidence_sentence(one), decision_sentence(one, rounds.config)
        assert sentences[1].startswith("Kept: " if row["kept"] else "Dropped: ")
        assert not any(word in " ".join(sentences) for word in ("None", "nan", "did not choose"))


def similarity(rows, **settings):
    samples = [Sample(f"{n:03}", row.pop("text", "?"), columns=row) for n, row in enumerate(rows)]
    return Similarity.of(samples, SimilarConfig(**settings))


def test_columns_that_can_tell_samples_apart_become_features(tmp_path):
    def rows():
        for n in range(60):
            level = {"level": None if n == 0 else math.nan if n == 1 else n % 7}
            yield {
                "extra": level,
                "topic": "xyz"[n % 3],
                "uuid": f"u{n}",
                "same": 1,
                "huge": 10**400 + n,
                "list": [n],
                "text": "x" * n,
            }

    found = similarity(rows(), embedding="ngrams")
    assert list(found.features()) == ["column topic", "length", "column extra.level", "text"]
    assert found.quantities["column extra.level"][:9].tolist() == [0, 0, 3, 4, 5, 6, 7, 1, 2]
    found.write(tmp_path / "file")
    for mine, read in zip(
        found.features().values(), Similarity.read(tmp_path / "file").features().values(), strict=True
    ):
        assert (mine.basis[mine.codes] == read.basis[read.codes]).all()
    assert list(similarity(rows(), columns=["topic"]).features()) == ["column topic", "length"]
    with pytest.raises(BadInput, match="Did you mean 'topic'"):
        similarity(rows(), columns=["topics"])


def test_the_column_that_predicts_is_found_among_many_whatever_its_name():
    rng = np.random.default_rng(0)
    rows = [{f"column-{n:02}": int(value) for n, value in enumerate(rng.integers(6, size=40))} for _ in range(600)]
    scores = np.repeat([float(row["column-39"] > 2) for row in rows], 4)
    features, seen = similarity(rows).features(), np.arange(300).repeat(4)
    evidence = Evidence.of(seen, 0 * seen, scores[: len(seen)], trained=True)
    posteriors = Posteriors([*features.values()], 600, evidence, 0)
    assert [*features][posteriors.influences().argmax()] == "column column-39"
    assert np.count_nonzero(posteriors.influences()) == 16
    assert np.array_equal(np.greater(*posteriors.of_scores()), scores[::4])


def test_a_users_embedding_is_cut_to_size_or_refused():
    def texts():
        return [{"text": "ab" * n} for n in range(300)]

    assert similarity(texts(), embedding=f"{USER_CODE}/embeddings.py:wide").vectors.shape == (300, 192)
    for name, message in (("ragged", "failed: ValueError"), ("too_few", r"shape \(1, 2\)"), ("not_finite", "finite")):
        with pytest.raises(BadInput, match=message):
            similarity(texts(), embedding=f"{USER_CODE}/embeddings.py:{name}")
