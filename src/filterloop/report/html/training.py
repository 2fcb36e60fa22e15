"""Training step by step: its curves, and a bounded part of its rollouts for the page's script."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np

from filterloop.records.events import Steps
from filterloop.records.rollouts import Rollout
from filterloop.report.episodes import episode_of, fit_entries, read_entries
from filterloop.report.html.charts import COLOURS, Figure, Trace, axis_title, figure, hover_text
from filterloop.report.html.source import Source
from filterloop.report.rollouts import TrainedGroup, Training
from filterloop.report.text import answer_text, plot_text, sanitize_all, shortened

_CURVES = {
    "Reward and task score": ("reward", "score"),
    "Reward parts": ("parts/*",),
    "Validation": ("validation", "validation/pass_at_*", "validation/*/pass_at_*"),
    "Entropy": ("entropy",),
    "Spread of rewards": ("reward_std",),
    "Completion length": ("completion_tokens",),
    "Equal groups and cut-off rollouts": ("equal_groups", "truncated"),
    "KL divergence": ("kl",),
    "Gradient norm": ("grad_norm",),
}
"""Each chart's metrics. A `*` stands for any text."""
_MOST_POINTS, _MOST_MARKERS, _MOST_ROUND_MARKS = 400, 40, 30
DEFAULT_ROLLOUTS = 4000
_LEAST_IN_A_STEP = 64
_CHARACTERS_OF_A_ROLLOUT = 1000
"""A rollout's mean share of the page. Fewer rollouts than the limit share the same room."""
_LONGEST_TEXT, _LONGEST_LABEL = 8000, 200


@dataclass(frozen=True)
class TrainingChart:
    title: str
    figure: Figure


def training_charts(training: Training) -> dict[str, TrainingChart]:
    """Return a chart for each group of metrics that was reported, by its element's id."""
    steps: Steps = {step: metrics for one in training.rounds for step, metrics in one.metrics.items()}
    reported = list(dict.fromkeys(name for metrics in steps.values() for name in metrics))
    starts = [one.steps_before for one in training.rounds[1:]] if len(training.rounds) <= _MOST_ROUND_MARKS else []
    line = {"color": COLOURS[-1], "width": 1, "dash": "dot"}
    marks = [
        {"type": "line", "x0": x + 0.5, "x1": x + 0.5, "yref": "paper", "y0": 0, "y1": 1, "line": line} for x in starts
    ]
    charts: dict[str, TrainingChart] = {}
    for title, wanted in _CURVES.items():
        names = [name for one in wanted for name in reported if fnmatchcase(name, one)]
        # A lone part says no more than the reward does.
        if len(names) > (title == "Reward parts"):
            traces = [_curve(name, steps, COLOURS[place % len(COLOURS)]) for place, name in enumerate(names)]
            x = axis_title("step") | ({"dtick": 1} if max(steps) < 8 else {})
            drawn = figure(traces, x, {}, height=220, showlegend=len(traces) > 1, shapes=marks)
            charts[f"curve-{len(charts)}"] = TrainingChart(title, drawn)
    return charts


def _curve(name: str, steps: Steps, colour: str) -> Trace:
    """A long curve is drawn as the means of stretches of steps, each at its last step."""
    points = np.array([(step, metrics[name]) for step, metrics in steps.items() if name in metrics])
    stretches = np.array_split(points, min(len(points), _MOST_POINTS))
    values = [float(f"{own[:, 1].mean():.5g}") for own in stretches]
    labels = [
        (
            f"step {own[0, 0]:.0f}" if len(own) == 1 else f"steps {own[0, 0]:.0f} to {own[-1, 0]:.0f}",
            f"{name} {value:.4g}",
        )
        for own, value in zip(stretches, values, strict=True)
    ]
    return hover_text(labels) | {
        "type": "scatter",
        "mode": "lines+markers" if len(values) <= _MOST_MARKERS else "lines",
        "name": plot_text(re.sub(r"^validation/(.+/)?pass_at_", r"\1pass@", name).removeprefix("parts/")),
        "x": [int(own[-1, 0]) for own in stretches],
        "y": values,
        # The score often equals the reward, whose line it would hide.
        "line": {"color": colour, "width": 1.5, "dash": "dash" if name == "score" else "solid"},
        "marker": {"size": 5},
    }


