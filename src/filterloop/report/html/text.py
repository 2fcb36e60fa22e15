"""Users' text, without secrets and control characters."""

import html
from collections.abc import Sequence

from filterloop.privacy import redact
from filterloop.report.text import printable

# White space to `redact`, and never left by `printable`.
_BETWEEN = "\x1f"


def shown(text: str) -> str:
    return all_shown([text])[0]


def all_shown(texts: Sequence[str]) -> list[str]:
    """At once, since each call of `redact` reads the environment. Shorten afterwards: half a secret is not found."""
    joined = redact(_BETWEEN.join(printable(text.replace("\r\n", "\n")) for text in texts))
    return joined.encode(errors="backslashreplace").decode().split(_BETWEEN) if texts else []


def plot_text(*lines: str) -> str:
    """Plotly reads tags in labels and hover text, links among them."""
    return "<br>".join(html.escape(line, quote=False) for line in all_shown(lines))


def round_title(number: int | None) -> str:
    return "start" if number is None else f"round {number}"


def last_part(name: str) -> str:
    """Of a path. The folders say nothing to a reader on another machine."""
    return name.rpartition("/")[2] if name.startswith(("/", ".")) else name
