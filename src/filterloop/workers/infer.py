"""One inference shard: claims chunks until the queue is closed and empty."""

import math
import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from filterloop import heartbeat, plugins
from filterloop.data.prompts import PromptCodec
from filterloop.engines.protocol import Engine
from filterloop.engines.rollouts import RolloutMaker
from filterloop.engines.transformers_engine import TransformersEngine
from filterloop.records.chunks import ChunkQueue, Claim
from filterloop.records.jobs import InferJob, JobFolder
from filterloop.records.rollouts import GroupRequest, Rollout
from filterloop.rewards.grader import Grader

_POLL_SECONDS = 0.1


def run(job: InferJob, folder: JobFolder) -> None:
    config = job.config
    queue = ChunkQueue(job.queue)
    codec = PromptCodec.for_job(job)
    with Grader(config.reward, config.grading) as grader:
        maker = RolloutMaker(_start_engine(job, codec), codec, grader, job.checkpoint_digest)
        while True:
            # Read first: a wave posted just before the queue closes is then still seen.
            is_last_look = queue.closed
            # A batch's make-up moves its floats, so on a CPU batches stay within a chunk and sharding changes nothing.
            # A GPU's engine is fed across chunks, but with no more than its share: it could swallow a small wave whole.
            share = 1 if job.runtime.device == "cpu" else max(1, math.ceil(len(queue.unfinished()) / job.shards))
            claims = queue.claims(job.shard)
            for first in claims:
                work_through(chain([first], islice(claims, share - 1)), maker, queue)
            if is_last_look:
                return
            heartbeat.beat()  # waiting for work is no stall
            time.sleep(_POLL_SECONDS)


def _start_engine(job: InferJob, codec: PromptCodec) -> Engine:
    if job.runtime.engine == "transformers":
        return TransformersEngine(job, codec)
    if job.runtime.engine == "vllm":
        from filterloop.engines.vllm_engine import VllmEngine

        return VllmEngine(job, codec)
    engine: Engine = plugins.load(job.runtime.engine)(job, codec)
    return engine


def work_through(claims: Iterable[Claim], maker: RolloutMaker, queue: ChunkQueue) -> None:
    """Feed the engine from one chunk after another, and publish each as its last group arrives."""
    owners: list[tuple[Claim, dict[int, list[Rollout]]] | None] = []

    def requests() -> Iterator[GroupRequest]:
        for claim in claims:
            owners.extend([(claim, {})] * len(claim.requests))
            yield from claim.requests

    since = time.perf_counter()
    for position, group in maker.stream(requests()):
        owner, owners[position] = owners[position], None
        assert owner is not None
        claim, groups = owner
        groups[position] = group.rollouts
        if len(groups) == len(claim.requests):
            # Chunks may overlap in the engine, so each is charged the time since the one before it.
            before, since = since, time.perf_counter()
            queue.note_seconds(claim.name, since - before)
            queue.publish(claim, [rollout for _, rollouts in sorted(groups.items()) for rollout in rollouts])
            print(f"Published chunk {claim.name}: {len(groups)} samples")
