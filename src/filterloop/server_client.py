"""An HTTP client for inference servers and judges, with concurrent requests and retries."""

import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from http import HTTPStatus
from itertools import islice
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from filterloop import heartbeat
from filterloop.config.inference import KEY_VARIABLE, ServerConfig
from filterloop.errors import BadInput, RetryableError

T = TypeVar("T")

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.05
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60
_QUOTED_CHARACTERS = 400
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class Refused(BadInput):
    """The server would give the same answer again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Unavailable(RetryableError):
    """The server was busy or away at each attempt. `status` is that of the last answer, if there was one."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class _Away(Exception):
    def __init__(self, cause: str, status: int | None = None, asked_pause: str = "") -> None:
        super().__init__(cause)
        self.status = status
        self.asked_pause = int(asked_pause) if asked_pause.isdecimal() else 0


class ServerClient:
    def __init__(self, url: str, settings: ServerConfig, key: str | None = None, key_name: str = KEY_VARIABLE) -> None:
        """Without a `key`, that of the inference server is sent. Errors say `key_name` in its place."""
        self.url = url
        self._settings = settings
        self._key = (os.environ.get(KEY_VARIABLE, "") if key is None else key).strip()
        self._key_name = key_name
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInput(f"{key_name} holds a character that cannot be part of a key.")
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(settings.timeout_seconds, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=settings.concurrency),
            trust_env=urlsplit(url).hostname not in THIS_MACHINE,
        )

    def get(self, path: str) -> Any:
        return self._json(path, self._ask("GET", path, None, self._settings.retries))

    def post(self, path: str, body: dict[str, Any] | None = None, *, once: bool = False) -> Any:
        return self._json(path, self._ask("POST", path, body, 0 if once else self._settings.retries))

    def command(self, path: str, body: dict[str, Any]) -> None:
        """Post once, to a path that answers in plain text."""
        self._ask("POST", path, body, 0)

    def close(self) -> None:
        """Make requests that other threads are repeating fail at their next attempt."""
        self._client.close()

    def concurrently(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Yield the results as they come. Calls are taken in this thread, and only as there is room for them.

        While some run, `calls` is asked again even if it had run out, since an episode's next turn may be ready.
        """
        waiting, room = iter(calls), self._settings.concurrency
        running: set[Future[T]] = set()
        threads = ThreadPoolExecutor(room)
        try:
            while running := running | set(map(threads.submit, islice(waiting, room - len(running)))):
                done, running = wait(running, _POLL_SECONDS, FIRST_COMPLETED)
                yield from (future.result() for future in done)
        finally:
            threads.shutdown(wait=False)

    def _ask(self, method: str, path: str, body: dict[str, Any] | None, retries: int) -> httpx.Response:
        def announce(state: RetryCallState) -> None:
            print(f"{self.url}{path} {_fault_of(state)}. It is asked again in {state.upcoming_sleep:.1f} s.")

        retrying = Retrying(
            retry=retry_if_exception_type(_Away),
            stop=stop_after_attempt(retries + 1),
            wait=_pause,
            before_sleep=announce,
            sleep=time.sleep,
            reraise=True,
        )
        try:
            return retrying(self._ask_once, method, path, body)
        except _Away as away:
            raise Unavailable(f"{self.url}{path} {away} (attempts: {retries + 1}).", away.status) from None

    def _json(self, path: str, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise BadInput(f"{self.url}{path} did not answer in JSON: {self._quoted(response.text)}") from None

    def _ask_once(self, method: str, path: str, body: dict[str, Any] | None) -> httpx.Response:
        seconds = self._settings.timeout_seconds
        try:
            response = self._client.request(method, self.url + path, json=body)
        except httpx.ReadTimeout:
            raise _Away(f"gave no answer within timeout_seconds ({seconds:g})") from None
        except httpx.RequestError as error:
            raise _Away(f"cannot be reached: {self._quoted(str(_root_cause(error)))}") from None
        status = response.status_code
        if status == HTTPStatus.OK:
            heartbeat.beat()
            return response
        cause = f"answered {status}: {self._quoted(response.text)}"
        if status in _BUSY or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise _Away(cause, status, response.headers.get("Retry-After", ""))
        is_about_key = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        hint = f"\nThe key is read from {self._key_name}." if is_about_key else ""
        raise Refused(f"{self.url}{path} {cause}{hint}", status)

    def _quoted(self, text: str) -> str:
        """Some servers repeat the key in their errors."""
        text = text.replace(self._key, f"[{self._key_name}]") if self._key else text
        return " ".join(text.split())[:_QUOTED_CHARACTERS]


def api_root(url: str) -> str:
    """An OpenAI-compatible API is under /v1, unless the address has a path."""
    return url if urlsplit(url).path else f"{url}/v1"


def _root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _fault_of(state: RetryCallState) -> _Away:
    assert state.outcome
    return cast(_Away, state.outcome.exception())


def _pause(state: RetryCallState) -> float:
    # The pauses are spread out, so that requests which were turned away together do not return together.
    pause: float = _FIRST_PAUSE_SECONDS * 2 ** min(state.attempt_number - 1, 16) * random.uniform(1, 1.25)
    return min(max(pause, _fault_of(state).asked_pause), _LONGEST_PAUSE_SECONDS)
