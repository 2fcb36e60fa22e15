"""How samples moved between statuses: a stacked bar for each round, and ribbons from one to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from filterloop.report.html.charts import Figure, Trace, faded, figure, hovering, named_places, titled
from filterloop.report.html.standings import STATUS_COLOURS, STATUSES, Standing

_BAR_WIDTH = 0.26
_ALONG = np.linspace(0, 1, 17)
_EASED = _ALONG**2 * (3 - 2 * _ALONG)


@dataclass(frozen=True)
class _Ribbon:
    place: int
    before: str
    after: str
    count: int
    bottoms: tuple[int, int]
    """Where it leaves one bar, and where it meets the next."""

    def outline(self) -> list[tuple[float | None, float | None]]:
        x = (self.place + _BAR_WIDTH / 2 + (1 - _BAR_WIDTH) * _ALONG).round(3)
        y = (self.bottoms[0] + (self.bottoms[1] - self.bottoms[0]) * _EASED).round(2)
        return [*zip(x, y, strict=True), *zip(x[::-1], y[::-1] + self.count, strict=True), (None, None)]


def count_moves(before: Standing, after: Standing) -> NDArray[np.intp]:
    """[status before, status after]"""
    kinds = len(STATUSES)
    return np.bincount(before.statuses * kinds + after.statuses, minlength=kinds**2).reshape(kinds, kinds)


def moves_figure(standings: Sequence[Standing]) -> Figure:
    ribbons, titles = list(_ribbons(standings)), [standing.title for standing in standings]
    counts = np.array([np.bincount(standing.statuses, minlength=len(STATUSES)) for standing in standings])
    traces = []
    for status, own in zip(STATUSES, counts.T.tolist(), strict=True):
        if any(own):
            traces.append(_bars(status, own, titles))
        if leaving := [ribbon for ribbon in ribbons if ribbon.before == status]:
            traces += _ribbon_traces(status, leaving, titles)
    x = named_places(titles, most=8) | {"range": [-0.25, len(titles) - 0.75]}
    y = titled("training samples") | {"showgrid": False, "range": [0, int(counts[0].sum())]}
    chart = figure(traces, x, y, barmode="stack", showlegend=True, uniformtext={"mode": "hide", "minsize": 11})
    # Hiding a status would restack the bars under their ribbons.
    chart["layout"]["legend"] |= {"itemclick": False, "itemdoubleclick": False}
    return chart


def _ribbons(standings: Sequence[Standing]) -> Iterator[_Ribbon]:
    for place, pair in enumerate(pairwise(standings)):
        moves = count_moves(*pair)
        leaves = moves.cumsum().reshape(moves.shape) - moves
        meets = moves.T.cumsum().reshape(moves.shape).T - moves
        for move in zip(*moves.nonzero(), strict=True):
            ends = int(leaves[move]), int(meets[move])
            yield _Ribbon(place, STATUSES[move[0]], STATUSES[move[1]], int(moves[move]), ends)


def _bars(status: str, counts: list[int], titles: Sequence[str]) -> Trace:
    return hovering([(title, f"{count:,} {status}") for title, count in zip(titles, counts, strict=True)]) | {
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
    """The shapes, and an unseen point in the middle of each to hover over."""
    common = {"type": "scatter", "showlegend": False}
    x, y = map(list, zip(*(point for ribbon in ribbons for point in ribbon.outline()), strict=True))
    fill = {"mode": "none", "fill": "toself", "fillcolor": faded(STATUS_COLOURS[status], 0.28), "hoverinfo": "skip"}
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
    return [common | fill | {"x": x, "y": y}, common | middles | hovering(labels)]
