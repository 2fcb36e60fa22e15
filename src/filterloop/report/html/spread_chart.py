"""How samples' scores are spread, for a run in which they have not moved yet."""

from itertools import pairwise

import numpy as np

from filterloop.report.html.charts import Figure, figure, hovering, titled
from filterloop.report.html.standings import STATUS_COLOURS, Standing

_EDGES = np.arange(21) / 20


def spread_figure(standing: Standing) -> Figure:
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
        traces.append(bars | {"name": f"{len(own):,} {status}"} | hovering(labels))
    x, y = titled(f"score ({standing.title})") | {"range": [0, 1]}, titled("training samples")
    return figure(traces, x, y, barmode="stack", bargap=0.08, showlegend=True)
