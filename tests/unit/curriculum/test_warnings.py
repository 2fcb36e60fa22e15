import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from common import config_with
from filterloop.curriculum.warnings import (
    Tally,
    about_rollouts,
    collapsed_entropy,
    collapsing_pool,
    no_update,
    reward_without_gain,
    step_rewards,
    tally_steps,
    tally_training,
)
from filterloop.records.events import Event, EventLog
from filterloop.records.rollouts import Rollout, write_rollouts
from filterloop.records.summary import RoundSummary, RunSummary, StageSummary
from filterloop.report.tables import print_summary
from filterloop.runtime.warn import StepWatch

CONFIG = config_with()
HEALTHY = Tally("in training", rollouts=400, cut_off=40, ungraded=2, groups=100, equal_groups=60, score=0.5)
RISING = [0.3, 0.35, 0.32, 0.6, 0.66, 0.7]


def only_warning(config=CONFIG, **changes):
    [warning] = about_rollouts([replace(HEALTHY, **changes)], config)
    return warning


def test_a_healthy_round_gets_none():
    assert about_rollouts([HEALTHY, Tally("nowhere", 0, 0, 0)], CONFIG) == []
    assert collapsing_pool(1, 48, 12, {"too_easy": 36}, CONFIG) is None
    assert reward_without_gain(1, RISING, 0.4, 0.6, 500, CONFIG) is None


def test_the_noise_of_a_few_healthy_steps_raises_no_alarm():
    draw = random.Random(0)

    def step():
        chances = {"truncated": (0.2, 24), "ungraded": (0.005, 24), "equal_groups": (0.5, 6)}
        return {name: sum(draw.random() < chance for _ in range(n)) / n for name, (chance, n) in chances.items()}

    tallies = [tally_steps([step() for _ in range(3)], CONFIG.train, 600, "") for _ in range(200)]
    assert about_rollouts(tallies, CONFIG) == []


def test_cut_off_completions_name_the_limit_that_holds():
    assert "75% in training reached the limit of 8 tokens. Raise prompt.max_" in only_warning(cut_off=300)
    own = config_with("train.max_completion_tokens=5")
    assert "5 tokens. Raise train.max_" in only_warning(own, cut_off=300)
    assert "8 tokens. Raise prompt.max_" in only_warning(own, cut_off=300, is_training=False)


def test_equal_rewards_are_told_apart_by_the_score_and_do_not_matter_to_ppo():
    assert "90% in training, and these teach nothing. Raise train.group_size (4)" in only_warning(equal_groups=90)
    assert "harder samples" in only_warning(equal_groups=90, score=0.95)
    assert "filterloop grade" in only_warning(equal_groups=90, score=0.0)
    assert about_rollouts([replace(HEALTHY, equal_groups=100)], config_with("train.algorithm=ppo")) == []


def test_a_failing_grader_is_named_long_before_it_fails_the_stage():
    warning = only_warning(ungraded=60, commonest_error="it timed out")
    assert "15% of the rollouts" in warning
    assert "grading.timeout_seconds" in warning
    assert warning.endswith("it timed out")


def test_a_pool_collapses_by_plunging_or_by_filling_no_step_but_not_by_a_cap():
    band = config_with("filter.policy=band")
    warning = collapsing_pool(2, 400, 50, {"too_hard": 350, "dropped_earlier": 600}, band)
    assert "began with 400 of the 1000 samples and kept 50" in warning
    assert "filter.low and filter.high, or set score.over" in warning
    assert "kept 5, fewer than a step takes (6)" in collapsing_pool(0, 7, 5, {"too_easy": 2}, CONFIG)
    assert collapsing_pool(0, 4, 4, {}, CONFIG) is None
    assert collapsing_pool(3, 60, 50, {"dropped_earlier": 950}, CONFIG) is None
    assert collapsing_pool(0, 1000, 50, {"over_max_samples": 950}, config_with("filter.max_samples=50")) is None


def test_reward_must_rise_and_validation_fall_by_more_than_chance():
    warning = reward_without_gain(1, RISING, 0.6, 0.5, 500, CONFIG)
    assert "from 0.323 to 0.653 and validation from 0.600 to 0.500" in warning
    assert "train.loss.kl_weight" in warning
    assert "train.ppo.kl_weight" in reward_without_gain(1, RISING, 0.6, 0.5, 500, config_with("train.algorithm=ppo"))
    assert reward_without_gain(1, RISING, 0.6, 0.5, 16, CONFIG) is None
    for rewards in (RISING[::-1], [0.2, 0.7, 0.3, 0.8, 0.3, 0.6], [0.5] * 6, [0.1, 0.9], []):
        assert reward_without_gain(1, rewards, 0.6, 0.5, 500, CONFIG) is None


def steps_ending_in(**last):
    first = {"entropy": 1.2, "score": 0.3, "equal_groups": 0.1, "completion_tokens": 40}
    later = first | {"entropy": 0.02, "equal_groups": 0.9} | last
    return {step: first if step <= 3 else later for step in range(1, 13)}


def test_entropy_collapses_where_the_model_repeats_itself_short_of_a_solution():
    warning = collapsed_entropy(1, steps_ending_in(), None, CONFIG)
    assert "from 1.200 to 0.020 nats a token in round 1's steps 7 to 12, where the score stays at 0.30" in warning
    assert collapsed_entropy(0, steps_ending_in(equal_groups=0, entropy=0.001), None, CONFIG), "a noisy reward"
    level = {step: metrics for step, metrics in steps_ending_in().items() if step > 3}
    assert collapsed_entropy(1, level, None, CONFIG) is None
    assert "from 0.900 to 0.020" in collapsed_entropy(1, level, 0.9, CONFIG), "it fell in an earlier round"
    level[12] = level[12] | {"entropy": 0.9}
    assert collapsed_entropy(1, level, 0.9, CONFIG), "one step drew an unlikely token"


