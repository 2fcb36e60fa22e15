"""The report's charts, as plotly's JSON: differences, score histograms, status changes and validation curves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from filterloop.comparison.arms import charges
from filterloop.kernels.stats import Curve, mean_curve
from filterloop.records.comparison import Difference
from filterloop.records.compute import Measure
from filterloop.records.summary import RunSummary
from filterloop.report.html.source import (
    STATUS_COLOURS,
    STATUSES,
    ArmRuns,
    RoundStatuses,
    ValidationScore,
    interval_text,
)
from filterloop.report.text import plot_text, round_title

Trace = dict[str, Any]
Figure = dict[str, Any]

# charts.js has the dark theme's colour for each neutral one in this file.
INK, ACCENT = "#1c2430", "#2563c9"
COLOURS = (ACCENT, "#e08a1e", "#1f9d7a", "#8a5cc7", "#d1568c", "#4aa8d8", "#8c6d46", "#7b8594")
_AXIS = {"gridcolor": "#edf0f4", "linecolor": "#cfd5de", "zeroline": False, "automargin": True}
_EDGES = np.arange(21) / 20
_BAR_WIDTH = 0.26
_ALONG = np.linspace(0, 1, 17)
_EASED = _ALONG**2 * (3 - 2 * _ALONG)
Axis = Measure | Literal["rounds"]
_TITLES: dict[Axis, str] = {
    "tokens": "tokens generated + 3 x tokens trained",
    "seconds": "device-seconds",
    "rounds": "rounds trained",
}


def figure(traces: Sequence[Trace], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    common = {
        "height": 320,
        "margin": {"l": 8, "r": 8, "t": 30, "b": 8},
        "font": {"family": "system-ui, 'Segoe UI', 'Liberation Sans', sans-serif", "size": 12, "color": "#566173"},
        "legend": {"orientation": "h", "traceorder": "normal", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "bordercolor": "#cfd5de", "font": {"color": INK}, "align": "left"},
        "xaxis": _AXIS | x,
        "yaxis": _AXIS | y,
    }
    return {"data": list(traces), "layout": common | layout}


def axis_title(text: str) -> dict[str, Any]:
    return {"title": {"text": plot_text(text), "standoff": 10, "font": {"size": 12}}}


def named_ticks(names: Sequence[str], most: int = 100) -> dict[str, Any]:
    """Build a numeric axis with named ticks. On a categorical axis, two equal names would share a position."""
    places = list(range(0, len(names), -(-len(names) // most)))
    return {"tickvals": places, "ticktext": [plot_text(names[place]) for place in places], "showgrid": False}


def hover_text(labels: Sequence[Sequence[str]]) -> Trace:
    """Use plain hover text, since in a hover template a name could hold a placeholder."""
    return {"hoverinfo": "text", "hovertext": [plot_text(*lines) for lines in labels]}


def error_bars(values: Sequence[float], intervals: Sequence[tuple[float, float] | None]) -> Trace:
    pairs = list(zip(values, intervals, strict=True))
    return {
        "array": [ends and ends[1] - value for value, ends in pairs],
        "arrayminus": [ends and value - ends[0] for value, ends in pairs],
        "thickness": 1.5,
        "width": 5,
    }


def with_opacity(colour: str, opacity: float) -> str:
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
    x = axis_title(title) | {"zeroline": True, "zerolinecolor": INK, "rangemode": "tozero"}
    y = named_ticks(names) | {"range": [len(found) - 0.5, -0.5], "fixedrange": True}
    return figure([trace | hover_text(labels)], x, y, height=90 + 40 * len(found), showlegend=False)


def spread_figure(standing: RoundStatuses) -> Figure:
    scores, traces = standing.table["score"].to_numpy(float), []
    for place, (status, colour) in enumerate(STATUS_COLOURS.items()):
        if not len(own := scores[standing.statuses == place]):
            continue
        counts = np.histogram(own[~np.isnan(own)], _EDGES)[0].tolist()
        labels = [
            (f"{low:.2f} to {high:.2f}", f"{count:,} {status}")
            for (low, high), count in zip(pairwise(_EDGES), counts, strict=True)
        ]
        bars = {"type": "bar", "x": (_EDGES[:-1] + _EDGES[1] / 2).tolist(), "y": counts, "marker": {"color": colour}}
        traces.append(bars | {"name": f"{len(own):,} {status}"} | hover_text(labels))
    x, y = axis_title(f"score ({standing.title})") | {"range": [0, 1]}, axis_title("training samples")
    return figure(traces, x, y, barmode="stack", bargap=0.08, showlegend=True)


@dataclass(frozen=True)
class _Ribbon:
    place: int
    before: str
    after: str
    count: int
    bottoms: tuple[int, int]
    """The heights at which the ribbon leaves one bar and meets the next."""

    def outline(self) -> list[tuple[float | None, float | None]]:
        x = (self.place + _BAR_WIDTH / 2 + (1 - _BAR_WIDTH) * _ALONG).round(3)
        y = (self.bottoms[0] + (self.bottoms[1] - self.bottoms[0]) * _EASED).round(2)
        return [*zip(x, y, strict=True), *zip(x[::-1], y[::-1] + self.count, strict=True), (None, None)]


def count_moves(before: RoundStatuses, after: RoundStatuses) -> NDArray[np.intp]:
    """Count the samples in a matrix indexed by [status before, status after]."""
    kinds = len(STATUSES)
    return np.bincount(before.statuses * kinds + after.statuses, minlength=kinds**2).reshape(kinds, kinds)


def moves_figure(standings: Sequence[RoundStatuses]) -> Figure:
    ribbons, titles = list(_ribbons(standings)), [standing.title for standing in standings]
    counts = np.array([np.bincount(standing.statuses, minlength=len(STATUSES)) for standing in standings])
    traces = []
    for status, own in zip(STATUSES, counts.T.tolist(), strict=True):
        if any(own):
            traces.append(_bars(status, own, titles))
        if leaving := [ribbon for ribbon in ribbons if ribbon.before == status]:
            traces += _ribbon_traces(status, leaving, titles)
    x = named_ticks(titles, most=8) | {"range": [-0.25, len(titles) - 0.75]}
    y = axis_title("training samples") | {"showgrid": False, "range": [0, int(counts[0].sum())]}
    chart = figure(traces, x, y, barmode="stack", showlegend=True, uniformtext={"mode": "hide", "minsize": 11})
    # Hiding a status would restack the bars under their ribbons.
    chart["layout"]["legend"] |= {"itemclick": False, "itemdoubleclick": False}
    return chart


def _ribbons(standings: Sequence[RoundStatuses]) -> Iterator[_Ribbon]:
    for place, pair in enumerate(pairwise(standings)):
        moves = count_moves(*pair)
        leaves = moves.cumsum().reshape(moves.shape) - moves
        meets = moves.T.cumsum().reshape(moves.shape).T - moves
        for move in zip(*moves.nonzero(), strict=True):
            ends = int(leaves[move]), int(meets[move])
            yield _Ribbon(place, STATUSES[move[0]], STATUSES[move[1]], int(moves[move]), ends)


def _bars(status: str, counts: list[int], titles: Sequence[str]) -> Trace:
    return hover_text([(title, f"{count:,} {status}") for title, count in zip(titles, counts, strict=True)]) | {
        "type": "bar",
        "name": status,
        "y": counts,
        "width": _BAR_WIDTH,
        "marker": {"color": STATUS_COLOURS[status]},
        "text": [f"{count:,}" for count in counts],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
    }


def _ribbon_traces(status: str, ribbons: Sequence[_Ribbon], titles: Sequence[str]) -> list[Trace]:
    """Draw the ribbons, each with an invisible point to hover over."""
    common = {"type": "scatter", "showlegend": False}
    x, y = map(list, zip(*(point for ribbon in ribbons for point in ribbon.outline()), strict=True))
    fill = {
        "mode": "none",
        "fill": "toself",
        "fillcolor": with_opacity(STATUS_COLOURS[status], 0.28),
        "hoverinfo": "skip",
    }
    labels = [
        (f"{titles[one.place]} → {titles[one.place + 1]}", f"{one.before} → {one.after}: {one.count:,}")
        for one in ribbons
    ]
    # Two ribbons that swap places cross halfway, so the points are before that.
    middles = {
        "mode": "markers",
        "marker": {"opacity": 0},
        "x": [one.outline()[5][0] for one in ribbons],
        "y": [(one.outline()[5][1] or 0) + one.count / 2 for one in ribbons],
    }
    return [common | fill | {"x": x, "y": y}, common | middles | hover_text(labels)]


def score_figures(
    summary: RunSummary, scores: Sequence[ValidationScore], arms: Sequence[ArmRuns], first: Measure
) -> dict[str, Figure]:
    """Return a figure for each x-axis that is known. An outside trainer does not report its compute."""
    if not scores:
        return {}
    runs = [summary, *(run for arm in arms for run in arm.runs)]
    is_charged = all(row.training and row.scoring for run in runs for row in run.rounds)
    axes: Sequence[Axis] = list(dict.fromkeys([first, *_TITLES])) if is_charged and summary.rounds else ["rounds"]
    return {axis: _figure(summary, scores, arms, axis) for axis in axes}


def _figure(summary: RunSummary, scores: Sequence[ValidationScore], arms: Sequence[ArmRuns], axis: Axis) -> Figure:
    traces = [
        trace for number, arm in enumerate(arms) for trace in _arm_traces(arm, axis, COLOURS[number % len(COLOURS)])
    ]
    for number, (name, stretch) in enumerate(_comparable_segments(summary, scores).items()):
        colour = INK if arms else COLOURS[number % len(COLOURS)]
        traces.append(_own_trace(summary, stretch, axis, colour) | {"name": name})
    x = axis_title(_TITLES[axis]) | ({"dtick": max(1, len(summary.rounds) // 8)} if axis == "rounds" else {})
    return figure(traces, x, axis_title("validation score"), showlegend=len(traces) > 1)


def _comparable_segments(summary: RunSummary, scores: Sequence[ValidationScore]) -> dict[str, list[ValidationScore]]:
    """Split the scores where validation changed. A fork's line begins with the checkpoints that it rescored."""
    stretches: dict[int, list[ValidationScore]] = {
        start: [] for start in (-1, *(r.before_round for r in summary.rescorings))
    }
    for one in sorted(summary.rescorings, key=lambda one: _place(one.round)):
        if one.validation is not None:
            stretches[one.before_round].append(ValidationScore(one.round, one.validation, None))
    for score in scores:
        stretches[max(start for start in stretches if start <= _place(score.round))].append(score)
    return {
        "this run" if start < 0 else f"as measured from round {start}": stretch
        for start, stretch in stretches.items()
        if stretch
    }


