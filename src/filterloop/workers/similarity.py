"""Notes what the training samples have in common. It is a worker because a user's embedding may load a model."""

from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.records.jobs import JobFolder, SimilarityJob
from filterloop.records.samples import read_samples


def run(job: SimilarityJob, folder: JobFolder) -> None:
    Similarity.of(read_samples(job.samples), job.settings).write(job.output)
