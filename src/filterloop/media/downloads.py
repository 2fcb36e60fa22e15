"""Fetching media that rows name by URL, from the hosts that the config allows and no others."""

from collections.abc import Sequence
from pathlib import Path

import httpx

from filterloop.errors import Broken, Unusable
from filterloop.privacy import without_credentials

_TIMEOUT_SECONDS = 60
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
    try:
        with (
            httpx.Client(event_hooks={"request": [require_allowed]}, timeout=_TIMEOUT_SECONDS) as client,
            client.stream("GET", address, follow_redirects=True) as response,
            target.open("wb") as file,
        ):
            if not response.is_success:
                raise Broken(f"its URL answers with status {response.status_code}", without_credentials(address))
            for part in response.iter_bytes():
                file.write(part)
                if file.tell() > _LARGEST_BYTES:
                    raise Broken(f"its URL gives more than {_LARGEST_BYTES >> 30} GiB", without_credentials(address))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Broken(f"its URL cannot be fetched ({type(error).__name__})", without_credentials(address)) from None
