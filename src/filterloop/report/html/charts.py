"""What all charts have in common. A figure is plotly's JSON."""

from collections.abc import Sequence
from typing import Any

from filterloop.records.comparison import Difference
from filterloop.report.html.text import plot_text

Trace = dict[str, Any]
Figure = dict[str, Any]

INK, ACCENT = "#1c2430", "#2563c9"
COLOURS = (ACCENT, "#e08a1e", "#1f9d7a", "#8a5cc7", "#d1568c", "#4aa8d8", "#8c6d46", "#7b8594")
_AXIS = {"gridcolor": "#edf0f4", "linecolor": "#cfd5de", "zeroline": False, "automargin": True}


def figure(traces: Sequence[Trace], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    common = {
        "height": 320,
        "margin": {"l": 8, "r": 8, "t": 30, "b": 8},
        "font": {"family": "system-ui, 'Segoe UI', 'Liberation Sans', sans-serif", "size": 12, "color": "#566173"},
        "legend": {"orientation": "h", "traceorder": "normal", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "bordercolor": "#cfd5de", "font": {"color": INK}, "align": "left"},
        "xaxis": _AXIS | x,
        "yaxis": _AXIS | y,
    }
    return {"data": list(traces), "layout": common | layout}


def titled(text: str) -> dict[str, Any]:
    return {"title": {"text": plot_text(text), "standoff": 10, "font": {"size": 12}}}


def named_places(names: Sequence[str], most: int = 100) -> dict[str, Any]:
    """An axis of places 0, 1, 2 and so on. On an axis of categories, two equal names would share a place."""
    places = list(range(0, len(names), -(-len(names) // most)))
    return {"tickvals": places, "ticktext": [plot_text(names[place]) for place in places], "showgrid": False}


def hovering(labels: Sequence[Sequence[str]]) -> Trace:
    """Not a template, in which a name could hold a placeholder."""
    return {"hoverinfo": "text", "hovertext": [plot_text(*lines) for lines in labels]}


def error_bars(values: Sequence[float], intervals: Sequence[tuple[float, float] | None]) -> Trace:
    pairs = list(zip(values, intervals, strict=True))
    return {
        "array": [ends and ends[1] - value for value, ends in pairs],
        "arrayminus": [ends and value - ends[0] for value, ends in pairs],
        "thickness": 1.5,
        "width": 5,
    }


def faded(colour: str, opacity: float) -> str:
    return f"rgba({', '.join(map(str, bytes.fromhex(colour[1:])))}, {opacity})"


def differences_figure(differences: Sequence[tuple[str, Difference]], title: str) -> Figure:
    names, found = [name for name, _ in differences], [one for _, one in differences]
    means = [one.mean for one in found]
    labels = [
        (name, f"{one.mean:+.3f} (95%: {one.low:+.3f} to {one.high:+.3f})", one.verdict) for name, one in differences
    ]
    trace = {
        "type": "scatter",
        "mode": "markers",
        "x": means,
        "y": list(range(len(found))),
        "marker": {"color": ACCENT, "size": 9},
        "error_x": error_bars(means, [(one.low, one.high) for one in found]),
    }
    x = titled(title) | {"zeroline": True, "zerolinecolor": INK, "rangemode": "tozero"}
    y = named_places(names) | {"range": [len(found) - 0.5, -0.5], "fixedrange": True}
    return figure([trace | hovering(labels)], x, y, height=90 + 40 * len(found), showlegend=False)
