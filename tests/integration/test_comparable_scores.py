"""Scores are set side by side only where they compare: on the same samples, which the model was not trained on."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from common import USER_CODE, config_with, rows_of, run_worker, shared, timeline_rows, train_job, write_jsonl
from filterloop.curriculum.evaluation import evaluate
from filterloop.curriculum.selection import Verdict
from filterloop.curriculum.warnings import (
    DESTROYED,
    NO_SIGNAL,
    NO_UPDATE,
    destroyed,
    doubt_about_the_best,
    no_update,
    tally_training,
)
from filterloop.data.splits import KnownPrompts, SplitReader, copy_groups, loose_hashes
from filterloop.errors import BadInput
from filterloop.records.checkpoints import Checkpoint, Critic, TrainFolder
from filterloop.records.intake import Splits
from filterloop.records.samples import Sample, read_ids, read_samples
from filterloop.records.stored import write_table
from filterloop.runtime.state import Pool
from filterloop.tasks.select import first_state, next_state, select, with_baseline

COPIES = {
    "spaces": lambda text: text.replace(" ", "  ") + "\n",
    "case": str.upper,
    "system": lambda text: [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}],
}


def questions(count):
    return [f"What is {number} + 1?" for number in range(count)]


def dealt(folder, *overrides, trained_ids=(), forked=None, resized=(), **files):
    paths = {
        name: write_jsonl(folder / f"{name}.jsonl", [{"prompt": one} for one in rows]) for name, rows in files.items()
    }
    settings = ["data.test=null", "data.validation={}", *(f"data.{name}={path}" for name, path in paths.items())]
    reader, splits = SplitReader(config_with(*settings, *overrides).data, lambda sample: None), Splits(folder / "out")
    reader.trained_ids = trained_ids
    reader.forked_splits = forked
    reader.resized_sets = resized
    reader.write(splits)
    return reader, splits


def numbers_in(file):
    return {re.search(r"\d+", sample.messages[-1]["content"])[0] for sample in read_samples(file)}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_hold_out_keeps_copies_of_a_prompt_on_one_side(tmp_path, copy):
    _, splits = dealt(tmp_path, "data.test=40", train=[*questions(100), *map(copy, questions(100))])
    assert len(read_samples(splits.file("test"))) == 40
    assert not numbers_in(splits.file("train")) & numbers_in(splits.file("test"))


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_copies_in_separate_files_are_counted(tmp_path, copy):
    reader, _ = dealt(tmp_path, train=questions(30), test=list(map(copy, questions(40)[20:])))
    assert reader.warnings == ["10 prompts are in both train and test, so test scores will flatter."]
    assert Sample("copy", copy(questions(1)[0])) in KnownPrompts([Sample("first", questions(1)[0])])


def test_tasks_that_differ_only_in_their_system_message_or_between_numbers_are_no_copies():
    passages = [[{"role": "system", "content": f"Text {n}"}, {"role": "user", "content": "Sum up."}] for n in range(20)]
    samples = [Sample("id", prompt) for prompt in (*passages, "Sort 1 23", "Sort 12 3")]
    assert len(set(copy_groups(np.array(list(map(loose_hashes, samples)))))) == 22
    assert samples[19] not in KnownPrompts(samples[:19])


def test_gsm8k_has_no_copies():
    files = (shared(f"data/gsm8k/{name}.jsonl") for name in ("train", "test"))
    texts = [json.loads(line)["question"] for file in files for line in file.read_text().splitlines()]
    assert len(set(copy_groups(np.array([loose_hashes(Sample("id", text)) for text in texts])))) == len(set(texts))


def test_trained_rows_and_their_copies_are_never_held_out(tmp_path):
    _, splits = dealt(tmp_path, train=questions(10))
    trained, rows = set(read_ids(splits.file("train"))), [*questions(14), *map(str.upper, questions(10))]
    _, splits = dealt(tmp_path, "data.validation=4", train=rows, trained_ids=trained)
    assert numbers_in(splits.file("validation")) == {"10", "11", "12", "13"}
    with pytest.raises(BadInput, match="holds out 5 samples, but the rounds that are kept have trained on all but 4"):
        dealt(tmp_path, "data.validation=5", train=rows, trained_ids=trained)


@pytest.mark.parametrize(("size", "growth"), [(20, 1), (0.05, 3)])
def test_a_fork_with_more_rows_keeps_each_held_out_sample_in_its_set(tmp_path, size, growth):
    def held_out(splits):
        rows = (row for split in ("test", "validation") for row in rows_of(splits.file(split)))
        return {row["id"]: row["set"] for row in rows}

    settings = f"data.test={size}", f"data.validation={{near: {size}, far: {size}}}"
    texts = questions(1200)
    _, first = dealt(tmp_path, *settings, train=texts[800:])
    before = held_out(first)
    after = held_out(dealt(tmp_path, *settings, train=texts, forked=first)[1])
    assert (len(before), len(after)) == (60, 60 * growth)
    assert before.items() <= after.items()
    assert not before.items() <= held_out(dealt(tmp_path, *settings, train=texts)[1]).items(), "as without a fork"


def test_new_copies_of_held_out_prompts_displace_no_sample_from_a_forks_set(tmp_path):
    _, first = dealt(tmp_path, "data.test=20", train=questions(100))
    before = numbers_in(first.file("test"))
    rows = [*questions(200), *map(str.upper, questions(100))]
    _, fork = dealt(tmp_path, "data.test=20", train=rows, forked=first)
    assert (numbers_in(fork.file("test")), len(read_ids(fork.file("test")))) == (before, 40)
    held_out = read_ids(fork.file("test"))
    assert read_ids(dealt(tmp_path, "data.test=20", train=rows, forked=fork)[1].file("test")) == held_out


@pytest.mark.parametrize("size", ["auto", "0.1"])
def test_a_fork_with_fewer_rows_trains_on_none_that_was_held_out(tmp_path, size):
    _, first = dealt(tmp_path, f"data.validation={size}", train=questions(205))
    held_out, trained = (read_samples(first.file(split)) for split in ("validation", "train"))
    rows = [sample.messages[-1]["content"] for sample in [*held_out, *trained[:100]]]
    _, fork = dealt(tmp_path, f"data.validation={size}", train=rows, forked=first)
    assert set(read_ids(fork.file("validation"))) == {sample.id for sample in held_out}


def test_a_fork_shrinks_a_set_that_it_gives_a_smaller_size(tmp_path):
    _, first = dealt(tmp_path, "data.test=20", train=questions(100))
    before = set(read_ids(first.file("test")))
    _, fork = dealt(tmp_path, "data.test=5", train=questions(100), forked=first, resized=["test/test"])
    assert len(before.intersection(after := read_ids(fork.file("test")))) == len(after) == 5


def test_a_test_file_with_the_training_files_ids_moves_no_sample_of_a_fork(tmp_path):
    files = {
        name: write_jsonl(tmp_path / f"{name}.jsonl", [{"id": n, "prompt": f"{name} {n}?"} for n in range(count)])
        for name, count in (("train", 100), ("test", 50))
    }
    settings = "data.validation=20", *(f"data.{name}={file}" for name, file in files.items())
    _, first = dealt(tmp_path, *settings)
    before = read_ids(first.file("validation"))
    assert read_ids(dealt(tmp_path, *settings, forked=first)[1].file("validation")) == before


@pytest.mark.parametrize(
    ("start", "candidate", "is_best"),
    [([1, 1, 0, 0], [1, 0, None, None], False), ([None, 1, 1, 0.5], [0, 1, 1, 0.75], True)],
    ids=["only-hard-samples-ungraded", "better-where-both-are-graded"],
)
def test_checkpoints_are_compared_on_the_samples_graded_in_both(tmp_path, start, candidate, is_best):
    def validation(name, scores):
        rows = {"sample_id": list("abcd"), "set": ["validation"] * 4, "source": pa.nulls(4, pa.string())}
        write_table(tmp_path / name, pa.table(rows | {"score": pa.array(scores, pa.float64())}))
        return evaluate(tmp_path / name).model_copy(update={"rollouts": tmp_path / name})

    quiet, pool = SimpleNamespace(weights=str, say=print, log_metrics=print), Pool(tmp_path, 99, {})
    run = SimpleNamespace(config=config_with(), round=0, digests=quiet, display=quiet, tracking=quiet)
    before = first_state(run, SimpleNamespace(start=Checkpoint(model=tmp_path)), pool)
    before = with_baseline(before, validation("start", start))
    own = validation("candidate", candidate)
    assert (own.score >= before.standing.best) != is_best, "the plain means say the opposite"
    stage = select.describe(run, before, new := Checkpoint(model=tmp_path / "new"), own)
    stage.compute(SimpleNamespace(output=tmp_path, mlflow_run=""))
    assert Verdict.read(tmp_path / "verdict.json").is_best == is_best
    after = next_state(run, before, stage.read(tmp_path), new, own, pool)
    assert after.validations["best"].name == ("candidate" if is_best else "start")


@pytest.mark.parametrize(("rate", "is_destroyed"), [(1e3, True), (1, True), (3e-3, False)])
def test_training_measures_whether_it_has_destroyed_the_model(tiny_model, tmp_path, launcher, rate, is_destroyed):
    job = train_job(tmp_path, tiny_model, f"train={{steps: 1, learning_rate: {rate}}}")
    run_worker(job, tmp_path, launcher=launcher)
    assert bool(destroyed(0, TrainFolder(job.output).report.loss_over_guessing, job.config)) == is_destroyed
    assert TrainFolder(job.output).report.has_updated


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (["prompt.max_completion_tokens=2", "train.loss.mask_truncated=true"], f"{NO_UPDATE}: no step"),
        ([f"reward={USER_CODE}/rewards.py:always_half", "train.algorithm=ppo"], NO_SIGNAL),
    ],
    ids=["all-masked", "ppo"],
)
def test_training_that_could_learn_nothing_says_so(tiny_model, tmp_path, launcher, settings, warning):
    job = train_job(tmp_path, tiny_model, f"reward={USER_CODE}/rewards.py:varied", "train.steps=1", *settings)
    job = job.model_copy(
        update={"checkpoint": Checkpoint(model=tiny_model, critic=Critic(model=tiny_model, is_language_model=True))}
    )
    run_worker(job, tmp_path, launcher=launcher)
    trained = TrainFolder(job.output)
    tally = tally_training(trained, job.config.train, 8, 0)[0]
    assert no_update(tally, job.config, has_updated=trained.report.has_updated).startswith(warning)


@pytest.mark.parametrize(
    ("scores", "is_doubted"), [([0], True), ([0.2], True), ([0, 0], True), ([None, None], True), ([0, 0.5], False)]
)
def test_a_destroyed_model_that_wins_on_validation_is_doubted_until_it_recovers(scores, is_doubted):
    rounds = [
        SimpleNamespace(round=number, accepted=True, validation=score, warnings=[] if number else [DESTROYED])
        for number, score in enumerate(scores)
    ]
    assert bool(doubt_about_the_best(rounds, len(scores) - 1, scores[-1])) == is_doubted


@pytest.mark.slow
@pytest.mark.loop
@pytest.mark.parametrize(
    ("setting", "warning", "doubt"),
    [
        ("train.learning_rate=1e3", "Training has destroyed the model", "which training has probably destroyed"),
        (f"reward={USER_CODE}/rewards.py:always_half", "No update was made", "which has learnt nothing"),
    ],
)
def test_a_run_says_when_its_best_model_is_worthless(warm_shell, tmp_path, setting, warning, doubt):
    plain = ["rounds=1", "train.steps=1", "data.validation={}", "test.enabled=false", "filter.policy=none"]
    summary = warm_shell.run("smoke", setting, *plain).json
    printed = warm_shell("status", summary["run"]).stdout
    assert summary["best"]["doubt"] == doubt
    warm_shell("report", "--out", tmp_path / "report.html")
    assert f"It is that of round 0, {doubt}." in (tmp_path / "report.html").read_text()
    assert f"Warning: {warning}" in printed
    assert f"Best model (round 0, {doubt})" in printed
    assert doubt in warm_shell("export", "--only=model", "--out", tmp_path).stdout
    assert ("tokens per second" in printed) == (warning != "No update was made")


@pytest.mark.slow
@pytest.mark.loop
def test_a_fork_with_more_rows_trains_on_them_and_validates_on_none_that_it_trained_on(warm_shell, tmp_path):
    rows = list(timeline_rows(32, "train"))
    old, new = write_jsonl(tmp_path / "old.jsonl", rows[:20]), write_jsonl(tmp_path / "new.jsonl", rows[20:])
    settings = [f"data={{train: {old}, validation: 4, test: null}}", "rounds=1", "filter.policy=none"]
    first = warm_shell.run("smoke", *settings)
    # The larger hold-out needs more samples, and the old rows that it would take next have been trained on.
    changes = ["--from-round", 1, "--set=rounds=2", f"--set=data.train=[{old}, {new}]", "--set=data.validation=8"]
    fork = warm_shell("resume", first.json["run"], *changes, "--json")
    trained = [{row["sample_id"] for row in rows_of(next(fork.folder(n, "train").glob("rollouts/*")))} for n in (0, 1)]
    splits = Splits(fork.folder(None, "intake"))
    assert not set(read_ids(splits.file("validation"))) & (trained[0] | trained[1])
    assert (len(trained[0]), len(trained[1])) == (16, 24)
    table = warm_shell("status", fork.json["run"]).stdout
    rescored = {one["round"]: one["validation"] for one in fork.json["rescorings"]}
    assert re.search(rf"0, scored again +{rescored[0]:.3f}", table)
    assert "best" not in table.partition("scored again")[0]
    assert warm_shell("resume", fork.json["run"], "--json").stages("computed") == []


@pytest.mark.slow
@pytest.mark.loop
def test_a_fork_that_only_adds_rows_keeps_its_held_out_samples_and_so_its_scores(warm_shell, tmp_path):
    rows = list(timeline_rows(40, "train"))
    old, new = write_jsonl(tmp_path / "old.jsonl", rows[:20]), write_jsonl(tmp_path / "new.jsonl", rows[20:])
    first = warm_shell.run("smoke", f"data={{train: {old}, validation: 4, test: 4}}", "rounds=1", "filter.policy=none")
    changes = ["--from-round", 1, "--set=rounds=2", f"--set=data.train=[{new}, {old}]"]
    fork = warm_shell("resume", first.json["run"], *changes, "--json")
    assert "20 training samples are new" in fork.stderr
    assert (fork.json["rescorings"], fork.json["test"]["start"]) == ([], first.json["test"]["start"])
    assert warm_shell("diff", first.json["run"], fork.json["run"], "--json").json["test_difference"]

    smaller = warm_shell("resume", first.json["run"], *changes, "--set=data.test=2", "--json")
    before, after = (Splits(run.folder(None, "intake")) for run in (first, smaller))
    assert set(read_ids(after.file("test"))) < set(read_ids(before.file("test")))
    assert set(read_ids(after.file("validation"))) == set(read_ids(before.file("validation")))
