"""An evaluation's mathematics, its picks, and its settings."""

import json
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from scipy import stats

from common import vectors
from filterloop.comparison.evaluation.feasibility import naming, require_evaluable
from filterloop.comparison.evaluation.results import differences, random_twin
from filterloop.config.evaluation import PrmConfig
from filterloop.config.evaluation_views import split_of, suites_of, view_of
from filterloop.config.loading import load_config, save_config
from filterloop.config.task import RewardPart
from filterloop.curriculum.feasibility import require_feasible
from filterloop.errors import BadInput
from filterloop.kernels.pass_rates import pass_at_k
from filterloop.kernels.stats import (
    Episodes,
    clemscore,
    clemscore_interval,
    paired_interval,
    played_and_quality,
)
from filterloop.records.samples import Sample
from filterloop.rewards.picking import Candidate, Picker

SAMPLE = Sample("id", "Which?\nA. cat\nB. dog")


def episodes(*scores):
    return Episodes(np.array([score is None for score in scores], float), np.array(scores, float))


def test_clemscore_is_clemcores():
    for case in vectors("clemscore"):
        names, expected = sorted({one["game"] for one in case["episodes"]}), case["expected"]
        own = [[one for one in case["episodes"] if one["game"] == name] for name in names]
        games = [
            Episodes(*(np.array([one[key] for one in game], float) for key in ("aborted", "score"))) for game in own
        ]
        assert clemscore(games) == (expected["clemscore"] or 0)
        assert played_and_quality(games) == (expected["played"], expected["quality"])
        assert {
            name: {"played": g.played, "quality": g.quality} for name, g in zip(names, games, strict=True)
        } == expected["games"]


def test_all_episodes_aborted_gives_0():
    assert clemscore([episodes(None, None), episodes(None)]) == 0


def test_the_interval_of_a_clemscore_is_paired():
    spread = [0, 90, 10, 80, 20, 70]
    assert clemscore_interval([episodes(*(score + 5 for score in spread))], [episodes(*spread)]) == pytest.approx(
        (5, 5, 5), abs=0.011
    )
    _, low, high = clemscore_interval([episodes(*spread[::-1])], [episodes(*spread)])
    assert low < -20 < 20 < high


@pytest.mark.parametrize(("games", "size"), [(4, 2), (14, 3), (4, 10)])
def test_the_interval_of_a_clemscore_holds_the_truth_95_times_in_100(games, size):
    rng = np.random.default_rng(0)

    def arm():
        return [
            episodes(*(None if rng.random() < 0.3 else 100 * rng.random() for _ in range(size))) for _ in range(games)
        ]

    intervals = [clemscore_interval(arm(), arm()) for _ in range(300)]
    assert 0.92 <= fmean(low <= 0 <= high for _, low, high in intervals) < 1


def test_for_one_game_that_is_never_aborted_that_interval_is_the_paired_t_tests():
    ours, theirs = 100 * np.random.default_rng(0).random((2, 9))
    expected = tuple(stats.ttest_rel(ours, theirs).confidence_interval())
    assert clemscore_interval([episodes(*ours)], [episodes(*theirs)])[1:] == pytest.approx(expected, abs=0.011)


@pytest.mark.parametrize("solved", range(7))
def test_pass_at_k_is_the_mean_over_all_subsets(solved):
    for k in range(1, 7):
        assert pass_at_k(6, solved, k) == pytest.approx(fmean(min(one) < solved for one in combinations(range(6), k)))


def test_the_interval_of_a_mean_is_the_paired_t_tests():
    ours, theirs = np.random.default_rng(0).random((2, 9))
    assert paired_interval(ours - theirs)[1:] == pytest.approx(
        tuple(stats.ttest_rel(ours, theirs).confidence_interval())
    )


