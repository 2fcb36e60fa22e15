"""One rank of a round's training."""

import signal

from filterloop.records.events import EventLog
from filterloop.records.jobs import JobFolder, TrainJob
from filterloop.training.preemption import Preempted
from filterloop.training.ranks import Ranks
from filterloop.training.trainer import Trainer
from filterloop.workers.reward_models import grader_for


def run(job: TrainJob, folder: JobFolder) -> None:
    ranks = Ranks(job.runtime, folder.rendezvous, job.config.compute.of_stage("train").collective_timeout_minutes)
    try:
        with grader_for(job) as grader:
            Trainer(job, ranks, grader, EventLog(folder.events)).train()
    except Preempted:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
