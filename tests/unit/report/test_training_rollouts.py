"""A run's training rollouts as a table: their steps, prompts and advantages."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from common import USER_CODE, rows_of, run_worker, train_job
from filterloop.config.loading import save_config
from filterloop.errors import BadInput
from filterloop.records.intake import Splits
from filterloop.records.rollouts import read_rollouts, write_rollouts, write_training_rollouts
from filterloop.records.samples import Sample, write_samples
from filterloop.records.stored import read_batches
from filterloop.records.summary import Fork
from filterloop.report.rollouts import training_rollouts
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.user_code import fingerprint
from reports import amend, plain_run
from stored_runs import publishing
from trained_runs import HACK, hacked_run, rollout, train_folder, write_training

UNSCALED = "train.loss={scale_advantages: false}"
USERS_FUNCTIONS = """
def ranks(rewards):
    return rewards.argsort().argsort() - 1.25

def noting(batch):
    with open(__file__ + ".seen", "a") as file:
        for own in batch.advantages.split(batch.lengths):
            print(float(own[0]), file=file)
    return -batch.logp * batch.advantages
"""


def with_training_in(run, folder, state="computed"):
    stages = [
        stage.model_copy(update={"path": str(folder), "state": state}) if stage.name == "train" else stage
        for stage in run.summary().stages
    ]
    amend(run, stages=stages)


def test_steps_count_from_one_through_the_run_and_within_a_round(tmp_path):
    run = hacked_run(tmp_path, overrides=[UNSCALED])
    table = training_rollouts(run)
    assert table["step"].tolist() == np.repeat(range(1, 7), 4).tolist()
    assert table["step_in_round"].tolist() == np.repeat([1, 2, 3] * 2, 4).tolist()
    assert training_rollouts(run, round=1).equals(table[12:].reset_index(drop=True))
    assert (fifth := training_rollouts(run, step=5)).equals(training_rollouts(run, round=1, step=2))
    columns = ["round", "sample_id", "prompt", "answer", "completion", "reward", "score", "parts/bonus", "advantage"]
    assert fifth[columns][2:].to_numpy().tolist() == [
        [1, "s1", "What follows item1x?", 2, "honest 1.2", 1, 1, 0, -0.5],
        [1, "s1", "What follows item1x?", 2, HACK, 2, 0, 2, 0.5],
    ]


def test_a_file_counts_steps_from_one_and_an_earlier_releases_file_reads_the_same(tmp_path):
    rollouts = [rollout("s0", 0, done, "text", 1.0) for done in range(3)]
    for write, stored in ((write_training_rollouts, [1, 2, 3]), (write_rollouts, [0, 1, 2])):
        write_training(run := plain_run(tmp_path / write.__name__, count=2, rounds=1), 0, rollouts, write=write)
        file = train_folder(run, 0).rollouts(3)
        assert pq.read_table(file)["step"].to_pylist() == stored
        assert read_rollouts(file) == rollouts
        assert rows_of(file) == next(read_batches(file)).to_pylist()
        assert training_rollouts(run)["step"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("estimator", ["rloo", "{file}:ranks"], ids=["built-in", "own"])
def test_advantages_are_those_that_a_real_trainings_loss_was_given(tmp_path, tiny_model, launcher, estimator):
    (file := tmp_path / "mine.py").write_text(USERS_FUNCTIONS)
    estimator = estimator.format(file=file)
    loss = f"{{kind: '{file}:noting', advantage: '{estimator}', overlong_tokens: 6, overlong_weight: 0.7}}"
    train = f"train={{steps: 3, save_steps: 2, prompts_per_step: 2, group_size: 4, loss: {loss}}}"
    reward, home = f"reward={USER_CODE}/rewards.py:varied", Home(tmp_path / "home")
    with publishing(home, "train", **{"loss advantage": fingerprint(estimator, Digests(home))}) as folder:
        job = train_job(tmp_path, tiny_model, train, reward, output=folder)
        run_worker(job, folder / "jobs", launcher=launcher)
    run = plain_run(home.folder, count=2, rounds=1)
    with_training_in(run, folder)
    save_config(job.config, run.config)
    shutil.copy(job.samples, Splits(Path(run.summary().stages[0].path)).file("train"))

    table, seen = training_rollouts(run), np.loadtxt(f"{file}.seen")
    assert table["advantage"].tolist() == pytest.approx(seen, abs=1e-6)
    assert table["advantage"].any()
    assert (table["shaped_reward"] < table["reward"]).any()
    assert pq.read_table(folder / "rollouts")["step"].to_pylist() == table["step"].tolist() == sorted([1, 2, 3] * 8)

    # Before the last checkpoint, the steps since the one before are only in a resume point.
    unfinished = Path(shutil.copytree(folder, tmp_path / "output"))
    shutil.rmtree(unfinished / "rollouts")
    with_training_in(run, unfinished, "failed")
    write_rollouts(
        max(job.resume_points.glob("step-*/rollouts.parquet")), read_rollouts(min(folder.glob("rollouts/*")))
    )
    assert training_rollouts(run).equals(table[:16])
    with pytest.raises(BadInput, match=r"no rollouts of step 3. It has steps 1 to 2.*recovery.checkpoint_minutes"):
        training_rollouts(run, step=3)

    if ":" in estimator:
        file.write_text(USERS_FUNCTIONS.replace("1.25", "2"))
        with pytest.warns(UserWarning, match="ranks has changed since it was trained with"):
            assert training_rollouts(run)["advantage"].isna().all()


def test_each_round_has_its_own_settings_and_a_fork_the_data_and_settings_of_its_origin(tmp_path):
    run = hacked_run(tmp_path, overrides=[UNSCALED, "per_round.1.train.loss.advantage=rloo"])
    assert training_rollouts(run).groupby("round")["advantage"].max().tolist() == [0.5, 1]

    fork = hacked_run(tmp_path, "bbbbbbbb", overrides=["train.loss.advantage_epsilon=0"])
    own, earlier = fork.summary().stages, run.summary().stages
    amend(fork, fork=Fork(run=run.name, round=1), stages=[own[0], *earlier[:6], *own[6:]])
    write_samples(Splits(Path(own[0].path)).file("train"), [Sample(f"s{n}", "Another row") for n in range(2)])
    first = training_rollouts(fork).groupby("round").first()
    assert first["advantage"].tolist() == pytest.approx([0.5, -(0.5**0.5)])
    assert first["prompt"].tolist() == ["What follows item0x?", "Another row"]


@pytest.mark.parametrize("setting", ["train.algorithm=ppo", "train.outside.command='train {model} {data} {output}'"])
def test_ppo_and_outside_trainers_have_no_advantage_for_a_rollout(tmp_path, setting):
    table = training_rollouts(hacked_run(tmp_path, overrides=["train={}", setting]))
    assert table["advantage"].isna().all()
    assert table["reward"].notna().sum() == 24


def test_what_is_gone_or_damaged_is_named_and_later_steps_keep_their_numbers(tmp_path):
    run = hacked_run(tmp_path, overrides=["train.steps=3"])
    train_folder(run, 0).rollouts(3).write_text("damaged")
    with pytest.warns(UserWarning, match="Some rollouts of round 0 are left out"):
        assert set(training_rollouts(run)["step"]) == {4, 5, 6}
    shutil.rmtree(train_folder(run, 0).folder)
    assert set(training_rollouts(run)["step"]) == {4, 5, 6}
    with pytest.raises(BadInput, match="training of round 0 is no longer in the store"):
        training_rollouts(run, step=1)
    with pytest.raises(BadInput, match=r"not trained in round 2. Its rounds are: 0, 1"):
        training_rollouts(run, round=2)
    shutil.rmtree(train_folder(run, 1).folder)
    assert {"step", "completion", "advantage"} < set((table := training_rollouts(run)).columns)
    assert table.empty
