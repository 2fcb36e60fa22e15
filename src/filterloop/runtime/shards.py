"""Inference in waves, over shards that stay up between them. Only one chunk at a time is in memory here."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from filterloop.errors import FilterloopError, StageFailed
from filterloop.launch.processes import log_tail
from filterloop.launch.workers import POLL_SECONDS, Worker
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.chunks import ChunkQueue, rest_after_looking
from filterloop.records.compute import Compute
from filterloop.records.evaluation import Playing, Verifying
from filterloop.records.jobs import InferJob
from filterloop.records.media import MediaAccess
from filterloop.records.rollouts import ROLLOUT_SCHEMA, GroupRequest
from filterloop.records.stored import writing_table
from filterloop.rewards.grades import require_enough_grades
from filterloop.runtime.reward_models import with_folders
from filterloop.runtime.run import Run
from filterloop.runtime.state import Data
from filterloop.runtime.ui.logs import with_advice
from filterloop.runtime.workers import find_worker
from filterloop.store.cache import Workspace
from filterloop.store.gc.freed import require_weights

_MOST_LOGS_SHOWN = 4
_REQUESTS_BETWEEN_CHECKS = 4096


@dataclass(frozen=True)
class _Shard:
    worker: Worker
    outcome: Future[bool]
    wait_until_shown: Callable[[], None]


class ShardTeam:
    """The workers of one inference stage. One thread watches them all, however many there are."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._shards: dict[int, _Shard] = {}
        self._has_told_of_waiting = False

    @property
    def workers(self) -> dict[int, Worker]:
        return {number: shard.worker for number, shard in self._shards.items()}

    def add(self, number: int, worker: Worker) -> None:
        name, outcome = f"{self._run.record.summary.stages[-1].title} shard {number}", Future[bool]()
        shown = self._run.executor.show_shard(self._run, name, worker.folder.folder, outcome)
        self._shards[number] = _Shard(worker, outcome, shown)

    def unfinished(self) -> list[Worker]:
        """Return the workers that still run. Raise if one has failed."""
        for shard in self._open():
            try:
                if shard.worker.has_finished():
                    shard.outcome.set_result(True)
            except FilterloopError as error:
                shard.outcome.set_exception(with_advice(error))
                raise
            if not self._has_told_of_waiting and (news := shard.worker.waiting_notice()):
                self._has_told_of_waiting = True
                self._run.display.say(news)
        return [shard.worker for shard in self._open()]

    def end(self) -> None:
        try:
            with ThreadPoolExecutor(len(self._shards) or 1) as pool:
                list(pool.map(Worker.cancel, self.workers.values()))
        finally:
            for shard in self._open():
                shard.outcome.set_result(False)
            for shard in self._shards.values():
                shard.wait_until_shown()

    def _open(self) -> list[_Shard]:
        return [shard for shard in self._shards.values() if not shard.outcome.done()]


