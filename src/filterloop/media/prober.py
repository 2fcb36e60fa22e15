"""Fetches and probes the samples' media at intake. Decoders run in child processes, since they can crash or hang."""

import json
import os
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import LifoQueue
from typing import IO, Literal, Self

import httpx

from filterloop import heartbeat
from filterloop.child import Child, ChildDied, ChildTimedOut
from filterloop.config.task import DataConfig
from filterloop.errors import Broken, Unusable
from filterloop.media.budget import Budget
from filterloop.media.cache import MediaCache
from filterloop.media.library import DECODER, read_frames, read_image, read_timeline
from filterloop.media.video import cropped
from filterloop.privacy import without_credentials
from filterloop.records.media import EMBEDDED, Kind, MediaFiles, MediaInfo, Medium
from filterloop.records.samples import Sample

_TIMEOUT_SECONDS = 60
_SECONDS_BEFORE_RETRIES = (1, 4)
_LARGEST_BYTES = 8 << 30

_MOST_CHILDREN = 16
_SECONDS_FOR_A_FILE = 600


@dataclass(frozen=True)
class Probe:
    kind: Kind
    file: Path
    digest: str
    start: float | None
    end: float | None
    already_cut: Literal["auto", True, False]


class Prober:
    """A request to a child process to decode all that a model would see of one file."""

    def __init__(self, settings: DataConfig, budget: Budget, cache: MediaCache, bundle: Path | None) -> None:
        self._settings = settings
        self._budget = budget
        self._cache = cache
        self._folders = settings.media_folders()
        self._bundle = zipfile.ZipFile(bundle, "w") if bundle else None
        self.files: MediaFiles = {}
        self._downloads: dict[str, tuple[Path, Future[str | None]]] = {}
        self.rows_at_once = min(_MOST_CHILDREN, os.cpu_count() or 1)
        self._threads = ThreadPoolExecutor(self.rows_at_once)
        prepare = partial(prepare_to_probe, budget, cache)
        self._children = [Child("A process that reads media", prepare) for _ in range(self.rows_at_once)]
        self._idle: LifoQueue[Child[Probe, MediaInfo | Broken]] = LifoQueue()
        for child in self._children:
            self._idle.put(child)
        self._scratch = Path(tempfile.mkdtemp(prefix=".", suffix=".partial", dir=bundle and bundle.parent))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.stop()
        if self._bundle:
            self._bundle.close()
        shutil.rmtree(self._scratch)

    def begin(self, sample: Sample, source: int) -> Callable[[], Sample]:
        """Start probing. The returned function waits for the probed sample, or raises why it cannot be used."""
        started = [self._begin_one(medium, source) for medium in sample.media]
        return lambda: replace(sample, media=tuple(finish() for finish in started))

    def _begin_one(self, medium: Medium, source: int) -> Callable[[], Medium]:
        file = self._folders[source] / medium.location if medium.is_path else self._scratch / uuid.uuid4().hex
        file, digest = self._downloads.get(medium.location) or (file, self._threads.submit(self._fetch, medium, file))
        if medium.is_url:
            self._downloads[medium.location] = file, digest
        facts = self._threads.submit(lambda: self._probe(medium, file, digest.result()))

        def finish() -> Medium:
            if medium.is_path:
                self.files[source, medium.location] = digest.result()
                return replace(medium, facts=facts.result())
            try:
                self._add_to_bundle(file, facts.result().digest)
            finally:
                if not medium.is_url:  # A download is kept, since another row may ask for another crop of it.
                    file.unlink(missing_ok=True)
            return replace(medium, location=EMBEDDED + facts.result().digest, facts=facts.result(), content=None)

        return finish

    def _fetch(self, medium: Medium, file: Path) -> str | None:
        if medium.content is not None:
            file.write_bytes(medium.content)
        elif medium.is_url:
            download(medium.location, file, self._settings.url_hosts)
        else:
            return self._cache.digest(file)
        return MediaCache(None).digest(file)

    def _probe(self, medium: Medium, file: Path, digest: str | None) -> MediaInfo:
        try:
            if digest is None:
                raise Broken(f"the {medium.kind} file is missing or may not be read; see data.media_root")
            if not file.stat().st_size:
                raise Broken(f"the {medium.kind} file is empty")
            probe = Probe(medium.kind, file, digest, medium.start, medium.end, self._settings.already_cut)
            if medium.kind == "image":
                return self._ask(probe)
            frames = vars(self._budget) | {"settings": self._budget.settings.keyed()}
            key = [DECODER, vars(probe) | {"file": None}, frames]
            return MediaInfo(**json.loads(self._cache.note(key, lambda: json.dumps(vars(self._ask(probe))))))
        except Broken as error:
            place = medium.label if medium.is_url else file if medium.content is None else "in the row"
            raise Broken(str(error), f"{place}: {error.detail}" if error.detail else str(place)) from None

    def _ask(self, probe: Probe) -> MediaInfo:
        child = self._idle.get()
        try:
            answer = child.ask(probe, _SECONDS_FOR_A_FILE)
        except ChildDied:
            raise Broken(f"the {probe.kind} crashes its decoder") from None
        except ChildTimedOut:
            raise Broken(f"the {probe.kind} takes more than {_SECONDS_FOR_A_FILE} s to decode") from None
        finally:
            self._idle.put(child)
        if isinstance(answer, Broken):
            raise answer
        return answer

    def _add_to_bundle(self, file: Path, digest: str) -> None:
        if self._bundle and digest not in self._bundle.NameToInfo:
            with file.open("rb") as source, self._bundle.open(zipfile.ZipInfo(digest), "w", force_zip64=True) as entry:
                shutil.copyfileobj(source, entry)


