"""Settings of running servers that rollouts come from."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from filterloop.config.section import UNKEYED, Section

KEY_VARIABLE = "FILTERLOOP_API_KEY"


def _checked_url(url: str) -> str:
    if any(mark in url for mark in "@?#"):
        raise ValueError(f"a config is stored, so it may hold no password or query. Put the key in {KEY_VARIABLE}")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give an address such as http://127.0.0.1:8000")
    return url.rstrip("/")


class ServerConfig(Section):
    url: Annotated[Annotated[str, AfterValidator(_checked_url)] | None, UNKEYED] = None
    """The server's address."""
    concurrency: Annotated[PositiveInt, UNKEYED] = 64
    """Requests that each process has under way at once."""
    timeout_seconds: Annotated[PositiveFloat, UNKEYED] = 600.0
    """How long one answer may take."""
    retries: Annotated[NonNegativeInt, UNKEYED] = 8
    """How often a request is repeated while the server is away or busy. The pauses double, up to a minute."""


class InferenceServerConfig(ServerConfig):
    model: Annotated[str, Field(min_length=1)] | None = None
    """The model's name on the server. In cache keys it stands for the weights."""
    api: Literal["auto", "chat", "completions"] = "auto"
    """`chat` sends messages, and `completions` token ids. `auto` is `chat` where that gives the same prompt."""


class TrainingServerConfig(ServerConfig):
    weights_folder: Annotated[str | None, UNKEYED] = None
    """Where each step's weights are put for the server, which must see the same path. Unset: in the store."""
