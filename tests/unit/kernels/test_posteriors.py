"""The mathematics of the adaptive policy, on made-up pass rates."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from common import config_with
from filterloop.curriculum.adaptive.waves import budget, score_in_waves
from filterloop.kernels.curriculum.evidence import Evidence, category, quantile_codes, quantity
from filterloop.kernels.curriculum.posteriors import Posteriors
from filterloop.kernels.curriculum.rates import chance_of_only_hits, decay_factor, log_likelihood, slope_and_information
from filterloop.kernels.curriculum.steering import Steering, highest
from filterloop.kernels.curriculum.uncertainty import chance_of_being_trainable, score_and_interval


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def groups(rows, scores, step=0, trained=True):
    """`scores` has a row of rollouts for each group."""
    each = np.repeat(rows, np.shape(scores)[1])
    return Evidence.of(each, np.full(len(each), step), np.array(scores, float).ravel(), trained=trained)


def drawn(rates, rows, rng, step=0, size=8, trained=True):
    return groups(rows, rng.random((len(rows), size)) < rates[rows, None], step, trained)


@given(st.floats(1e-5, 500), st.floats(1e-5, 500), st.floats(0, 64), st.floats(0, 64))
def test_the_beta_binomial_agrees_with_scipy(a, b, hits, misses):
    values = [np.array([value]) for value in (a, b, hits, misses)]
    assert log_likelihood(*values) == pytest.approx(
        special.betaln(a + hits, b + misses) - special.betaln(a, b), abs=2e-5
    )
    slope = special.digamma(a + hits) - special.digamma(a) - special.digamma(b + misses) + special.digamma(b)
    assert slope_and_information(*values)[0] == pytest.approx(slope, abs=2e-5)
    assert chance_of_only_hits(*values[:2], 8) == pytest.approx(stats.betabinom.pmf(8, 8, a, b), abs=1e-9)


def test_fading_twice_is_fading_once_by_the_sum():
    once = 8 * decay_factor(8, np.array(0.1))
    assert once * decay_factor(once, np.array(0.2)) == pytest.approx(8 * decay_factor(8, np.array(0.3)))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.sampled_from([np.nan, 0, 0.5, 1])), min_size=1))
def test_rollouts_in_any_order_become_groups(rollouts):
    evidence = Evidence.of(*map(np.array, zip(*rollouts, strict=True)), trained=False)
    assert sorted(zip(evidence.rows, evidence.steps, strict=True)) == sorted({rollout[:2] for rollout in rollouts})
    for row, step, graded, total, _, dissent, _ in zip(*vars(evidence).values(), strict=True):
        known = [score for *key, score in rollouts if key == [row, step] and not np.isnan(score)]
        assert (graded, total, dissent) == (
            len(known),
            sum(known),
            len(known) - max(Counter(known).values(), default=0),
        )


def test_a_posterior_widens_as_the_model_changes():
    posteriors = Posteriors([], 2, groups([0, 1], [[0] * 16, [1] * 16]), step=0)
    highs = []
    for posteriors.step in (0, 100, 10_000):
        highs.append(score_and_interval(posteriors)[2][0])
    assert highs[0] < 0.15 < highs[1] < 0.9 < highs[2]


@pytest.mark.parametrize(("is_redrawn", "least", "most"), [(False, 0, 0.001), (True, 0.03, np.inf)])
def test_how_fast_it_widens_is_learned(rng, is_redrawn, least, most):
    rates, rows, history = rng.beta(0.5, 0.5, 500), np.arange(500), []
    for step in (0, 10, 20, 30):
        history.append(drawn(rng.beta(0.5, 0.5, 500) if is_redrawn else rates, rows, rng, step))
    posteriors = Posteriors([], 500, Evidence.joined(*history), step=30)
    fresh = np.add(*posteriors.of_scores()).mean()
    posteriors.step += 10
    assert least < (1 / np.add(*posteriors.of_scores()).mean() - 1 / fresh) / 10 < most


def test_intervals_hold_the_truth_as_often_as_they_say(rng):
    rates = rng.beta(2, 2, 3000)
    _, low, high = score_and_interval(Posteriors([], 3000, drawn(rates, np.arange(3000), rng), step=0))
    assert ((low <= rates) & (rates <= high)).mean() == pytest.approx(0.95, abs=0.015)


def test_unseen_samples_take_after_the_feature_that_predicts_and_not_after_the_other(rng):
    length, topic = rng.normal(size=2000), rng.integers(20, size=2000)
    rates = special.expit(3 * length + rng.normal(size=2000))
    features = [quantity(quantile_codes(length, 24)), category(topic)]
    posteriors = Posteriors(features, 2000, drawn(rates, np.arange(500), rng), step=0)
    assert np.corrcoef(score_and_interval(posteriors)[0][500:], rates[500:])[0, 1] > 0.9
    of_length, of_topic = posteriors.influences()
    assert of_length > 10 * of_topic


def test_a_sample_that_is_seen_often_does_not_speak_for_its_neighbours(rng):
    often = [groups([0], [[0, 1] * 4], step) for step in range(300)]
    posteriors = Posteriors([], 200, Evidence.joined(groups(np.arange(1, 101), np.zeros((100, 8))), *often), step=300)
    chance = posteriors.chance_to_differ(8)
    assert chance[0] > 0.95
    assert chance[150] < 0.15


def test_with_partial_credit_a_steady_middling_score_has_nothing_to_teach(rng):
    steady, varied = np.full((50, 8), 0.6), rng.uniform(0.5, 0.7, (50, 8))
    posteriors = Posteriors([], 100, groups(np.arange(100), np.vstack([steady, varied])), step=0)
    assert score_and_interval(posteriors)[0] == pytest.approx(np.full(100, 0.6), abs=0.04)
    trainable = chance_of_being_trainable(posteriors, 8, 0.3)
    assert trainable[:50].max() < 0.1 < 0.99 < trainable[50:].min()


def test_rollouts_that_were_not_graded_are_missing_and_not_wrong():
    with_gaps = Posteriors([], 3, groups([0, 1, 2], [[1, 1, np.nan], [0, 1, np.nan], [np.nan] * 3]), step=0)
    without = Posteriors([], 3, groups([0, 1], [[1, 1], [0, 1]]), step=0)
    assert np.array_equal(with_gaps.of_scores(), without.of_scores())


def steer(rates, features, steps, rng, sources=None):
    posteriors, chosen = Posteriors(features, len(rates), Evidence.empty(), step=0), []
    steering = Steering(posteriors, np.arange(len(rates)), 8, 0.05, sources)
    for step in range(steps):
        chosen.append(steering.choose(8, rng))
        assert len(set(chosen[-1])) == 8
        steering.observe(drawn(rates, chosen[-1], rng, step))
    return np.array(chosen)


def test_steering_finds_the_frontier_from_its_own_rollouts_and_spreads_over_it(rng):
    level = np.arange(10_000) % 10
    rates = np.select([level < 4, level == 4], [1.0, 0.5], 0.0)
    late = steer(rates, [quantity(level)], 80, rng)[40:]
    assert (level[late] == 4).mean() > 0.85
    assert np.bincount(late.ravel()).max() <= 3


def test_an_epoch_over_equally_good_samples_reaches_most_of_them(rng):
    # Drawing with replacement would reach 63%.
    assert len(np.unique(steer(np.full(800, 0.5), [], 100, rng))) > 0.8 * 800


def test_steering_can_keep_each_sources_share(rng):
    sources = (np.arange(2000) < 500).astype(int)
    rates = np.where(sources, 0.5, 0.0)
    assert sources[steer(rates, [category(sources)], 20, rng)[5:]].mean() > 0.8
    assert sources[steer(rates, [category(sources)], 20, rng, sources)].mean() == 0.25


def test_a_class_that_runs_out_leaves_its_turns_to_the_others(rng):
    chosen = highest(np.arange(6.0), 4, rng, (np.array([0, 1, 1, 1, 1, 1]), np.array([90, 10])))
    assert chosen.tolist() == [0, 3, 4, 5]


def ask_in_waves(posteriors, rates, budget, rng, *overrides, ungradable=()):
    asked = []

    def ask(rows, rollouts, wave):
        asked.extend(rows.repeat(rollouts))
        scores = np.where(np.isnan(rates[rows, None]), np.nan, rng.random((len(rows), rollouts)) < rates[rows, None])
        return groups(rows, scores, trained=False)

    score_in_waves(posteriors, config_with("train.group_size=8", *overrides), budget, ask, rng, ungradable)
    return np.bincount(np.array(asked, int), minlength=len(rates))


def test_waves_go_where_the_doubt_is_and_keep_to_their_budget(rng):
    rates = np.tile([0, 0.5, 1], 200)
    known = drawn(rates, np.arange(300), rng, size=32)
    asked = ask_in_waves(Posteriors([], 600, known, step=0), rates, 403, rng)
    assert (asked[:300].sum(), asked.sum()) == (0, 400)
    assert ask_in_waves(Posteriors([], 300, known, step=0), rates[:300], 403, rng).sum() == 0
    assert ask_in_waves(Posteriors([], 600, known, step=0), rates, 403, rng, "filter.max_samples=50").sum() == 0


@pytest.mark.parametrize(
    ("setting", "rollouts"),
    [("seed=0", 0), ("score.budget=9", 9)]
    + [
        (one, 20)
        for one in ("filter.steer=false", "train.order=pool", "score.plan=adaptive", "baseline.score_pool=true")
    ],
)
def test_a_steered_loop_scores_nothing_unless_it_is_asked_to(setting, rollouts):
    assert budget(config_with("filter.policy=adaptive", setting), 100) == rollouts


def test_a_sample_that_cannot_be_graded_is_asked_once(rng):
    rates = np.array([np.nan, 0.05, 0, 1])
    assert ask_in_waves(Posteriors([], 4, Evidence.empty(), step=0), rates, 1000, rng)[0] == 4
    assert ask_in_waves(Posteriors([], 4, Evidence.empty(), step=0), rates, 1000, rng, ungradable=[0])[0] == 0
