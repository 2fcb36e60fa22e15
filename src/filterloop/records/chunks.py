"""The folder through which the orchestrator hands inference to its shards.

The orchestrator posts waves of chunks. A shard claims a chunk by locking a file, a lease that the operating system
ends if the shard dies, and publishes its rollouts by rename. Chunks are named by their content, so that a second
attempt finds those that the first one finished.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
from filelock import BaseFileLock, FileLock, Timeout

from filterloop.files import write_text
from filterloop.records.rollouts import ROLLOUT_SCHEMA, GroupRequest, Rollout, write_rollouts
from filterloop.records.stored import Document, read_table

_LARGEST_CHUNK = 1024
_SAMPLES_FOR_EACH_IN_A_CHUNK = 4096
_LEAST_REST_SECONDS = 0.1
_LONGEST_REST_SECONDS = 5


class Chunk(Document):
    requests: list[GroupRequest]


@dataclass(frozen=True)
class Claim:
    name: str
    requests: list[GroupRequest]
    lease: BaseFileLock


def size_after(samples: int, least: int) -> int:
    """Return the size of a wave's next chunk. Chunks grow, so that a large wave has few files and still ends evenly.

    The number of shards has no say, since it must change no chunk.
    """
    return max(least, min(samples // _SAMPLES_FOR_EACH_IN_A_CHUNK, _LARGEST_CHUNK))


class ChunkQueue:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._planned = folder / "planned"
        self._done = folder / "done"
        self._posted = 0

    def ownership(self) -> BaseFileLock:
        """The orchestrator holds this lock, which is how a shard tells a pause between waves from having been left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "owner.lock")

    @property
    def is_abandoned(self) -> bool:
        # Wait briefly, since another shard may be asking too.
        with suppress(Timeout), self.ownership().acquire(timeout=0.2):
            return True
        return False

    def open(self, *, is_in_use: bool = False) -> None:
        """Forget an earlier attempt's plan, unless its shards are still at it. Its results stay."""
        if not is_in_use:
            shutil.rmtree(self._planned, ignore_errors=True)
        self._planned.mkdir(parents=True, exist_ok=True)
        (self._planned / "closed").unlink(missing_ok=True)
        self._done.mkdir(exist_ok=True)

    def post(self, requests: Iterable[GroupRequest], chunk_size: int) -> dict[str, int]:
        """Cut a wave into chunks, and return how many samples each has."""
        chunks, waiting, samples = {}, iter(requests), 0
        while part := list(islice(waiting, size_after(samples, chunk_size))):
            samples += len(part)
            text = Chunk(requests=part).model_dump_json()
            name = f"{self._posted:07d}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
            write_text(self._planned / f"{name}.json", text)
            if self.result(name).exists() and not self._is_reusable(name):
                self.result(name).unlink()
            chunks[name] = len(part)
            self._posted += 1
        return chunks

    def close(self) -> None:
        """No wave follows: shards exit when nothing is left to claim."""
        (self._planned / "closed").touch()

    @property
    def closed(self) -> bool:
        return (self._planned / "closed").exists()

    def finished(self) -> set[str]:
        return _stems(self._done, ".parquet")

    def unfinished(self) -> list[str]:
        return sorted(_stems(self._planned, ".json") - self.finished())

    def result(self, name: str) -> Path:
        return self._done / f"{name}.parquet"

    def read_result(self, name: str) -> pa.Table:
        """Raise ValueError unless the chunk holds every planned rollout exactly once, in order."""
        try:
            table = read_table(self.result(name))
        except (OSError, pa.ArrowInvalid) as error:
            raise ValueError(f"cannot be read ({error})") from None
        requests = self.requests(name)
        planned = [(r.split, r.sample.set, r.sample.id, index) for r in requests for index in range(r.rollouts)]
        found = list(
            zip(*(table[column].to_pylist() for column in ("split", "set", "sample_id", "index")), strict=True)
        )
        if found != planned:
            missing = len(set(planned) - set(found))
            raise ValueError(f"lacks {missing} of its {len(planned)} planned rollouts, and holds {len(found)}")
        # A chunk from before an upgrade lacks the newer columns.
        return pa.concat_tables([ROLLOUT_SCHEMA.empty_table(), table], promote_options="default")

    def _is_reusable(self, name: str) -> bool:
        """Ungraded rollouts are made again, since the grader may have been what failed."""
        try:
            return bool(self.read_result(name)["score"].null_count == 0)
        except ValueError:
            return False

    def maker(self, name: str) -> int | None:
        """Return the shard that last claimed a chunk, if any did in this attempt."""
        note = self._planned / f"{name}.shard"
        return int(note.read_text()) if note.exists() else None

    def claims(self, shard: int) -> Iterator[Claim]:
        """Claim free chunks one by one, as the caller asks for them."""
        for name in self.unfinished():
            if self.result(name).exists():
                continue
            lease = FileLock(self._planned / f"{name}.lease")
            try:
                lease.acquire(blocking=False)
            except Timeout:
                continue
            if self.result(name).exists():
                lease.release()
                continue
            write_text(self._planned / f"{name}.shard", str(shard))
            yield Claim(name, self.requests(name), lease)

    def requests(self, name: str) -> list[GroupRequest]:
        """Reading a chunk does not claim it."""
        return Chunk.read(self._planned / f"{name}.json").requests

    def note_seconds(self, name: str, seconds: float) -> None:
        write_text(self.folder / "seconds" / name, str(seconds))

    def seconds(self, name: str) -> float:
        """Return the seconds that a shard spent on this chunk."""
        note = self.folder / "seconds" / name
        return float(note.read_text()) if note.exists() else 0.0

    def publish(self, claim: Claim, rollouts: Sequence[Rollout]) -> None:
        write_rollouts(self.result(claim.name), rollouts)
        claim.lease.release()


def rest_after_looking(began: float, lookers: int = 1) -> None:
    """A queue of many chunks takes long to list, and is then listed less often. `began` is by time.monotonic."""
    time.sleep(min(max(_LEAST_REST_SECONDS, 4 * lookers * (time.monotonic() - began)), _LONGEST_REST_SECONDS))


def _stems(folder: Path, suffix: str) -> set[str]:
    return {name.removesuffix(suffix) for name in os.listdir(folder) if name.endswith(suffix)}  # noqa: PTH208
