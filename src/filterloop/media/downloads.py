"""Fetching media that rows name by URL, from the hosts that the config allows and no others."""

import time
from collections.abc import Sequence
from pathlib import Path

import httpx

from filterloop import heartbeat
from filterloop.errors import Broken, Unusable
from filterloop.privacy import without_credentials

_TIMEOUT_SECONDS = 60
_SECONDS_BEFORE_RETRIES = (1, 4)
_LARGEST_BYTES = 8 << 30


def download(url: str, target: Path, hosts: Sequence[str]) -> None:
    def require_allowed(request: httpx.Request) -> None:
        """Called before each request, and so for redirects too."""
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
    for wait_seconds in (*_SECONDS_BEFORE_RETRIES, None):
        try:
            with httpx.Client(event_hooks={"request": [require_allowed]}, timeout=_TIMEOUT_SECONDS) as client:
                return _save(client, address, target)
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            problem, may_pass = f"its URL answers with status {status}", status == 429 or status >= 500
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = f"its URL cannot be fetched ({type(error).__name__})"
            may_pass = isinstance(error, httpx.TransportError)
        if wait_seconds is None or not may_pass:
            break
        time.sleep(wait_seconds)
    raise Broken(problem, without_credentials(address))


def _save(client: httpx.Client, address: httpx.URL, target: Path) -> None:
    with client.stream("GET", address, follow_redirects=True) as response, target.open("wb") as file:
        for part in response.raise_for_status().iter_bytes():
            file.write(part)
            heartbeat.beat()
            if file.tell() > _LARGEST_BYTES:
                raise Broken(f"its URL gives more than {_LARGEST_BYTES >> 30} GiB", without_credentials(address))
