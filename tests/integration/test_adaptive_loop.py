"""The adaptive policy, `why` and `compare`, through the command line."""

import json
from collections import defaultdict

import pytest

from common import USER_CODE, rows_of, write_jsonl
from filterloop.toys.timeline import timeline_rows

pytestmark = pytest.mark.loop

ADAPTIVE = [
    "filter.policy=adaptive",
    f"reward={USER_CODE}/rewards.py:by_level",
    "data={train: rows.jsonl, validation: 8, test: 8}",
    "train={steps: 8, prompts_per_step: 4}",
    "score.budget=48",
    "infer.shards=2",
    "infer.batch_size=16",
    "test.enabled=false",
]
ROWS = 300


@pytest.fixture(scope="module")
def steered(warm_shell, smoke):
    levels = ["solved", "open", "hopeless"]
    rows = [row | {"id": f"row-{n}", "level": levels[n % 3]} for n, row in enumerate(timeline_rows(ROWS, "train"))]
    write_jsonl(warm_shell.folder / "rows.jsonl", rows)
    return warm_shell.run("smoke", *ADAPTIVE)


def ledger(result, number):
    return {row["id"]: row for row in rows_of(result.folder(number, "filter") / "ledger.parquet")}


def is_open(sample_id):
    return int(sample_id.removeprefix("row-")) % 3 == 1


def test_a_pool_far_larger_than_a_round_is_sorted_out_without_being_scored(steered):
    last = ledger(steered, 1)
    unseen = [name for name in last if not last[name]["rollouts"] and not ledger(steered, 0)[name]["rollouts"]]
    assert len(unseen) > 200
    assert sum((last[name]["status"] == "trainable") == is_open(name) for name in unseen) > 0.9 * len(unseen)
    assert all(last[name]["kept"] for name in unseen)
    [file] = (steered.folder(1, "train") / "rollouts").iterdir()
    assert sum(is_open(row["sample_id"]) for row in rows_of(file)) > 0.8 * 8 * 4 * 4

    scoring = rows_of(steered.folder(0, "infer") / "train.parquet")
    assert 0 < len({(row["sample_id"], row["index"]) for row in scoring}) == len(scoring) <= 48
    assert steered.json["rounds"][0]["scoring"]["generated_tokens"] == sum(row["completion_tokens"] for row in scoring)
    assert sorted(job.name for job in (steered.folder(0, "infer") / "jobs").iterdir()) == ["shard-0", "shard-1"]


def test_no_held_out_sample_reaches_a_pool(steered):
    intake = steered.folder(None, "intake")
    held_out = {row["id"] for split in ("validation", "test") for row in rows_of(intake / f"{split}.parquet")}
    for number in (0, 1):
        assert ledger(steered, number).keys() == {f"row-{n}" for n in range(ROWS)} - held_out
    assert len(held_out) == 16


def test_why_tells_a_samples_story(warm_shell, steered):
    run, rows = steered.json["run"], ledger(steered, 0)
    name = next(
        name for name, row in rows.items() if row["training_rollouts"] and 0 < row["score"] < 1 and is_open(name)
    )
    text = warm_shell("why", name, run).stdout
    for part in ("user: ", "Round 0: ", "Round 1: ", "in training", "[training, score ", "Kept: the scores of a group"):
        assert part in text
    told = warm_shell("why", name, run, "--json").json
    assert [one["score"] for one in told["rounds"]] == [ledger(steered, number)[name]["score"] for number in (0, 1)]

    held_out = rows_of(steered.folder(None, "intake") / "test.parquet")[0]["id"]
    assert "never enters a pool" in warm_shell("why", held_out, run).stdout
    assert "Did you mean 'row-" in warm_shell("why", "rows-12", run, status=2).stderr


def test_why_explains_a_drop_by_a_fixed_policy(warm_shell, smoke):
    dropped = next(name for name, row in ledger(smoke, 0).items() if row["reason"] == "too_hard")
    expected = warm_shell("why", dropped, smoke.json["run"]).stdout
    assert "Dropped: the policy `time-r1` (0 < score <= 0.7) counts that score as too hard." in expected
    assert "Left out: it was dropped before" in expected


