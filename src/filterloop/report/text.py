"""Text and numbers, formatted for a terminal, Markdown or HTML. A user's text never becomes markup or control codes."""

import html
import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from filterloop.privacy import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKUP = re.compile(r"[\\`*_{}\[\]()<>#+\-!|~&$=.:@]")
# Renderers make links of bare addresses even when those are escaped, but not across a comment.
_WITHIN_AN_ADDRESS = re.compile(r"(?<=\\:)(?=//)|(?<=www)(?=\\\.)|(?<=\S)(?=\\@)", re.IGNORECASE)
# This separator is white space to `redact`, and `printable` never leaves it in a text.
_BETWEEN = "\x1f"


def printable(text: str) -> str:
    """Control characters are spelled out, so that data cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def shortened(text: str, longest: int) -> str:
    """The end of a long text is kept too, since that is where an answer is."""
    return text if len(text) <= longest else f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"


def indented(label: str, text: str, indent: int) -> str:
    return " " * indent + f"{label} " + textwrap.indent(text, " " * (indent + 2)).lstrip()


def answer_text(answer: object) -> str:
    if answer is None:
        return ""
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def score_text(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def short_duration_text(seconds: float) -> str:
    """Show tenths of a second below ten seconds."""
    return f"{seconds:.1f} s" if seconds < 9.95 else duration_text(seconds)


def without_nan(value: object) -> Any:
    """JSON has no NaN, which a table's empty cell may hold."""
    return json.loads(json.dumps(value), parse_constant=lambda name: None)


def markdown_text(text: str) -> str:
    """Escape the text and join it into one line, so that it also fits a table's cell."""
    line = " ".join(printable(redact(text)).split())
    return _WITHIN_AN_ADDRESS.sub("<!---->", _MARKUP.sub(r"\\\g<0>", line))


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Escape every cell. The first column is aligned left for names, and the others right for numbers."""
    head, *body = ([markdown_text(cell) for cell in row] for row in (headings, *rows))
    rule = [":--", *["--:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *body))


def sanitize(text: str) -> str:
    return sanitize_all([text])[0]


def sanitize_all(texts: Sequence[str]) -> list[str]:
    """Redact all texts in one call, which is faster. Shorten them only afterwards: half a secret is not found."""
    joined = redact(_BETWEEN.join(printable(text.replace("\r\n", "\n")) for text in texts))
    return joined.encode(errors="backslashreplace").decode().split(_BETWEEN) if texts else []


def plot_text(*lines: str) -> str:
    """Plotly reads tags in labels and hover text, links among them."""
    return "<br>".join(html.escape(line, quote=False) for line in sanitize_all(lines))


def round_title(number: int | None) -> str:
    return "start" if number is None else f"round {number}"


def last_part(name: str) -> str:
    """Drop a path's folders, which mean nothing to a reader on another machine."""
    return name.rpartition("/")[2] if name.startswith(("/", ".")) else name
