"""Downloads data sets from the Hugging Face Hub, and retries requests to it."""

import re
import sys
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote

from filterloop.data.io.folders import data_names, files_of_split
from filterloop.errors import BadInput, RetryableError
from filterloop.privacy import redact

T = TypeVar("T")

_HUB_ADDRESS = re.compile(
    r"hf://datasets/(?P<name>[^/@#]+/[^/@#]+)(@(?P<revision>[^/#]+))?(/(?P<pattern>.*?))?(#(?P<split>[\w-]+))?"
)
_FILES_SHOWN = 12
_ATTEMPTS = 6
# The Hub counts requests in windows of five minutes.
_LONGEST_WAIT_SECONDS = 300
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# Errors are matched by name, since huggingface_hub uses httpx in one version and httpx2 in another.
_CONNECTION_FAULTS = {"NetworkError", "TimeoutException", "RemoteProtocolError", "ConnectionError", "TimeoutError"}


def download_dataset(source: str) -> list[Path]:
    # The import is slow, and local files do not need it.
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not (address := _HUB_ADDRESS.fullmatch(source)):
        raise BadInput(f"{source} should look like hf://datasets/OWNER/NAME[@REVISION]/FILES, or end in #SPLIT.")
    info = HfApi().dataset_info(address["name"], revision=address["revision"] and unquote(address["revision"]))
    names = sorted(file.rfilename for file in info.siblings or ())
    pattern = address["pattern"]
    data = data_names(names)
    if split := address["split"]:
        chosen = files_of_split(
            source, (name for name in data if PurePosixPath(name).is_relative_to(pattern or "")), split
        )
    else:
        chosen = [name for name in names if pattern and PurePosixPath("/", name).match(f"/{pattern}")]
    if not chosen:
        shown = ", ".join([*data[:_FILES_SHOWN], "…"] if len(data) > _FILES_SHOWN else data) or "none"
        raise BadInput(f"{source} names no file. End it with #SPLIT, a path or a pattern. The data files: {shown}.")
    with disable_progress_bars():
        # All files come from one commit, even if the branch moves meanwhile.
        return [Path(hf_hub_download(address["name"], name, repo_type="dataset", revision=info.sha)) for name in chosen]


def with_hub_retries(subject: str, ask: Callable[[], T]) -> T:
    """Raise RetryableError if the Hub stays busy or unreachable. Other errors, such as a 404, are not retried.

    huggingface_hub retries the download of a file, but not the request for a commit or for a list of files.
    """
    import tenacity  # A trainer's own environment may lack it, and local files do not need it.

    def fault(state: tenacity.RetryCallState) -> BaseException | None:
        return _retryable_cause(state.outcome.exception() if state.outcome else None)

    def wait_seconds(state: tenacity.RetryCallState) -> int:
        backoff: int = 2 ** (state.attempt_number - 1)
        return min(max(backoff, _requested_wait(getattr(fault(state), "response", None))), _LONGEST_WAIT_SECONDS)

    def announce(state: tenacity.RetryCallState) -> None:
        notice = f"{_describe(fault(state))}. It is asked for {subject} again in {wait_seconds(state)} s."
        print(redact(notice), file=sys.stderr)

    stop = tenacity.stop_after_attempt(_ATTEMPTS)
    retry = tenacity.retry_if_exception(lambda error: _retryable_cause(error) is not None)
    try:
        return tenacity.Retrying(stop=stop, wait=wait_seconds, retry=retry, before_sleep=announce)(ask)
    except tenacity.RetryError as exhausted:
        error = exhausted.last_attempt.exception()
        raise RetryableError(
            f"{_describe(_retryable_cause(error))}, and did not give {subject} in {_ATTEMPTS} attempts. Try again "
            "later. If it goes on, check this machine's network and proxy, or download the files elsewhere and give "
            "their path."
        ) from error


def _describe(fault: BaseException | None) -> str:
    response = getattr(fault, "response", None)
    cause = f"status {response.status_code}" if response is not None else f"{type(fault).__name__}: {fault}"
    return f"The Hugging Face Hub is busy or cannot be reached ({cause})"


def _retryable_cause(error: BaseException | None) -> BaseException | None:
    """huggingface_hub reports most network errors as a cache miss, with the real error as the cause."""
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    while isinstance(error, Exception) and not isinstance(error, OfflineModeIsEnabled):
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            return error if status in _BUSY or status >= HTTPStatus.INTERNAL_SERVER_ERROR else None
        if any(kind.__name__ in _CONNECTION_FAULTS for kind in type(error).__mro__):
            return error
        error = error.__cause__
    return None


def _requested_wait(response: Any) -> int:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if response is None:
        return 0
    if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
        return limit.reset_in_seconds + 1
    seconds: str = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