def _place(round_number: int | None) -> int:
    return -1 if round_number is None else round_number


def _spent(summary: RunSummary, axis: Axis) -> dict[int | None, float]:
    numbers = [row.round for row in summary.rounds]
    spent = [number + 1 for number in numbers] if axis == "rounds" else [one.cost(axis) for one in charges(summary)]
    return dict(zip([None, *numbers], [0, *spent], strict=True))


def _own_trace(summary: RunSummary, scores: Sequence[ValidationScore], axis: Axis, colour: str) -> Trace:
    spent, values = _spent(summary, axis), [one.score for one in scores]
    refused = {row.round for row in summary.rounds if not row.accepted}
    labels = [
        (
            round_title(one.round) + (", refused" if one.round in refused else ""),
            f"{one.score:.3f}" + (f" (95%: {interval_text(one.interval)})" if one.interval else ""),
        )
        for one in scores
    ]
    return hover_text(labels) | {
        "type": "scatter",
        "mode": "lines+markers",
        "x": [spent[one.round] for one in scores],
        "y": values,
        "line": {"color": colour, "width": 2},
        "marker": {"size": 9, "symbol": ["x" if one.round in refused else "circle" for one in scores]},
        "error_y": error_bars(values, [one.interval for one in scores]) | {"color": with_opacity(colour, 0.55)},
    }