def prepare_to_probe(budget: Budget, cache: MediaCache) -> Callable[[Probe], MediaInfo | Broken]:
    def answer(probe: Probe) -> MediaInfo | Broken:
        try:
            return _facts(probe, budget, cache)
        except Broken as error:
            return error

    return answer


def _facts(probe: Probe, budget: Budget, cache: MediaCache) -> MediaInfo:
    def open_file() -> IO[bytes]:
        return probe.file.open("rb")

    if probe.kind == "image":
        with open_file() as file:
            image = read_image(file)
        return MediaInfo(probe.digest, image.height, image.width)
    timeline = read_timeline(cache, open_file, probe.digest)
    frames, rate = timeline.even_frames()
    kept = cropped(frames, rate, probe.start, probe.end, probe.already_cut)
    facts = MediaInfo(probe.digest, timeline.height, timeline.width, len(kept), rate, kept.start)
    read_frames(cache, open_file, facts, budget.video(facts))
    return facts


def download(url: str, target: Path, hosts: Sequence[str]) -> None:
    """Fetch a medium's URL, from the hosts that the config allows and no others."""
    import tenacity  # A trainer's own environment may lack it, and local files do not need it.

    def require_allowed(request: httpx.Request) -> None:
        """httpx calls this before each request, including redirects."""
        address = request.url
        if address.scheme not in ("http", "https"):
            raise Unusable("only http and https URLs can be fetched", without_credentials(address))
        if not {"*", address.host} & {host.lower() for host in hosts}:
            raise Unusable(
                f"its URL is not fetched, because data.url_hosts does not list {address.host}",
                without_credentials(address),
            )

    try:
        address = httpx.URL(url)
        require_allowed(httpx.Request("GET", address))
    except httpx.InvalidURL:
        raise Unusable("its URL is malformed") from None
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(len(_SECONDS_BEFORE_RETRIES) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _SECONDS_BEFORE_RETRIES)),
        retry=tenacity.retry_if_exception(_is_retryable),
        reraise=True,
    )
    try:
        return retrying(_save, address, target, require_allowed)
    except httpx.HTTPStatusError as error:
        problem = f"its URL answers with status {error.response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        problem = f"its URL cannot be fetched ({type(error).__name__})"
    raise Broken(problem, without_credentials(address))


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    return isinstance(error, httpx.TransportError)


def _save(address: httpx.URL, target: Path, before_request: Callable[[httpx.Request], None]) -> None:
    client = httpx.Client(event_hooks={"request": [before_request]}, timeout=_TIMEOUT_SECONDS)
    with client, client.stream("GET", address, follow_redirects=True) as response, target.open("wb") as file:
        for part in response.raise_for_status().iter_bytes():
            file.write(part)
            heartbeat.beat()
            if file.tell() > _LARGEST_BYTES:
                raise Broken(f"its URL gives more than {_LARGEST_BYTES >> 30} GiB", without_credentials(address))
