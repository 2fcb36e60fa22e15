"""What a comparison charges, how far it lets a control run, and what it concludes."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from common import config_with
from filterloop.comparison.arms import Allowance, ArmPlan, charges, plan_arms
from filterloop.comparison.results import _saving, compare_arms
from filterloop.config.arm_text import split_arm
from filterloop.config.defaults import decided
from filterloop.config.loading import save_config
from filterloop.errors import BadInput
from filterloop.kernels.stats import compute_to_reach, mean_curve, samples_interval, seeds_and_samples_interval
from filterloop.launch.servers.parameters import storable
from filterloop.records.compute import Compute
from filterloop.records.intake import Splits
from filterloop.records.samples import Sample, write_samples
from filterloop.records.stored import write_table
from filterloop.records.summary import RoundSummary, RunSummary
from filterloop.report.comparison import arm_rows, closing_lines
from filterloop.store.home import Home
from stored_runs import config_of_defaults, finished, publishing, record_run


@pytest.mark.parametrize(("of_seeds", "of_samples"), [(0, 0), (0.1, 0), (0, 0.5), (0.05, 0.3)])
def test_equal_arms_are_seldom_told_apart_and_unequal_ones_are(of_seeds, of_samples):
    rng = np.random.default_rng(0)
    shapes = {(3, 1): of_seeds, (1, 100): of_samples, (3, 100): 0.3}
    draws = [sum(rng.normal(0, size, shape) for shape, size in shapes.items()) for _ in range(1000)]
    intervals = np.array([seeds_and_samples_interval(differences)[1:] for differences in draws])
    assert ((intervals[:, 0] > 0) | (intervals[:, 1] < 0)).mean() < 0.07
    assert (intervals[:, 0] + 0.5 > 0).mean() > 0.9


def test_with_one_score_for_each_seed_it_is_the_paired_t_interval():
    differences = np.array([0.1, 0.3, -0.05, 0.2])
    assert seeds_and_samples_interval(differences[:, None])[1:] == pytest.approx(
        stats.ttest_1samp(differences, 0).confidence_interval()
    )


@pytest.mark.parametrize("samples", [2, 5, 6, 40])
def test_equal_differences_leave_room_for_samples_that_were_not_seen(samples):
    never_seen = stats.binomtest(0, samples).proportion_ci().high
    assert samples_interval(np.zeros(samples)) == pytest.approx((0, -never_seen, never_seen))
    assert seeds_and_samples_interval(np.zeros((3, samples))) == samples_interval(np.zeros(samples))
    _, low, high = samples_interval(np.ones(samples))
    assert (low > 0, high) == (stats.binomtest(0, samples).pvalue < 0.05, 1)


def test_compute_to_reach_a_score_is_read_off_the_mean_curve():
    curve = mean_curve([([0, 10], [0.0, 1.0]), ([0, 5, 20], [0.0, 0.5, 0.5])])
    assert [compute_to_reach(*curve, target) for target in (0, 0.25, 0.625, 0.8)] == [0, 2.5, 7.5, None]


def summary(*rounds, baseline=0):
    """Each round is (pool, generated, trained, generated to score)."""
    blank = {"kept": 1, "dropped": {}, "validation": 0, "validation_sets": {}, "validation_sources": {}}
    rows = [
        RoundSummary(
            **blank | {"round": number, "pool": pool, "accepted": True, "path": ""},
            training=Compute(generated_tokens=generated, trained_tokens=trained),
            scoring=Compute(generated_tokens=scoring),
        )
        for number, (pool, generated, trained, scoring) in enumerate(rounds)
    ]
    return RunSummary(run="", config="", started="", rounds=rows, baseline_scoring=Compute(generated_tokens=baseline))


def test_an_arm_pays_for_the_scoring_that_a_later_round_used_and_no_other():
    run = summary((60, 100, 100, 50), (30, 100, 0, 9999), baseline=7)
    assert [spent.cost() for spent in charges(run)] == [407, 557]


def test_a_control_runs_until_it_has_spent_as_much():
    own, config = summary((60, 100, 100, 200), (30, 100, 100, 0)), config_with("train.steps=10")
    cheap, allowance = (60, 100, 100, 0), Allowance(own, config.train, "tokens", copies_pool_sizes=False)
    assert allowance.next_round(summary(cheap), config, 60) == ["rounds=2"]
    assert "per_round.2.train.steps=5" in allowance.next_round(summary(cheap, cheap), config, 60)
    assert allowance.next_round(summary(cheap, cheap, (60, 50, 49, 0)), config, 60) is None
    assert allowance.next_round(summary((60, 100, 100, 700)), config, 60) is None

    copying = Allowance(own, config.train, "tokens", copies_pool_sizes=True)
    assert copying.first_overrides() == ["filter.max_samples=60"]
    assert copying.next_round(summary(), config, 60) == ["rounds=1", "per_round.0.filter.max_samples=30"]


def test_a_saving_pairs_the_seeds_at_the_highest_score_that_both_reach():
    own = [([0, 10, 20], [0, 0.4, 0.6]), ([0, 10], [0.1, 0.3])]
    control = [([0, 20], [0, 0.4]), ([0, 80, 160], [0.1, 0.3, 0.5])]
    interval = np.exp(stats.ttest_1samp(np.log([2, 8]), 0).confidence_interval())
    assert [*dict(_saving(own, control)).values()] == pytest.approx([4, *interval])
    assert _saving(own, [control[0], ([0, 80], [0.1, 0.1])]) is _saving(own, [None, None]) is None


def test_controls_replace_the_policy_in_every_round_and_are_checked_first():
    arms = plan_arms("smoke", ["per_round.1.filter.policy=band"], [])
    assert [(arm.name, arm.copies_pool_sizes) for arm in arms] == [
        ("time-r1", False),
        ("none", False),
        ("random", True),
    ]
    assert "per_round.1.filter.policy=none" in arms[1].overrides
    assert [arm.name for arm in plan_arms("smoke", ["filter.policy=none"], [])] == ["none", "random"]
    for overrides, names, message in (
        ([], ["bnad"], "The arm bnad: .* Did you mean 'band'"),
        ([], ["time-r1"], "Name another"),
        (["train={carry: {schedule: true}, schedule: {kind: linear, total_steps: 9}}"], [], "falls to 0"),
        (["data.test=null"], [], "Give data.test"),
    ):
        with pytest.raises(BadInput, match=message):
            plan_arms("smoke", overrides, names)


@pytest.mark.parametrize(
    ("text", "policy", "overrides"),
    [
        ("my folder/policy.py:keep", "my folder/policy.py:keep", []),
        ("none train.group_size=8,seed=1", "none", ["train.group_size=8", "seed=1"]),
        ("train={steps: 2, lora: {}}  rounds=1", None, ["train={steps: 2, lora: {}}", "rounds=1"]),
        ("prompt.system=Let x=1, and answer.", None, ["prompt.system=Let x=1, and answer."]),
        ("rounds=1 trian.steps=2", None, ["rounds=1", "trian.steps=2"]),
    ],
)
def test_an_arm_is_a_policy_or_settings_or_both(text, policy, overrides):
    assert split_arm(text) == (policy, overrides)


def test_the_configs_arm_is_named_by_what_the_others_change_and_no_arm_runs_twice():
    def names(*texts):
        return [arm.name for arm in plan_arms("smoke", [], texts)]

    low, same, high = (f"train.learning_rate={rate}" for rate in ("1e-5", "1e-4", "1e-3"))
    assert names(low, high, "train.learning_rate=0.001") == ["train.learning_rate=0.0001", low, high]
    assert names(low, same) == [same, low]
    assert names("none train.group_size=8") == ["time-r1 train.group_size=4", "none train.group_size=8"]
    assert names("train={steps: 1}") == ["the config", "train={steps: 1}"]


@pytest.mark.parametrize(
    ("overrides", "arm", "message"),
    [
        ([], "train.learning_rte=1", "The arm train.learning_rte=1: (?s:.*)Did you mean 'learning_rate'"),
        ([], "seed=7", "paired by their seeds"),
        ([], "data.test=generated:timeline:8", "the same data.test"),
        (["data.test=8"], "data.train=generated:timeline:64", "other test samples"),
        ([], "test.enabled=false", "leave test.enabled on"),
        ([], "rounds=5", "--no-equal-compute"),
    ],
)
def test_an_arm_that_could_not_be_paired_is_refused(overrides, arm, message):
    with pytest.raises(BadInput, match=message):
        plan_arms("smoke", overrides, [arm])


def test_without_equal_compute_arms_may_have_their_own_rounds_and_a_falling_rate():
    falling = "train={carry: {schedule: true}, schedule: {kind: linear, total_steps: 9}}"
    assert plan_arms("smoke", [falling], ["rounds=5"], equal_compute=False)[1].overrides == ["rounds=5"]
    with pytest.raises(BadInput, match="copies the config's pool sizes"):
        plan_arms("smoke", [], ["random"], equal_compute=False)


def test_a_secret_in_an_arm_is_neither_stored_nor_repeated():
    arm = "none reward.options.api_key=sk-made-up-for-this-test"
    stored = storable({"arms": ["none", arm]})["arms"]
    assert stored[0] == "none"
    assert "sk-made-up" not in stored[1]
    with pytest.raises(BadInput, match="cannot hold a secret") as refusal:
        plan_arms("smoke", [], [arm])
    assert "sk-made-up" not in str(refusal.value)


@pytest.mark.parametrize("measure", ["tokens", "seconds"])
@pytest.mark.parametrize(
    ("change", "steps"),
    [("group_size=8", 10), ("prompts_per_step=12", 10), ("trained_rollouts=2", 32), ("passes=2", 11)],
)
def test_an_arms_first_round_is_fitted_to_what_its_own_steps_cost(measure, change, steps):
    own, spent = summary((60, 100, 100, 0)), Compute(generated_tokens=100, trained_tokens=100, device_seconds=9)
    own = own.model_copy(update={"rounds": [own.rounds[0].model_copy(update={"training": spent})]})
    allowance = Allowance(own, config_with("train.steps=20").train, measure, copies_pool_sizes=False)
    overrides = allowance.next_round(summary(), config_with("train.steps=100", f"train.{change}"), 60)
    assert f"per_round.0.train.steps={steps}" in overrides


def test_a_control_is_fitted_to_the_steps_that_the_configs_run_has_decided_on(tmp_path):
    _, config = config_of_defaults(tmp_path)
    own = record_run(home := Home(tmp_path), "1", rounds=summary(*[(6500, 100, 100, 0)] * 3).rounds)
    save_config(decided(config, {"train.steps": 100, "train.epochs": None}), own.files.config)
    allowance = Allowance.after(home, own.summary, "tokens", copies_pool_sizes=False)
    _, arm = config_of_defaults(tmp_path, "train.epochs=1")
    assert "per_round.0.train.steps=300" in allowance.next_round(summary(), arm, 6500)


@pytest.mark.parametrize("change", ["prompt.max_completion_tokens=1024", "train.steps=null", "train.epochs=1"])
def test_an_arm_that_names_the_stand_in_of_an_undecided_default_is_not_the_config(tmp_path, change):
    file, _ = config_of_defaults(tmp_path)
    assert [arm.name for arm in plan_arms(file, [], [change])] == [f"{change.partition('=')[0]}=default", change]


def test_only_an_arm_with_the_configs_validation_samples_gets_a_saving_or_sets_the_target(tmp_path):
    home, arms = Home(tmp_path), []
    with publishing(home, "test") as test:
        write_table(test / "test.parquet", pa.table({"sample_id": ["a", "b"], "score": [0.0, 1.0]}))
    # Each arm has its name, its validation prompt, its deciding set and its score.
    cases = [("own", "?", "a", 0.8), ("other", "!", "a", 0.9), ("sets", "?", "b", 0.9), ("same", "?", "a", 0.4)]
    for number, (name, prompt, deciding, score) in enumerate(cases):
        with publishing(home, "intake", number) as intake:
            write_samples(Splits(intake).file("validation"), [Sample("1", prompt, set=one) for one in "ab"])
        row = summary((60, 100, 100, 0)).rounds[0].model_copy(update={"validation": score})
        fields = {"baseline": 0.0, "rounds": [row], "stages": [finished(intake), finished(test)]}
        settings = "data.validation={a: 4, b: 4}", f"select.sets=[{deciding}]"
        runs = {seed: record_run(home, f"{name}{seed}", *settings, **fields).summary for seed in (0, 1)}
        arms.append((ArmPlan(name, []), runs))
    found = compare_arms(home, arms, "tokens", None, equal_compute=True)
    assert found.target == 0.4
    assert [row["to target"] for row in arm_rows(found)] == ["200", "-", "-", "400"]
    assert [arm.saving and arm.saving.mean for arm in found.arms] == [None, None, None, pytest.approx(2)]
    assert [line.split()[0] for line in closing_lines(found) if "on other samples" in line] == ["other", "sets"]
