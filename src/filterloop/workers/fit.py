"""One rank of SFT, or of the training of a reward model."""

from filterloop.records.events import EventLog
from filterloop.records.jobs import FitJob, JobFolder
from filterloop.training.offline.fitting import fit
from filterloop.training.preemption import ending_by_the_signal
from filterloop.training.ranks import Ranks


def run(job: FitJob, folder: JobFolder) -> None:
    ranks = Ranks.of(job, folder)
    with ending_by_the_signal():
        fit(job, ranks, EventLog(folder.events))
