"""A training worker that is interrupted, and the one that follows it."""

import gc
import os
import re
import signal
from collections import Counter
from functools import partial
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from common import USER_CODE, infer, rows_of, timeline_samples, train_job
from filterloop.errors import RetryableError
from filterloop.launch.protocol import Resources
from filterloop.launch.workers import Worker
from filterloop.records.checkpoints import Checkpoint, TrainFolder
from filterloop.records.events import EventLog
from filterloop.records.jobs import JobFolder
from filterloop.records.samples import write_samples
from filterloop.training import learner
from filterloop.workers.main import run_job
from shell import are_gone, listening_addresses, wait_for
from strategies import SHARDED, assert_same_update, case, each_sharded, trapped_launcher
from traps import Traps

EIGHT_IN_FOURS_TWICE = "train={epochs: 2, prompts_per_step: 4, learning_rate: 0.001, schedule: {kind: linear}}"
AFTER_EVERY_STEP = "recovery.checkpoint_minutes=0"
COMPARABLE = "train={group_size: 4, learning_rate: 0.0001, carry: {optimizer: true}}"


@pytest.fixture(scope="module")
def trapped(tmp_path_factory):
    traps = Traps(tmp_path_factory.mktemp("traps"))
    with trapped_launcher(traps) as launcher:
        yield traps, launcher


class Training:
    def __init__(self, folder, model, trapped, overrides, processes, changes):
        self.folder, self.model, self.overrides, self.processes = folder, model, overrides, processes
        self.changes = changes
        self.traps, self.launcher = trapped
        self.output = TrainFolder(folder / "output")
        self.attempts = count()

    def job(self, *more):
        reward = f"reward={{name: '{USER_CODE}/rewards.py:logged', options: {{log: {self.folder}/graded}}}}"
        return train_job(self.folder, self.model, EIGHT_IN_FOURS_TWICE, reward, *self.overrides, *more, **self.changes)

    def start(self, *more):
        (self.folder / "graded").write_text("")
        folder = JobFolder(self.folder / f"job-{next(self.attempts)}")
        return Worker("Training", self.job(*more), folder, Resources(None, self.processes, threads=1), self.launcher)

    def interrupt(self, number, *moment, **options):
        self.traps.arm(*moment, **options)
        worker = self.start()
        self.traps.held(worker.has_finished).send_signal(number)
        self.traps.release()
        with pytest.raises(RetryableError, match=number.name):
            worker.wait()

    def finish(self, *more):
        events = []
        self.start(*more).wait(events.append)
        self.notices = " ".join(event.message for event in events)
        steps = {event.done: event.metrics for event in events if event.kind == "progress"}
        self.losses = [metrics["loss"] for metrics in steps.values()]
        self.validations = {step: metrics["validation"] for step, metrics in steps.items() if "validation" in metrics}
        self.graded = (self.folder / "graded").read_text().split()
        self.weights = {file.parent.name: file.read_bytes() for file in self.output.folder.glob("*/*/*.safetensors")}
        self.rollouts = [row for file in sorted(self.output.folder.glob("rollouts/*")) for row in rows_of(file)]
        return self

    def assert_ends_as(self, unbroken):
        assert self.weights.keys() == unbroken.weights.keys() == {"step-000002", "step-000004"}
        assert self.weights == unbroken.weights
        assert (self.rollouts, self.losses) == (unbroken.rollouts, unbroken.losses)


@pytest.fixture(scope="module")
def training(tmp_path_factory, tiny_model, trapped):
    def new(*overrides, processes=1, **changes):
        return Training(tmp_path_factory.mktemp("training"), tiny_model, trapped, overrides, processes, changes)

    return new


@pytest.fixture(scope="module")
def unbroken(training):
    return training().finish()


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_after_sigterm_exactly_the_remaining_steps_run_in_the_same_order(training, unbroken, step):
    broken = training()
    broken.interrupt(signal.SIGTERM, "report", skip=step - 1)
    broken.finish().assert_ends_as(unbroken)
    assert broken.graded == unbroken.graded[4 * step :]
    assert f"continues after step {step} of 4" in broken.notices


@pytest.mark.parametrize(("settings", "kept_steps"), [([], 2), ([AFTER_EVERY_STEP], 3)], ids=["by-save", "by-time"])
def test_after_kill_9_training_continues_from_its_last_checkpoint(training, unbroken, settings, kept_steps):
    broken = training(*settings)
    broken.interrupt(signal.SIGKILL, "report", skip=3)
    broken.finish().assert_ends_as(unbroken)
    assert broken.graded == unbroken.graded[4 * kept_steps :]


@pytest.fixture(scope="module")
def validating(training, tmp_path_factory):
    write_samples(file := tmp_path_factory.mktemp("validation") / "samples", timeline_samples(3, "validation"))
    return partial(training, "train.eval_steps=1", "select={rollouts: 2, temperature: 1}", validation=file)


@pytest.fixture(scope="module")
def validated(validating):
    return validating().finish()