def _arm_traces(arm: ArmRuns, axis: Axis, colour: str) -> list[Trace]:
    """Draw the mean over seeds, on a band from the lowest seed to the highest."""
    if not (curves := [curve for run in arm.runs if (curve := _curve(run, axis))[0]]):
        return []
    spent, mean = mean_curve(curves)
    seeds = np.array([np.interp(spent, *curve) for curve in curves])
    lowest, highest = seeds.min(0), seeds.max(0)
    labels = [
        (arm.name, f"{value:.3f}, the mean of {len(curves)} seeds ({low:.3f} to {high:.3f})")
        for value, low, high in zip(mean, lowest, highest, strict=True)
    ]
    common = {"type": "scatter", "mode": "lines", "legendgroup": colour}
    band = {"x": [*spent, *spent[::-1]], "y": [*lowest, *highest[::-1]], "line": {"width": 0}, "hoverinfo": "skip"}
    line = {"name": plot_text(arm.name), "x": spent.tolist(), "y": mean.tolist(), "line": {"color": colour, "width": 2}}
    filled = {"fill": "toself", "fillcolor": with_opacity(colour, 0.14), "showlegend": False}
    return [common | band | filled, common | line | hover_text(labels)]


def _curve(run: RunSummary, axis: Axis) -> Curve:
    scores = [run.baseline, *(row.validation for row in run.rounds)]
    known = [(x, score) for x, score in zip(_spent(run, axis).values(), scores, strict=True) if score is not None]
    return [float(x) for x, _ in known], [score for _, score in known]