@pytest.mark.parametrize("aggregation", ["min", "last", "product", "mean"])
def test_one_unfinished_step_does_not_beat_three_finished_ones(aggregation):
    candidates = [Candidate("a", False, [0.95]), Candidate("b", True, [0.9] * 3), Candidate("", True)]
    assert Picker("best-of-n", aggregation).pick(SAMPLE, candidates, 0) == 1


@pytest.mark.parametrize(("aggregation", "best"), [("min", 0), ("last", 1), ("product", 2), ("mean", 3)])
def test_each_aggregation_has_its_own_best(aggregation, best):
    verdicts = [[0.6, 0.6, 0.6], [0.1, 0.99], [0.55], [1, 1, 0.3]]
    assert Picker("best-of-n", aggregation).pick(SAMPLE, [Candidate("", True, own) for own in verdicts], 0) == best


def test_a_reply_that_no_reward_model_has_scored_is_not_the_best():
    assert Picker("best-of-n").pick(SAMPLE, [Candidate("a", True), Candidate("b", False, [0.1])], 0) == 1


def test_a_random_pick_is_among_the_candidates_that_could_win():
    candidates = [Candidate("", is_finished) for is_finished in (False, True, True)]
    assert {Picker("random").pick(SAMPLE, candidates, seed) for seed in range(30)} == {1, 2}


@pytest.mark.parametrize(
    ("reward", "texts"),
    [
        ("gsm8k", ["no idea", "no idea", "no idea", "#### 7", "So #### 1,000", "#### $1000.0"]),
        ("math", ["\\boxed{3}", "\\boxed{2}", "\\boxed{y}", "\\boxed{1}", "\\boxed{x + 1}", "so \\boxed{x+1}."]),
        ("multiple_choice", ["?", "?", "?", "A", "The answer is B.", "(B)"]),
        ("exact_match", ["a", "b", "c", "d", "**Paris**", "<answer>paris.</answer>"]),
        ("iou", ["?", "?", "9 to 4", "0 to 12", "10 to 20", "12 to 22"]),
    ],
)
def test_a_majority_agrees_on_answers_and_not_on_words(reward, texts):
    picker = Picker("majority", reward=[RewardPart(name="format"), RewardPart(name=reward)])
    assert picker.pick(SAMPLE, [Candidate(text, True) for text in texts], 0) == 4


def test_arms_say_in_what_they_differ():
    config = load_config("prm-eval")
    arms = config.evaluate.arms
    assert differences(arms["guided"], arms["greedy"], config) == ["strategy", "n", "temperature"]
    assert random_twin("guided", config) == "random"
    assert random_twin("guided", load_config("prm-eval", ["evaluate.arms.random.n=8"])) is None
    other = arms["guided"].model_copy(update={"prm": PrmConfig(model="/other", aggregation="last")})
    assert differences(other, arms["guided"], config) == ["reward model", "aggregation"]


def test_the_configs_server_does_not_answer_for_an_arms_own_model():
    served = ["infer.engine=openai", "infer.server={url: 'http://127.0.0.1:1', model: m}"]
    config = load_config("smoke", [*served, "evaluate.arms={start: {}, trained: {run: abc}}"])
    start, trained = config.evaluate.arms.values()
    assert [view_of(config, arm, None).infer.engine for arm in (start, trained)] == ["openai", "auto"]
    assert differences(trained, start, config) == ["model"]