def test_a_collapse_is_told_once_while_training_goes_on(tmp_path):
    (job := tmp_path / "jobs/train").mkdir(parents=True)
    EventLog(job / "events.jsonl").append(Event(kind="progress", done=1, metrics={"entropy": 2}))
    earlier = StageSummary(round=0, name="train", state="computed", path=str(tmp_path), mlflow_run="a")
    summary, said = SimpleNamespace(stages=[earlier], warnings=[]), []
    record = SimpleNamespace(summary=summary, update=vars(summary).update)
    run = SimpleNamespace(round=1, config=CONFIG, record=record, display=SimpleNamespace(say=said.append))
    watch = StepWatch(run, SimpleNamespace(size=600))
    for step in range(1, 9):
        watch.see(Event(kind="progress", done=step, metrics={"entropy": 0.01, "score": 0.1, "completion_tokens": 2}))
        watch.see(Event(kind="progress", done=step, metrics={"validation": 0.1}))
    [warning] = said
    assert "Entropy has collapsed: it fell from 2.000 to 0.010 nats a token in round 1's steps 3 to 5" in warning


def test_a_few_scattered_scores_do_not_show_that_a_task_is_unsolved():
    def steps(count):
        step = {"entropy": 0.02, "equal_groups": 1, "completion_tokens": 40}
        return {number: step | {"score": 0.2 + 0.8 * (number % 2)} for number in range(1, count + 1)}

    assert collapsed_entropy(2, steps(12), 1.6, CONFIG) is None
    assert collapsed_entropy(2, steps(40), 1.6, CONFIG)


def test_a_policy_that_learns_may_lose_its_entropy():
    rising = {step: metrics | {"score": step / 20} for step, metrics in steps_ending_in().items()}
    solved, steered = steps_ending_in(score=0.95), steps_ending_in(equal_groups=0.3)
    of_an_earlier_release = {step: {"score": 0, "equal_groups": 1} for step in range(1, 13)}
    for steps in (rising, solved, steered, steps_ending_in(entropy=0.3), of_an_earlier_release, {}):
        assert collapsed_entropy(0, steps, None, CONFIG) is None


def test_trls_own_names_count_for_an_outside_trainer():
    tally = tally_steps([{"completions/clipped_ratio": 1, "frac_reward_zero_std": 0.5}, {}], CONFIG.train, 600, "")
    assert (tally.rollouts, tally.cut_off, tally.groups, tally.equal_groups) == (48, 48, 12, 6)


def test_stored_rollouts_are_counted_by_group_and_a_secret_in_an_error_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "made-up-value")

    def group(step, sample, rewards, ending="stop"):
        for reward in rewards:
            error = "refused\nmade-up-value" if reward is None else None
            yield Rollout(sample, "train", "train", None, 0, "", step, "", ending, 1, 1, {}, reward, reward, error)

    groups = [group(0, "a", [1, 1], "length"), group(0, "b", [0, 1]), group(30, "a", [0, 0]), group(30, "b", [1, None])]
    write_rollouts(tmp_path / "rollouts", [rollout for one in groups for rollout in one])
    trained = SimpleNamespace(all_rollouts=lambda: [tmp_path / "rollouts"])
    whole, recent = tally_training(trained, CONFIG.train, 600, 0)
    assert whole == Tally("in round 0's training", 8, 2, 1, True, 3, 2, pytest.approx(4 / 7), "refused [JUDGE_KEY]")
    assert recent.rollouts == 4
    assert step_rewards(trained) == pytest.approx([0.75, 1 / 3])


def test_a_trainer_that_grades_by_itself_is_judged_by_its_metrics(tmp_path):
    trained = SimpleNamespace(folder=tmp_path, all_rollouts=list)
    assert [tally.rollouts for tally in tally_training(trained, CONFIG.train, 600, 0)] == [0, 0]
    (job := tmp_path / "jobs/train").mkdir(parents=True)
    for step in range(1, 9):
        metrics = {"frac_reward_zero_std": 1, "reward": step}
        EventLog(job / "events.jsonl").append(Event(kind="progress", done=step, metrics=metrics))
    [warning] = about_rollouts(tally_training(trained, CONFIG.train, 600, 0), CONFIG)
    assert warning.startswith("Most groups have equal rewards: 100% in round 0's training")
    assert step_rewards(trained) == [*range(1, 9)]


def test_status_shows_the_latest_of_each_kind_as_text(capsys):
    same = {"pool": 1, "kept": 1, "dropped": {}, "validation": 0, "accepted": True, "path": ""}
    same |= {"validation_sets": {}, "validation_sources": {}}
    rounds = [RoundSummary(round=n, warnings=[f"Cut off: {n}.", *[f"Pool: {n}."] * n], **same) for n in (0, 1)]
    summary = RunSummary(run="a", config="", started="", rounds=rounds, warnings=["Cut off: \x1b[2J"])
    print_summary(summary, as_json=False)
    shown = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]
    assert shown == ["Warning: Cut off: \\x1b[2J (Also in rounds 0, 1.)", "Warning: Pool: 1."]


def test_equal_rewards_are_no_missing_update_to_a_loss_that_learns_from_them():
    tally = Tally("in round 0's training", rollouts=8, cut_off=0, ungraded=0, groups=2, equal_groups=2)
    assert "had equal rewards" in no_update(tally, config_with(), has_updated=True)
    assert no_update(tally, config_with("train.loss.overlong_tokens=2"), has_updated=True) is None