def rollouts_by_step(source: Source, training: Training, most: int) -> dict[str, Any] | None:
    """Return up to `most` rollouts, of evenly spaced steps that include the last."""
    if not (most and (sizes := training.rollout_counts)):
        return None
    steps, count, in_a_step = list(sizes), len(sizes), max(sizes.values())
    if sum(sizes.values()) > most:
        in_a_step = min(in_a_step, most, max(most // count, _LEAST_IN_A_STEP))
        count = min(count, most // in_a_step)
    chosen = [steps[place] for place in np.linspace(len(steps) - 1, 0, count).round().astype(int)]
    listed = sum(min(in_a_step, sizes[step]) for step in chosen)
    longest = min(_LONGEST_TEXT, _CHARACTERS_OF_A_ROLLOUT * most // listed)
    described = [
        _describe_step(source, list(groups), in_a_step, longest)
        for _, groups in groupby(training.groups(chosen), lambda group: group.step)
    ]
    if listed < sum(sizes.values()):
        source.leave_out(
            f"{listed:,} of {sum(sizes.values()):,} training rollouts are shown, from {count:,} of "
            f"{len(steps):,} steps (--rollouts). `filterloop rollouts` shows and searches all of them."
        )
    return {"run": source.run.name, "steps": described} if described else None


def _describe_step(source: Source, groups: Sequence[TrainedGroup], most: int, longest: int) -> dict[str, Any]:
    rollouts, first = [one for group in groups for one in group.rollouts], groups[0]
    parts = list(dict.fromkeys(name for one in rollouts for name in one.parts))
    return {
        "step": first.step,
        "round": first.round,
        "stepInRound": first.step_in_round,
        "count": len(rollouts),
        "parts": _clean(parts, _LONGEST_LABEL),
        "reward": _mean([one.reward for one in rollouts]),
        "score": _mean([one.score for one in rollouts]),
        "partMeans": [_mean([one.parts.get(name) for one in rollouts]) for name in parts],
        "tokens": _mean([one.completion_tokens for one in rollouts]),
        "groups": [_describe_group(source, *shown, parts, longest) for shown in _shown(groups, most)],
    }


def _shown(groups: Sequence[TrainedGroup], most: int) -> Iterator[tuple[TrainedGroup, list[int]]]:
    """Yield groups, and the places of their rollouts by reward.

    Where not all fit, the groups with the highest rewards, among which a hack would be, alternate with ordinary ones.
    """
    if sum(len(group.rollouts) for group in groups) > most:
        best = sorted(groups, key=lambda group: -fmean(map(_rank, group.rollouts)))
        groups = list(dict.fromkeys(group for pair in zip(best, groups, strict=True) for group in pair))
    for group in groups:
        ranks = list(map(_rank, group.rollouts))
        if places := sorted(range(len(ranks)), key=lambda place: -ranks[place])[:most]:
            most -= len(places)
            yield group, places


def _rank(rollout: Rollout) -> float:
    return -np.inf if rollout.reward is None else rollout.reward


def _describe_group(
    source: Source, group: TrainedGroup, places: Sequence[int], parts: Sequence[str], longest: int
) -> dict[str, Any]:
    answer = answer_text(group.sample and group.sample.answer)
    texts = [group.prompt or "", answer, *(group.rollouts[place].text for place in places)]
    if any(len(text) > longest for text in texts):
        source.leave_out(f"Training's prompts and completions of more than {longest:,} characters lack their middle.")
    prompt, answer, *completions = _clean(texts, longest)
    rollouts = []
    for place, completion in zip(places, completions, strict=True):
        one = group.rollouts[place]
        figures = {"reward": one.reward, "score": one.score, "advantage": group.advantages[place]}
        told: dict[str, Any] = {name: _rounded(value) for name, value in figures.items()}
        told |= {"parts": [_rounded(one.parts.get(name)) for name in parts], "tokens": one.completion_tokens}
        told |= {"isCutOff": True} if one.finish_reason != "stop" else {}
        told |= {"error": _clean([one.error], _LONGEST_LABEL)[0]} if one.error else {}
        if episode := episode_of(one):
            whole = read_entries(episode)
            told["entries"] = fit_entries(whole, longest, longest)
            if told["entries"] != whole:
                source.leave_out(f"Training's episodes are shortened to about {longest:,} characters.")
        else:
            told["text"] = completion
        rollouts.append(told)
    [name] = _clean([group.rollouts[0].sample_id], _LONGEST_LABEL)
    return {"id": name, "prompt": prompt, "answer": answer, "rollouts": rollouts}


def _clean(texts: Sequence[str], longest: int) -> list[str]:
    return [shortened(text.strip(), longest) for text in sanitize_all(texts)]


def _mean(values: Sequence[float | None]) -> float | None:
    return _rounded(fmean(known)) if (known := [value for value in values if value is not None]) else None


def _rounded(value: float | None) -> float | None:
    """JSON has no NaN."""
    return round(value, 4) if value is not None and np.isfinite(value) else None