def test_a_loops_selection_and_prompt_limit_do_not_reach_a_game():
    games = "evaluate.suites={g: {games: {clembench: c, python: p, names: x}}, d: {data: d.csv}}"
    config = load_config("gsm8k", ["evaluate.arms={a: {}}", games, "prompt.truncation=left"])
    require_evaluable(config)
    game, data = (view_of(config, config.evaluate.arms["a"], suite).prompt for suite in suites_of(config).values())
    assert (game.max_tokens, game.truncation, data.truncation) == (None, None, "left")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("evaluate.arms.greedy.temperature=0.7", "evaluate.arms.greedy: greedy has one reply"),
        ("evaluate.arms.random.n=0", "evaluate.arms.random.n: should be greater than 0"),
        ("evaluate.arms.random.stratgy=sample", "Did you mean 'strategy'"),
        ("evaluate.arms.guided.prm=null", "takes either a reward_model or a prm"),
        ("evaluate.arms.greedy={run: abc, server: {model: m}}", "its own weights"),
        (
            "evaluate.arms={a: {server: {url: 'http://127.0.0.1:1', model: m}}, "
            "b: {server: {url: 'http://127.0.0.1:2', model: m}}}",
            "two servers for 'm'",
        ),
        ("evaluate.train_prm=null", "the arm guided needs prm.model"),
        ("evaluate.arms={'a/b': {}}", "will name files"),
        ("evaluate.suites.spans.reward=null", "there is no reward. Give"),
        ("evaluate.suites.spans.reward=io", "on the suite spans: reward: there is no reward 'io'"),
        ("evaluate.suites.spans.prompt={sistem: x}", "prompt.sistem: no such setting"),
        ("evaluate.suites.spans=null", "nothing to evaluate on"),
    ],
)
def test_what_cannot_work_is_refused(override, message):
    with pytest.raises(BadInput) as refusal:
        require_evaluable(load_config("demo-eval", [override]))
    assert message in str(refusal.value)


def test_a_config_that_only_evaluates_trains_nothing():
    with pytest.raises(BadInput, match="for `filterloop evaluate`"):
        require_feasible(load_config("demo-eval"))


def test_paths_start_at_the_config_and_survive_saving(tmp_path):
    (tmp_path / "prm").mkdir()
    block = {
        "arms": {"model": {"model": "./m"}, "b": {"strategy": "best-of-n", "prm": "prm"}, "c": {"model": "owner/name"}},
        "suites": {
            "data": {"data": "a.csv", "reward": "r.py:f"},
            "g": {"games": {"clembench": "c", "python": "e/py", "benchmark": 2.0}},
        },
    }
    (tmp_path / "mine.yaml").write_text(json.dumps({"model": "x", "evaluate": block}))
    save_config(first := load_config(str(tmp_path / "mine.yaml")), tmp_path / "saved.yaml")
    assert load_config(str(tmp_path / "saved.yaml")) == first
    arms, (data, games) = first.evaluate.arms, first.evaluate.suites.values()
    assert list(arms) == ["model", "b", "c"]
    assert (arms["model"].model, arms["b"].prm.model, arms["c"].model) == (
        f"{tmp_path}/m",
        f"{tmp_path}/prm",
        "owner/name",
    )
    assert (data.data, data.reward[0].name) == ([f"{tmp_path}/a.csv"], f"{tmp_path}/r.py:f")
    assert (games.games.clembench, games.games.python, games.games.benchmark) == (
        f"{tmp_path}/c",
        f"{tmp_path}/e/py",
        "2.0",
    )


@pytest.mark.parametrize("test", ["generated:timeline:16", "4"])
def test_without_suites_a_loops_config_is_evaluated_on_its_test_split(test):
    config = load_config("smoke", ["evaluate.arms={greedy: {}}", f"data.test={test}"])
    view = view_of(config, config.evaluate.arms["greedy"], suites_of(config)["test"])
    assert (split_of(view), view.data.test) == ("test", config.data.test)
    require_feasible(config)


def test_an_alignments_pairs_are_no_test_split(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("model: m\nalign: {preferences: p.jsonl}\nevaluate: {arms: {a: {}}}")
    with pytest.raises(BadInput, match="held-out pairs"):
        require_evaluable(load_config(str(file), ["reward=iou"]))
    with pytest.raises(BadInput, match="yet to be trained"):
        require_evaluable(load_config(str(file), ["data.test=own.jsonl"]))


def test_a_files_name_is_not_taken_for_a_setting():
    with pytest.raises(BadInput, match=r"^A suite: data: cannot read /d/data\.train\.jsonl"), naming("A suite"):
        raise BadInput("data.train: cannot read /d/data.train.jsonl")
