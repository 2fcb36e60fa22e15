"""Inference in waves, over shards that stay up between them. Each shard is a Prefect task."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture
from prefect.states import Completed

from filterloop.errors import StageFailed
from filterloop.launch.processes import log_tail
from filterloop.launch.workers import POLL_SECONDS, Worker
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.chunks import ChunkQueue
from filterloop.records.compute import Compute
from filterloop.records.jobs import InferJob
from filterloop.records.rollouts import ROLLOUT_SCHEMA, GroupRequest
from filterloop.rewards.health import require_enough_grades
from filterloop.store.cache import Workspace
from filterloop.tasks.run import Run
from filterloop.tasks.state import Data


@task(name="shard", cache_policy=NO_CACHE, persist_result=False)
def _follow_shard(worker: Worker) -> State[None] | None:
    try:
        worker.wait()
    except StageFailed:
        if not worker.was_cancelled:
            raise
        return Completed(name="Interrupted")
    return None


class Shards:
    def __init__(
        self, run: Run, data: Data, checkpoint: Checkpoint, workspace: Workspace, excused: Collection[str] = ()
    ) -> None:
        """`excused` are training samples that could not be graded before. The grader is not blamed for them."""
        self._excused = excused
        self._run = run
        self._data = data
        self._checkpoint = checkpoint
        self._workspace = workspace
        self._queue = ChunkQueue(workspace.folder / "queue")
        self._workers: list[Worker] = []
        self._tasks: list[PrefectFuture[Any]] = []
        self._spare_chunks = 0
        self._errors: list[str | None] = []
        self.scoring = Compute()
        """What the rollouts of training samples have taken."""

    def __enter__(self) -> Self:
        self._queue.open()
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        try:
            if exception_type is None:
                self._queue.close()
                while not self._have_all_finished():
                    time.sleep(POLL_SECONDS)
        finally:
            for worker in self._workers:
                worker.cancel()
            for future in self._tasks:
                future.wait()

    def wave(self, requests: Sequence[GroupRequest], more_to_come: int = 0, judged_from: int = 0) -> pa.Table:
        """Every requested rollout, exactly once, in the order of the requests.

        `more_to_come` is the most rollouts that later waves will ask for, so that enough shards are started.
        With fewer than `judged_from` rollouts so far, those that could not be graded fail nothing.
        """
        chunks = self._queue.post(requests, self._run.config.infer.chunk_size)
        self._spare_chunks = max(self._spare_chunks, more_to_come // self._run.config.infer.batch_size)
        if unfinished := chunks.keys() - self._queue.finished():
            self._start(len(unfinished) + self._spare_chunks)
        while unfinished:
            self._run.halt_if_due()
            all_exited = self._have_all_finished()
            unfinished -= self._queue.finished()
            left = sum(len(chunks[name]) for name in unfinished)
            self._run.display.advance(len(requests) - left, len(requests), "samples")
            if unfinished and all_exited:
                raise self._failure(
                    min(unfinished), f"The shards exited with {left} of {len(requests)} samples not done."
                )
            time.sleep(POLL_SECONDS)
        rollouts = self._merge(chunks)
        # Over all waves: a small one may hold little else than the samples that cannot be graded.
        is_excused = (pc.field("split") == "train") & pc.field("sample_id").isin(pa.array(self._excused, pa.string()))
        self._errors += rollouts.select(["split", "sample_id", "error"]).filter(~is_excused)["error"].to_pylist()
        if len(self._errors) >= judged_from:
            require_enough_grades(self._errors, self._run.config.grading)
        return rollouts

    def _have_all_finished(self) -> bool:
        """Raises if any shard has failed, so every one is asked."""
        return sum(worker.has_finished() for worker in self._workers) == len(self._workers)

    def _start(self, chunk_count: int) -> None:
        if self._workers:
            return
        self._run.halt_if_due()
        run, placement = self._run, self._run.placer.inference(self._run.config)
        count = min(placement.workers, chunk_count)
        media = self._data.splits.media_access(run.home.media_cache)
        for shard, resources in enumerate(placement.apart(count)):
            job = InferJob(
                config=run.config,
                runtime=placement.runtime,
                checkpoint=self._checkpoint,
                checkpoint_digest=run.digests.weights(self._checkpoint),
                tokenizer=self._data.start.model,
                longest_prompt_tokens=self._data.report.longest_prompt_tokens,
                media=media,
                queue=self._queue.folder,
                shard=shard,
                shards=count,
            )
            self._workers.append(
                Worker(f"Shard {shard}", job, self._workspace.job(f"shard-{shard}"), resources, run.launcher)
            )
            name = f"{run.record.summary.stages[-1].title} shard {shard}"
            self._tasks.append(_follow_shard.with_options(task_run_name=name).submit(self._workers[-1]))

    def _merge(self, chunks: Mapping[str, Sequence[GroupRequest]]) -> pa.Table:
        tables = [ROLLOUT_SCHEMA.empty_table()]
        for name, requests in chunks.items():
            try:
                tables.append(self._queue.read_result(name, requests))
            except ValueError as error:
                raise self._failure(name, f"Chunk {name} {error}.") from None
            tokens = pc.sum(tables[-1].filter(pc.field("split") == "train")["completion_tokens"], min_count=0).as_py()
            share = tokens / pc.sum(tables[-1]["completion_tokens"]).as_py()
            self.scoring += Compute(generated_tokens=tokens, device_seconds=share * self._queue.seconds(name))
        return pa.concat_tables(tables)

    def _failure(self, chunk: str, message: str) -> StageFailed:
        maker = self._queue.maker(chunk)
        suspects = self._workers if maker is None else [self._workers[maker]]
        return StageFailed("\n".join([message, *(f"{w.title}: {log_tail(w.folder.log)}" for w in suspects)]))