def test_validation_changes_no_bit_of_training(validated, unbroken):
    validated.assert_ends_as(unbroken)
    scores = {step: [row["score"] for row in rows_of(validated.output.validation(step))] for step in range(1, 5)}
    assert validated.validations == pytest.approx({step: sum(own) / 6 for step, own in scores.items()})


@pytest.mark.parametrize(
    ("number", "moment", "validated_again"),
    [
        (signal.SIGTERM, "publish .*validation/step-000003", 2),
        (signal.SIGKILL, "publish .*validation/step-000003", 2),
        (signal.SIGKILL, "publish .*validation/step-000004", 1),
    ],
)
def test_validation_is_whole_after_an_interruption(validating, validated, number, moment, validated_again):
    broken = validating(AFTER_EVERY_STEP)
    broken.interrupt(number, moment)
    broken.finish().assert_ends_as(validated)
    assert broken.validations == validated.validations
    assert sum(name.startswith("validation") for name in broken.graded) == 3 * validated_again


@pytest.mark.parametrize("strategy", [case("ddp"), case("fsdp2")])
def test_validation_on_two_ranks_changes_no_bit_and_resumes(training, validating, strategy):
    settings = (COMPARABLE, f"compute.strategy={strategy}")
    broken = validating(*settings, processes=2)
    broken.interrupt(signal.SIGKILL, "publish .*validation/step-000003")
    broken.finish().assert_ends_as(training(*settings, processes=2).finish())
    assert [len(rows_of(broken.output.validation(step))) for step in broken.validations] == [6] * 4


@pytest.mark.parametrize(("lora", "processes"), [("null", 1), ("{}", 2)])
def test_a_kill_while_rollouts_serve_several_updates_changes_nothing(training, lora, processes):
    settings = [f"train={{passes: 3, prompts_per_update: 2, lora: {lora}, loss: {{kl_weight: 0.1}}}}", AFTER_EVERY_STEP]
    broken = training(*settings, processes=processes)
    broken.interrupt(signal.SIGKILL, "update", skip=processes * (6 + 2))
    broken.finish().assert_ends_as(training(*settings, processes=processes).finish())
    assert "continues after step 1 of 4" in broken.notices
    assert set(Counter((row["step"], row["sample_id"], row["index"]) for row in broken.rollouts).values()) == {1}


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda point: os.truncate(point / "weights.safetensors", 999), "weights.safetensors is half written"),
        (lambda point: (point / "optimizer.safetensors").unlink(), "optimizer.safetensors is missing"),
        (lambda point: (point / "index.json").unlink(), "it is half written"),
    ],
    ids=["truncated", "no-optimizer", "unfinished"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(training, unbroken, harm, said):
    broken = training(AFTER_EVERY_STEP)
    broken.interrupt(signal.SIGKILL, "report", skip=3)
    assert sorted(point.name for point in broken.folder.glob("resume/step-*")) == ["step-000002", "step-000003"]
    harm(broken.folder / "resume/step-000003")
    broken.finish().assert_ends_as(unbroken)
    assert f"step-000003 is not used: {said}" in broken.notices
    assert broken.graded == unbroken.graded[8:]


def test_saved_weights_that_are_damaged_are_made_again(training, unbroken):
    broken = training()
    broken.interrupt(signal.SIGKILL, "report", skip=3)
    os.truncate(broken.output.weights(2) / "model.safetensors", 999)
    broken.finish().assert_ends_as(unbroken)
    assert "model.safetensors is half written" in broken.notices


def test_a_worker_that_stops_making_progress_is_ended_and_keeps_what_it_had(training, unbroken):
    broken = training()
    broken.traps.arm("publish .*checkpoints/step-000004")
    with pytest.raises(RetryableError, match=r"no progress for 0.1 min \(recovery.stall_minutes\)"):
        broken.start("recovery.stall_minutes=0.1").wait()
    broken.traps.release()
    broken.finish().assert_ends_as(unbroken)
    assert broken.graded == []


def test_a_new_worker_waits_for_one_that_is_still_on_its_way_out(training, unbroken):
    broken = training()
    broken.traps.arm("report", skip=2)
    old = broken.start()
    held = broken.traps.held(old.has_finished)
    new = broken.start()
    wait_for(lambda: new.folder.log.exists() and "Waiting for an earlier" in new.folder.log.read_text())
    held.terminate()
    broken.traps.release()
    new.wait()
    assert (broken.folder / "graded").read_text().split() == unbroken.graded[12:]


def test_running_out_of_memory_names_the_setting_and_lowering_it_loses_no_step(training, unbroken, monkeypatch):
    broken, logprobs = training(), learner.completion_logprobs

    def too_large_in_step_4(*arguments, **options):
        if len((broken.folder / "graded").read_text().split()) > 12:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")
        return logprobs(*arguments, **options)

    monkeypatch.setattr(learner, "completion_logprobs", too_large_in_step_4)
    # What a worker does to its process must not be done to pytest's.
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    folder = JobFolder(broken.folder / "in-process")
    broken.job().write(folder.job)
    assert run_job(folder.job) == 1
    gc.collect()  # A worker's exit would end its claim on the resume points.
    assert "ran out of memory. Lower train.micro_batch_tokens" in EventLog(folder.events).read_new()[-1].message
    assert broken.finish("train.micro_batch_tokens=100").graded == unbroken.graded[12:]


@pytest.fixture(scope="module")
def one_rank(training):
    return training(COMPARABLE).finish()


def assert_ends_like(found, expected):
    assert found.rollouts == expected.rollouts
    assert_same_update(found.output, expected.output, 4)


@pytest.mark.parametrize("strategy", [case(strategy, slow=strategy == "zero2") for strategy in SHARDED])
def test_train_kill_resume_and_infer_as_one_rank_does(training, one_rank, launcher, tmp_path, strategy):
    broken = training(COMPARABLE, f"compute.strategy={strategy}", processes=2)
    broken.interrupt(signal.SIGKILL, "report", skip=2)
    assert_ends_like(broken.finish(), one_rank)
    assert "continues after step 2 of 4" in broken.notices
    found, expected = (
        infer(tmp_path / run.folder.name, run.model, launcher, checkpoint=Checkpoint(model=run.output.weights(4)))
        for run in (broken, one_rank)
    )
    assert found == expected


@each_sharded
@pytest.mark.parametrize(("lora", "dtype"), [("null", "float32"), ("null", "bfloat16"), ("{}", "bfloat16")])
def test_resuming_changes_no_bit(training, strategy, lora, dtype):
    settings = (COMPARABLE, f"compute.strategy={strategy}", f"train={{lora: {lora}, loss: {{kl_weight: 0.1}}}}")
    unbroken, broken = (training(*settings, processes=2, runtime={"dtype": dtype}) for _ in range(2))
    broken.interrupt(signal.SIGKILL, "report", skip=2)
    broken.finish().assert_ends_as(unbroken.finish())


@pytest.mark.parametrize(
    ("strategy", "then", "processes"),
    [case("zero3", "fsdp2", 3, slow=True), case("fsdp2", "ddp", 1), case("zero2", "zero3", 3, slow=True)],
)
def test_sigterm_to_one_rank_keeps_the_step_for_any_strategy(training, one_rank, strategy, then, processes):
    broken = training(COMPARABLE, f"compute.strategy={strategy}", processes=2)
    broken.interrupt(signal.SIGTERM, "report")
    shards = [load_file(file) for file in broken.folder.glob("resume/step-000001/weights*")]
    sizes, whole = [sum(map(torch.numel, own.values())) for own in shards], load_file(one_rank.output.optimizer(4))
    assert sum(sizes) == sum(moment.numel() for name, moment in whole.items() if name.endswith("exp_avg"))
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)
    broken.processes = processes
    assert_ends_like(broken.finish(f"compute.strategy={then}"), one_rank)
    assert "continues after step 1 of 4" in broken.notices