class Shards:
    def __init__(
        self,
        run: Run,
        data: Data | None,
        checkpoint: Checkpoint,
        workspace: Workspace,
        excused: Collection[str] = (),
        task: Verifying | Playing | None = None,
    ) -> None:
        """`excused` are training samples that could not be graded before. The grader is not blamed for them.

        Games have no `data`.
        """
        require_weights(checkpoint)
        self._excused = frozenset(excused)
        self._run = run
        self._workspace = workspace
        self._queue = ChunkQueue(workspace.folder / "queue")
        self._placement = run.placer.inference(run.config)
        job = InferJob(
            config=run.config,
            runtime=self._placement.runtime,
            checkpoint=checkpoint,
            checkpoint_digest=run.digests.weights(checkpoint),
            tokenizer=(data.start if data else checkpoint).model,
            longest_prompt_tokens=data.report.longest_prompt_tokens if data else 0,
            media=data.splits.media_access(run.home.media_cache) if data else MediaAccess(),
            task=task,
            queue=self._queue.folder,
            shard=0,
        )
        self._job = with_folders(job)
        self._team = ShardTeam(run)
        self._has_started = False
        self._spare_chunks = 0
        self._errors: Counter[str | None] = Counter()
        self.rollouts = 0
        self.scoring = Compute()
        """The compute that the rollouts of training samples have taken."""

    def __enter__(self) -> Self:
        with ExitStack() as held:
            held.enter_context(self._queue.ownership())
            held.callback(self._team.end)
            for shard, resources in enumerate(self._placement.as_separate_jobs(self._placement.workers)):
                names = f"Shard {shard}", f"shard-{shard}"
                if worker := find_worker(self._run, self._workspace, *names, self._job, resources):
                    self._team.add(shard, worker)
            self._queue.open(is_in_use=bool(self._team.workers))
            self._held = held.pop_all()
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        with self._held:
            if exception_type is None:
                self._queue.close()
                # A shard that still waits for its devices is no longer needed.
                while not all(worker.is_waiting for worker in self._team.unfinished()):
                    time.sleep(POLL_SECONDS)

    def wave(self, requests: Iterable[GroupRequest], more_to_come: int = 0, judged_from: int = 0) -> Iterator[pa.Table]:
        """Yield every requested rollout, exactly once, in the order of the requests, chunk by chunk.

        `more_to_come` is the most rollouts that later waves will ask for, so that enough shards are started.
        With fewer than `judged_from` rollouts so far, those that could not be graded fail nothing.
        """
        chunks = self._queue.post(self._unless_halted(requests), self._run.config.infer.chunk_size)
        self._spare_chunks = max(self._spare_chunks, more_to_come // self._run.config.infer.batch_size)
        self._wait_for(chunks)
        yield from map(self._read, chunks)
        # All waves count together, since a small one may hold little else than the samples that cannot be graded.
        if self._errors.total() >= judged_from:
            require_enough_grades(self._errors, self._run.config.grading)

    def _unless_halted(self, requests: Iterable[GroupRequest]) -> Iterator[GroupRequest]:
        """Posting millions of requests takes minutes."""
        for number, request in enumerate(requests, 1):
            if number % _REQUESTS_BETWEEN_CHECKS == 0:
                self._run.stop_if_due()
            yield request

    def _wait_for(self, chunks: Mapping[str, int]) -> None:
        total, unfinished = sum(chunks.values()), chunks.keys() - self._queue.finished()
        if unfinished and not self._has_started:
            self._start(len(unfinished) + self._spare_chunks)
        while unfinished:
            began = time.monotonic()
            self._run.stop_if_due()
            all_exited = not self._team.unfinished()
            unfinished -= self._queue.finished()
            left = sum(chunks[name] for name in unfinished)
            self._run.display.advance(total - left, total, "samples")
            if unfinished and all_exited:
                raise self._failure(min(unfinished), f"The shards exited with {left} of {total} samples not done.")
            rest_after_looking(began)

    def _start(self, chunk_count: int) -> None:
        self._has_started = True
        count, found = min(self._placement.workers, chunk_count), self._team.workers
        for shard, resources in enumerate(self._placement.as_separate_jobs(count)):
            self._run.stop_if_due()
            if shard not in found:
                job, folder = self._job.model_copy(update={"shard": shard, "shards": count}), f"shard-{shard}"
                worker = Worker(f"Shard {shard}", job, self._workspace.job(folder), resources, self._run.launcher)
                self._team.add(shard, worker)

    def _read(self, chunk: str) -> pa.Table:
        try:
            table = self._queue.read_result(chunk)
        except ValueError as error:
            raise self._failure(chunk, f"Chunk {chunk} {error}.") from None
        rows = table.select(["split", "sample_id", "error", "completion_tokens"]).to_pylist()
        trained_on = [row for row in rows if row["split"] == "train"]
        self._errors.update(r["error"] for r in rows if r["split"] != "train" or r["sample_id"] not in self._excused)
        tokens = sum(row["completion_tokens"] for row in trained_on)
        share = tokens / max(1, pc.sum(table["completion_tokens"]).as_py())
        self.scoring += Compute(generated_tokens=tokens, device_seconds=share * self._queue.seconds(chunk))
        self.rollouts += len(table)
        return table

    def _failure(self, chunk: str, message: str) -> StageFailed:
        workers, maker = self._team.workers, self._queue.maker(chunk)
        suspects = [workers[maker]] if maker in workers else list(workers.values())[:_MOST_LOGS_SHOWN]
        return StageFailed("\n".join([message, *(f"{w.title}: {log_tail(w.folder.log)}" for w in suspects)]))


def write_wave(file: Path, shards: Shards, requests: Iterable[GroupRequest]) -> None:
    with writing_table(file, ROLLOUT_SCHEMA) as keep, shards:
        for rollouts in shards.wave(requests):
            keep(rollouts)
