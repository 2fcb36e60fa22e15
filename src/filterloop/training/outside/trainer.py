"""One process of a round's training by an outside trainer. The main rank prepares its inputs and takes its result."""

import os
import shlex
import sys
from pathlib import Path
from urllib.parse import urlsplit

from filterloop.config.outside import filled
from filterloop.data.prompts.codec import PromptCodec
from filterloop.errors import StageFailed
from filterloop.models.loading import load_merged, save_model
from filterloop.privacy import free_port
from filterloop.reads.trainer import prepare_recording
from filterloop.records.checkpoints import Checkpoint, TrainFolder, TrainReport
from filterloop.records.events import EventLog
from filterloop.records.jobs import JobFolder, OutsideJob, Runtime
from filterloop.records.outside import JOB_VARIABLE, OutsideFolder
from filterloop.records.rollouts import write_training_rollouts
from filterloop.rewards.grades import require_enough_grades
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.outside.handover import plain_model, run_command, trl_file
from filterloop.training.outside.result import examine, find_result, holds_models, load_result, probes
from filterloop.training.preemption import ending_by_the_signal

# The devices are the trainer's alone.
_ON_THE_HOST = Runtime(device="cpu", dtype="float32", engine="transformers")


def run(job: OutsideJob, folder: JobFolder) -> None:
    ranks, outside = Ranks(_ON_THE_HOST, folder.rendezvous), OutsideFolder(job.folder)
    codec = PromptCodec.for_job(job)
    [(words, variables)] = ranks.all_gather([_prepare(job, codec)] if ranks.is_main else [])
    if words:
        print(f"$ {shlex.join(words)}", flush=True)
        directory = Path(job.config.train.outside.folder or ".")
        variables |= {JOB_VARIABLE: str(folder.job)} | prepare_recording(words, directory)
        with ending_by_the_signal():
            run_command(words, directory, variables, outside.output)
        ranks.barrier()
    if ranks.is_main:
        if holds_models(outside.output):
            outside.finished_mark.touch()
        _take_result(job, codec, EventLog(folder.events))


def _prepare(job: OutsideJob, codec: PromptCodec) -> tuple[list[str], dict[str, str]]:
    """Return the command and its variables. Both are empty if an earlier attempt has finished the command."""
    outside = OutsideFolder(job.folder)
    if outside.finished_mark.exists():
        return [], {}
    outside.output.mkdir(parents=True, exist_ok=True)
    outside.begin_attempt()
    paths = {"model": plain_model(job, codec), "data": job.data or trl_file(job, codec), "output": outside.output}
    words = filled(job.config.train.outside.command or [], job.values | paths | {"python": sys.executable})
    return words, _meeting_place() if "WORLD_SIZE" in os.environ else {}


def _meeting_place() -> dict[str, str]:
    host = urlsplit(os.environ.get("FILTERLOOP_RENDEZVOUS", "")).hostname
    return {"MASTER_ADDR": host or "127.0.0.1", "MASTER_PORT": str(free_port())}


def _take_result(job: OutsideJob, codec: PromptCodec, events: EventLog) -> None:
    outside, output = OutsideFolder(job.folder), TrainFolder(job.output)
    rollouts = outside.rollouts()
    try:
        require_enough_grades((rollout.error for rollout in rollouts), job.config.grading)
        found = find_result(outside.output, job.config.train.outside.result)
        model = load_result(job, found, plain_model(job, codec))
    except StageFailed as failure:
        if not outside.finished_mark.exists():
            raise
        again = f"`filterloop resume --rerun train:{job.values['round']}` trains again"
        raise StageFailed(f"{failure} Its output is kept in {outside.output}; {again}.") from None
    if found != outside.output:
        events.notice(f"The outside trainer's model is taken from {found.relative_to(outside.output)}.")
    steps = rollouts[-1].step + 1 if rollouts else job.values["steps"]
    save_model(model, codec, output.weights(steps))
    write_training_rollouts(output.rollouts(steps), rollouts)
    texts, dtype = probes(job, codec, rollouts), str(model.dtype).removeprefix("torch.")
    after = examine(model, texts, len(codec.tokenizer))
    del model  # the host need not have room for both
    before = examine(load_merged(job, Checkpoint(model=plain_model(job, codec)), dtype), texts, len(codec.tokenizer))
    first_loss, last_loss = before.loss_over_guessing, after.loss_over_guessing
    TrainReport(
        steps=steps,
        saved_steps=[steps],
        skipped_groups=0,
        shared_prompt=False,
        loss_over_guessing=None if first_loss is None or last_loss is None else (first_loss, last_loss),
        has_updated=before.checksums != after.checksums,
    ).write(output.report_file)