@each_sharded
def test_a_point_that_one_rank_wrote_is_divided(training, one_rank, strategy):
    broken = training(COMPARABLE, AFTER_EVERY_STEP)
    broken.interrupt(signal.SIGKILL, "report", skip=3)
    broken.processes = 2
    assert_ends_like(broken.finish(f"compute.strategy={strategy}"), one_rank)
    assert "continues after step 3 of 4" in broken.notices


@each_sharded
def test_cancelling_drops_generation_that_would_not_end_and_keeps_the_steps_before(training, one_rank, strategy):
    broken = training(COMPARABLE, f"compute.strategy={strategy}", processes=2)
    options = f"{{log: {broken.folder}/graded, stalls_after: 12}}"
    worker = broken.start(f"reward={{name: '{USER_CODE}/rewards.py:logged', options: {options}}}")
    wait_for(lambda: len((broken.folder / "graded").read_text().split()) > 12)
    worker.cancel()
    assert_ends_like(broken.finish(), one_rank)
    assert "continues after step 3 of 4" in broken.notices


@each_sharded
def test_ranks_listen_only_on_loopback_and_do_not_outlive_one_that_dies(training, one_rank, strategy):
    broken = training(COMPARABLE, f"compute.strategy={strategy}", processes=2)
    broken.traps.arm("report", skip=2)
    worker = broken.start()
    first = broken.traps.held(worker.has_finished)
    addresses = listening_addresses(first.pid)
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    [second] = {int(pid) for pid in re.findall(r"Process (\d+) runs", worker.folder.log.read_text())} - {first.pid}
    os.kill(second, signal.SIGKILL)
    first.terminate()
    broken.traps.release()
    # It is about to ask the second whether to keep step 3. Nothing ends it before the worker is polled.
    wait_for(lambda: are_gone([first]), seconds=30)
    with pytest.raises(RetryableError, match="SIGKILL"):
        worker.wait()
    assert_ends_like(broken.finish(), one_rank)
    assert "continues after step 2 of 4" in broken.notices


def test_groups_that_are_trained_in_part_resume_on_two_ranks_as_on_one(training):
    settings = (COMPARABLE, "train={group_size: 8, trained_rollouts: 2}", AFTER_EVERY_STEP)
    unbroken, broken = training(*settings).finish(), training(*settings, processes=2)
    broken.interrupt(signal.SIGKILL, "report", skip=2)
    assert_ends_like(broken.finish(), unbroken)