@pytest.mark.slow
def test_a_dry_run_and_a_fork_onto_fewer_samples_follow_the_posteriors(warm_shell, steered):
    run = steered.json["run"]
    assert {stage["state"] for stage in warm_shell("resume", run, "--dry-run", "--json").json["stages"]} == {"cached"}
    fork = warm_shell("resume", run, "--from-round=1", "--set=data.limit=150", "--json")
    rows = ledger(fork, 1)
    assert len(rows) == 150
    scores = defaultdict(set)
    for number, result in enumerate((steered, fork)):
        [file] = (result.folder(number, "train") / "rollouts").iterdir()
        for row in rows_of(file):
            scores[number, row["step"], row["sample_id"]].add(row["score"])
    mixed_in = [number for (number, _, name), own in scores.items() if name in rows and len(own) > 1]
    assert set(mixed_in) == {0, 1}
    assert sum(row["uses"] for row in rows.values()) == len(mixed_in)


@pytest.mark.slow
def test_a_refused_round_takes_its_evidence_with_it(warm_shell, steered):
    settings = [*ADAPTIVE, "reward=iou", "per_round.0.train.learning_rate=0.05", "select.refuse_worse=true"]
    result = warm_shell.run("smoke", *settings, "score.budget=0")
    assert not result.json["rounds"][0]["accepted"]
    inputs = json.loads((result.folder(1, "train") / "key.json").read_text())["inputs"]
    assert inputs["steering"]["evidence"] == []
    assert "was refused, so this did not take effect" in warm_shell("why", next(iter(ledger(result, 0)))).stdout


@pytest.mark.slow
def test_samples_that_can_never_be_graded_are_tried_again_and_fail_no_run(warm_shell, steered):
    reward = f"reward={{name: '{USER_CODE}/rewards.py:by_level', options: {{fails_on: hopeless}}}}"
    settings = [
        "filter.policy=band",
        reward,
        "score={rollouts: 4, temperature: 1}",
        "data={limit: 24, validation: null}",
    ]
    lenient = "grading.max_failed_share=0.49"
    result = warm_shell.run("smoke", *ADAPTIVE, *settings, lenient, "train={steps: 2, prompts_per_step: 24}")
    first, second = (row["dropped"]["broken"] for row in result.json["rounds"])
    assert first == second >= result.json["rounds"][1]["pool"]


@pytest.mark.slow
def test_compare_gives_each_arm_the_same_compute_and_claims_no_difference(warm_shell, smoke):
    found = warm_shell("compare", "smoke", "--seeds=2", "--json").json
    own, *controls = found["arms"]
    assert [arm["name"] for arm in found["arms"]] == ["time-r1", "none", "random"]
    assert [run["seed"] for run in own["runs"]] == [42, 43]

    def cost(run):
        return run["compute"]["generated_tokens"] + 3 * run["compute"]["trained_tokens"]

    def status(arm):
        return json.loads((warm_shell.home / "runs" / arm["runs"][0]["run"] / "summary.json").read_text())

    for arm in controls:
        assert arm["difference"]["verdict"] == "no measurable difference"
        assert list(map(cost, arm["runs"])) == pytest.approx(list(map(cost, own["runs"])), rel=0.06)
        assert {row["scoring"]["generated_tokens"] for row in status(arm)["rounds"]} == {0}
    # The first seed's own run was there already, and is charged as if it were not.
    assert {stage["state"] for stage in status(own)["stages"]} == {"cached"}
    first, second = smoke.json["rounds"]
    generated = (part["generated_tokens"] for part in (first["training"], first["scoring"], second["training"]))
    assert own["runs"][0]["compute"]["generated_tokens"] == sum(generated)
    assert own["runs"][0]["compute"]["device_seconds"] > 0
    assert [row["pool"] for row in status(controls[1])["rounds"]][:2] == [first["pool"], second["pool"]]
