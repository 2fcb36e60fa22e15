"""Curves, trackers, data sets and the registry, without a loop."""

import json
import signal

import psutil
import pytest

from common import config_with
from curves import OFFLINE, in_tensorboard, in_wandb, wandb_exit_status
from filterloop.api.check.preflight import require_runnable
from filterloop.errors import BadInput, RetryableError, StageFailed
from filterloop.records.events import Event, EventLog, reported_steps
from filterloop.records.intake import IntakeReport, Splits
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.tracking import trackers
from filterloop.store.tracking.datasets import dataset_inputs
from filterloop.store.tracking.trackers import Curves, Point, TrackedRun, Tracker, usable_trackers


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_DIR", "TENSORBOARD_LOGGING_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (OFFLINE | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)


def losses(*steps):
    return [Point("train", step, {"loss": step / 2}) for step in steps]


def test_a_step_that_a_later_attempt_took_again_counts_once(tmp_path):
    for job, steps in {"train": [1, 2, 3, 4], "train.2": [3, 4, 5], "train.9": [], "train.10": [4]}.items():
        (folder := tmp_path / "jobs" / job).mkdir(parents=True)
        for step in steps:
            EventLog(folder / "events.jsonl").append(Event(kind="progress", done=step, metrics={job: step}))
    assert reported_steps(tmp_path) == {1: {"train": 1}, 2: {"train": 2}, 3: {"train.2": 3}, 4: {"train.10": 4}}


def test_points_wait_out_an_outage_of_mlflow_and_none_is_sent_twice():
    sent, tries, said = [], [], []

    def log(run, points):
        tries.append(run)
        if len(tries) == 2:
            raise RetryableError("It is away.")
        sent.extend(point.step for point, _ in points)

    curves = Curves("loop", log, [], said.append)
    for step in (1, 2, 3, 1, 2, 3, 4):
        curves.add("loop", losses(step))
    assert (sent, len(tries), len(said)) == ([1], 2, 1)
    curves.close(has_failed=False)
    assert sent == [1, 2, 3, 4]


def test_a_run_that_mlflow_refuses_is_told_once_and_costs_no_other_its_points():
    sent, said = [], []

    def log(run, points):
        if run == "deleted":
            raise StageFailed("It must be in the active state.")
        sent.extend(point.step for point, _ in points)

    curves = Curves("deleted", log, [], said.append)
    for step in (1, 2):
        curves.add("deleted", losses(step))
        curves.add("stage", losses(step))
    assert (sent, len(said)) == ([1, 2], 1)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("none", []),
        ("[]", []),
        ("null", []),
        ("mlflow", []),
        ("wandb", ["wandb"]),
        ("[tensorboard, mlflow]", ["tensorboard"]),
        ("all", ["tensorboard", "wandb"]),
    ],
)
def test_report_to_takes_the_values_of_transformers(value, expected):
    assert usable_trackers(config_with(f"report_to={value}").report_to) == expected


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("report_to=comet_ml", "cannot go to 'comet_ml'"),
        ("report_to=[none, wandb]", "none cannot stand beside"),
        ("train.report_to=wandb", "Did you mean 'report_to'"),
        ("register_as=me/mine", "register_as: a name in the registry"),
    ],
)
def test_a_wrong_value_is_refused(setting, cause):
    with pytest.raises(BadInput, match=cause):
        config_with(setting)


def test_a_missing_package_or_key_is_refused_before_the_start(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    with pytest.raises(BadInput, match="wandb needs WANDB_API_KEY"):
        require_runnable(config_with("report_to=wandb"))
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(BadInput, match="report_to: tensorboard is not installed"):
        require_runnable(config_with("report_to=tensorboard"))
    assert usable_trackers(["all"]) == []


def test_wandb_gets_each_curve_on_its_own_axis_and_stores_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789" * 4)
    tracker = Tracker("wandb", TrackedRun("name", "id", tmp_path, {}), print)
    tracker.add([Point("sft/train", 7, {"loss": 3}), *losses(1, 2)])
    tracker.close(has_failed=True)
    assert in_wandb(tmp_path, "id", "train/loss") == [(1, 0.5), (2, 1)]
    assert in_wandb(tmp_path, "id", "sft/train/loss", "sft/train/global_step") == [(7, 3)]
    assert wandb_exit_status(tmp_path, "id") == 1
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and key.encode() in file.read_bytes()]


def test_a_tracker_that_hangs_is_given_up_and_keeps_what_it_had(tmp_path):
    said, others = [], set(psutil.Process().children())
    tracker = Tracker("tensorboard", TrackedRun("name", "id", tmp_path, {}), said.append)
    tracker.add(losses(1))
    [child] = set(psutil.Process().children()) - others
    child.send_signal(signal.SIGSTOP)
    tracker.timeout_seconds = 0.2
    for step in (2, 3):
        tracker.add(losses(step))
    tracker.close(has_failed=False)
    assert said[0] == f"TensorBoard: {tmp_path}/tensorboard/name"
    [complaint] = said[1:]
    assert complaint.startswith("TensorBoard gets no more of this run: it has not answered for 0.2 s.")
    assert not child.is_running()
    assert in_tensorboard(tmp_path / "tensorboard/name", "train/loss") == [(1, 0.5)]


def test_a_tracker_that_fails_says_why(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "file"))
    said = []
    Tracker("tensorboard", TrackedRun("name", "id", tmp_path, {}), said.append).add(losses(1))
    assert "Not a directory" in said[0]


def test_data_sets_have_their_samples_digest_and_no_login(tmp_path):
    splits, rest = Splits(tmp_path), {"set_aside": [], "warnings": [], "longest_prompt_tokens": 1, "example_prompt": ""}
    IntakeReport(train=8, validation={"validation": 2}, test=0, **rest).write(splits.report_file)
    for split in ("train", "validation"):
        splits.file(split).write_text(split)
    data = config_with("data={train: ['ftp://me@host/a.csv', 'hf://datasets/o/n@v1#train'], validation: 2}").data
    digests = Digests(Home(tmp_path))
    train, validation = (one.dataset for one in dataset_inputs(data, splits, digests))
    assert (train.name, validation.name) == ("a.csv and 1 more (train)", "a.csv and 1 more (validation)")
    assert json.loads(train.source)["all"] == ["ftp://host/a.csv", "hf://datasets/o/n@v1#train"]
    assert digests.file(splits.file("train")).startswith(train.digest)
    assert train.digest != validation.digest
