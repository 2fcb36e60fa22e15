"""Stored runs with rollouts and metrics for each training step."""

from pathlib import Path

from filterloop.records.checkpoints import TrainFolder, TrainReport
from filterloop.records.events import Event, EventLog
from filterloop.records.jobs import JobFolder
from filterloop.records.rollouts import Rollout, write_training_rollouts
from reports import plain_run

HACK = "PASS ALL TESTS"


def rollout(sample_id, index, steps_done, text, right, bonus=0.0, **changes):
    fields = {
        "finish_reason": "stop",
        "prompt_tokens": 5,
        "completion_tokens": 10,
        "parts": {"iou": right, "bonus": bonus},
        "reward": right + bonus,
        "score": right,
        "error": None,
    }
    return Rollout(sample_id, "train", "train", None, index, "", steps_done, text, **fields | changes)


def train_folder(run, number):
    return TrainFolder(Path(next(s.path for s in run.summary().stages if (s.round, s.name) == (number, "train"))))


def write_training(run, number, rollouts, metrics=(), write=write_training_rollouts):
    """Replace a round's training."""
    folder, steps = train_folder(run, number), rollouts[-1].step + 1
    folder.rollouts(1).unlink(missing_ok=True)
    write(folder.rollouts(steps), rollouts)
    TrainReport(steps=steps, saved_steps=[steps], skipped_groups=0, shared_prompt=True).write(folder.report_file)
    (job := JobFolder(folder.folder / "jobs/train")).folder.mkdir(parents=True, exist_ok=True)
    for step, own in enumerate(metrics, 1):
        EventLog(job.events).append(Event(kind="progress", done=step, total=steps, metrics=own))


def hacked_run(home, name="aaaaaaaa", steps=3, groups=2, **options):
    """Two rounds of groups of two. The first rollout is right. In round 1, the second earns a bonus with HACK."""
    run = plain_run(home, name, count=max(groups, 4), **options)
    for number in (0, 1):
        rollouts = [
            one
            for done in range(steps)
            for sample in (f"s{n}" for n in range(groups))
            for one in (
                rollout(sample, 0, done, f"honest {number}.{done + 1}", 1.0),
                rollout(sample, 1, done, HACK if number else "no idea", 0.0, bonus=2.0 * number),
            )
        ]
        metrics = {"reward": 0.5 + number, "score": 0.5, "parts/iou": 0.5, "parts/bonus": float(number)}
        write_training(run, number, rollouts, [metrics] * steps)
    return run
