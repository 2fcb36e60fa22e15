"""The folder through which the orchestrator hands inference to its shards.

The orchestrator posts waves of chunks. A shard claims a chunk by locking a file, a lease that the operating system
ends if the shard dies, and publishes its rollouts by rename. Chunks are named by their content, so that a second
attempt finds those that the first one finished.
"""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from filelock import BaseFileLock, FileLock, Timeout

from filterloop.files import write_text
from filterloop.records.rollouts import GroupRequest, Rollout, write_rollouts
from filterloop.records.stored import Document, read_table


class Chunk(Document):
    requests: list[GroupRequest]


@dataclass(frozen=True)
class Claim:
    name: str
    requests: list[GroupRequest]
    lease: BaseFileLock


class ChunkQueue:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._planned = folder / "planned"
        self._done = folder / "done"
        self._posted = 0

    def open(self) -> None:
        """Forget an earlier attempt's plan, but not its results."""
        shutil.rmtree(self._planned, ignore_errors=True)
        self._planned.mkdir(parents=True)
        self._done.mkdir(exist_ok=True)

    def post(self, requests: Sequence[GroupRequest], chunk_size: int) -> dict[str, Sequence[GroupRequest]]:
        """Cut a wave into chunks, and return them by name."""
        chunks = {}
        for start in range(0, len(requests), chunk_size):
            part = requests[start : start + chunk_size]
            text = Chunk(requests=list(part)).model_dump_json()
            name = f"{self._posted:07d}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
            if not self._is_reusable(name, part):
                self.result(name).unlink(missing_ok=True)
            write_text(self._planned / f"{name}.json", text)
            chunks[name] = part
            self._posted += 1
        return chunks

    def close(self) -> None:
        """No wave follows: shards exit when nothing is left to claim."""
        (self._planned / "closed").touch()

    @property
    def closed(self) -> bool:
        return (self._planned / "closed").exists()

    def finished(self) -> set[str]:
        return {file.stem for file in self._done.glob("*.parquet")}

    def unfinished(self) -> list[str]:
        return sorted({file.stem for file in self._planned.glob("*.json")} - self.finished())

    def result(self, name: str) -> Path:
        return self._done / f"{name}.parquet"

    def read_result(self, name: str, requests: Sequence[GroupRequest]) -> pa.Table:
        """Raises ValueError unless the chunk holds every planned rollout exactly once, in order."""
        try:
            table = read_table(self.result(name))
        except (OSError, pa.ArrowInvalid) as error:
            raise ValueError(f"cannot be read ({error})") from None
        planned = [(r.split, r.sample.set, r.sample.id, index) for r in requests for index in range(r.rollouts)]
        found = list(
            zip(*(table[column].to_pylist() for column in ("split", "set", "sample_id", "index")), strict=True)
        )
        if found != planned:
            missing = len(set(planned) - set(found))
            raise ValueError(f"lacks {missing} of its {len(planned)} planned rollouts, and holds {len(found)}")
        return table

    def _is_reusable(self, name: str, requests: Sequence[GroupRequest]) -> bool:
        """Ungraded rollouts are made again, since the grader may have been what failed."""
        try:
            return bool(self.read_result(name, requests)["score"].null_count == 0)
        except ValueError:
            return False

    def maker(self, name: str) -> int | None:
        """The shard that last claimed a chunk, if any did in this attempt."""
        note = self._planned / f"{name}.shard"
        return int(note.read_text()) if note.exists() else None

    def claims(self, shard: int) -> Iterator[Claim]:
        """Claim free chunks one by one, as the caller asks for them."""
        for name in self.unfinished():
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
        """That its shard spent on it."""
        note = self.folder / "seconds" / name
        return float(note.read_text()) if note.exists() else 0.0

    def publish(self, claim: Claim, rollouts: Sequence[Rollout]) -> None:
        write_rollouts(self.result(claim.name), rollouts)
        claim.lease.release()
