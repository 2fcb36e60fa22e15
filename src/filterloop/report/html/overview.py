"""The top of the page: what was run, how it ended, its main figures, and where the time went."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from filterloop.curriculum.evaluation import overall_counts
from filterloop.records.summary import Metrics, RunSummary, StageSummary
from filterloop.report.html.charts import COLOURS, Figure, axis_title, figure, hover_text, named_ticks
from filterloop.report.html.source import Interval, Source, ValidationScore, interval_on_test, interval_text
from filterloop.report.progress import earlier_seconds
from filterloop.report.text import duration_text, last_part, plot_text, round_title, score_text, short_duration_text


@dataclass(frozen=True)
class Card:
    title: str
    value: str
    note: str = ""
    before: str | None = None


@dataclass(frozen=True)
class Ending:
    """How a run ended, if it did not simply complete."""

    title: str
    cause: str | None
    command: str | None = None
    resumed_by: str | None = None


@dataclass(frozen=True)
class StageTime:
    phase: str
    stage: str
    here: float
    earlier: float
    """Seconds that other runs and attempts spent on work that this run reused."""

    @property
    def seconds(self) -> float:
        return self.here + self.earlier


def time_spent(source: Source) -> list[StageTime]:
    summary = source.summary
    earlier = earlier_seconds(summary, source.all_summaries, source.run.earlier_attempts())
    return [
        StageTime(_phase(stage, summary), stage.name, stage.seconds or 0, seconds)
        for stage, seconds in zip(summary.stages, earlier, strict=True)
    ]


def time_rows(spent: Sequence[StageTime]) -> list[dict[str, str]]:
    total, rows = sum(one.seconds for one in spent), []
    for stage, seconds in _by_stage(spent).items():
        rows.append({"stage": stage, "time": short_duration_text(seconds), "share": f"{seconds / total:.0%}"})
        if any(one.earlier for one in spent):
            rows[-1]["in this run"] = short_duration_text(sum(one.here for one in spent if one.stage == stage))
    return rows


def time_figure(spent: Sequence[StageTime]) -> Figure:
    phases = list(dict.fromkeys(one.phase for one in spent))
    longest = max(sum(one.seconds for one in spent if one.phase == phase) for phase in phases)
    unit, size = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    stages, traces = list(_by_stage(spent)), []
    named = stages if len(stages) <= len(COLOURS) else stages[: len(COLOURS) - 1]
    groups = {stage: [stage] for stage in named} | {"others": stages[len(named) :]}
    for (name, members), colour in zip(groups.items(), COLOURS, strict=False):
        times = [sum(one.seconds for one in spent if one.phase == phase and one.stage in members) for phase in phases]
        labels = [(phase, f"{name}: {short_duration_text(time)}") for phase, time in zip(phases, times, strict=True)]
        bars = {"type": "bar", "name": plot_text(name), "y": [time / size for time in times]}
        if members:
            traces.append(bars | {"marker": {"color": colour}} | hover_text(labels))
    x = named_ticks(phases, most=12)
    return figure(traces, x, axis_title(unit), height=270, barmode="stack", bargap=0.45, showlegend=True)


def _by_stage(spent: Sequence[StageTime]) -> dict[str, float]:
    """Return each stage's total seconds, the longest first."""
    totals = {one.stage: sum(other.seconds for other in spent if other.stage == one.stage) for one in spent}
    return {stage: totals[stage] for stage in sorted(totals, key=lambda stage: -totals[stage]) if totals[stage]}


def _phase(stage: StageSummary, summary: RunSummary) -> str:
    if summary.evaluates:
        return stage.subject if stage.subject and stage.name != "model" else "start"
    return "test" if stage.name == "test" else round_title(stage.round)


def time_stamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def facts(source: Source) -> dict[str, str]:
    summary, config = source.summary, source.config
    found = {"run": summary.run, "started": time_stamp(datetime.fromisoformat(summary.started))}
    if summary.name:
        found["config"] = last_part(summary.config)
    if config and not summary.evaluates:
        rewards = (last_part(part.model or part.name) for part in config.reward)
        found |= {"model": last_part(config.model), "reward": ", ".join(rewards)}
        found |= {} if summary.only_scores else {"policy": last_part(config.filter.policy)}
        found["seed"] = str(config.seed)
    if summary.fork:
        found["forks"] = f"{summary.fork.run} at round {summary.fork.round}"
    if summary.resumes and not (summary.fork and summary.fork.run == summary.resumes):
        found["resumes"] = summary.resumes
    return found


def ending(source: Source) -> Ending | None:
    summary = source.summary
    if summary.state == "completed":
        return None
    unfinished = [stage.title for stage in summary.stages if stage.state in ("running", "failed")]
    where = f" in {unfinished[-1]}" if unfinished else ""
    if summary.state == "running":
        return Ending(f"Still running{where}", "This page shows what had finished when it was written.")
    if summary.has_reached_its_end:
        return Ending("Stopped early", summary.reason)
    later = [run.run for run in source.all_summaries.values() if run.resumes == summary.run]
    title = f"{summary.state_text.capitalize()}{where}"
    return Ending(title, summary.reason, _command_to_go_on(source), later[-1] if later else None)


def _command_to_go_on(source: Source) -> str | None:
    """Return None for an arm, which only its comparison can finish, and for a run without stored settings."""
    summary = source.summary
    if summary.is_arm or not source.run.config.exists():
        return None
    if not summary.only_scores:
        return f"filterloop resume {summary.run}"
    overrides = [part for override in summary.overrides for part in ("--set", override)]
    return shlex.join(["filterloop", "score", summary.config, *overrides])


def cards(source: Source, scores: Sequence[ValidationScore], spent: Sequence[StageTime]) -> Iterator[Card]:
    summary, aligned, best = source.summary, source.summary.alignment, source.summary.best
    if aligned and aligned.sft_loss is not None:
        yield Card("SFT loss", f"{aligned.sft_loss:.3f}", "on held-out chosen replies")
    if aligned and aligned.reward_accuracy is not None:
        yield Card(
            "Reward model", f"{aligned.reward_accuracy:.1%}", f"of {aligned.held_out_pairs} held-out pairs right"
        )
    if best and best.validation is not None and summary.rounds:
        note = f"best in round {best.round}"
        if not _has_beaten_the_start(summary):
            note = "no round beat the start" + ("" if best.round is None else f"; the model is round {best.round}'s")
        note += f", {best.doubt}" if best.doubt else ""
        # A fork that has changed validation has no starting score that compares.
        start = None if summary.rescorings else summary.baseline
        yield Card("Validation", score_text(best.validation), note, _known(start))
    elif scores:
        yield Card("Validation", score_text(scores[0].score), _interval_note(scores[0].interval))
    if not summary.rounds and (counts := summary.baseline_metrics.get("train")) and "turns" in counts:
        note = f"an episode, with {counts['tool_calls']:.2f} tool calls, {counts['failed_calls']:.2f} failed"
        yield Card("Turns", f"{counts['turns']:.2f}", note)
    if summary.test:
        note = _interval_note(interval_on_test(source))
        yield Card("Test", score_text(summary.test.best), note, _known(summary.test.start))
    if summary.rounds:
        last, count = summary.rounds[-1], len(summary.rounds)
        size, note = (
            last.kept if last.accepted else last.pool,
            f"samples, after {count} round{'s' if count > 1 else ''}",
        )
        yield Card("Pool", f"{size:,}", note, f"{summary.rounds[0].pool:,}")
    if total := sum(one.seconds for one in spent):
        earlier = sum(one.earlier for one in spent)
        yield Card(
            "Time", duration_text(total), f"{earlier / total:.0%} of it in earlier runs" if earlier else "in stages"
        )


def _has_beaten_the_start(summary: RunSummary) -> bool:
    """A round that only ties the start is chosen too. Without a starting score that compares, any round counts."""
    if not (best := summary.best) or best.round is None:
        return False
    start = summary.comparable_scores.get(None)
    return start is None or best.validation is None or round(best.validation - start, 12) > 0


def round_rows(summary: RunSummary, scores: Sequence[ValidationScore]) -> list[dict[str, str]]:
    intervals = {one.round: interval_text(one.interval) for one in scores}
    sets = list(dict.fromkeys(name for row in summary.rounds for name in row.validation_sets))
    rows = []

    def title(name: str, number: int | None, measured_from: int) -> str:
        """The mark goes beside the score by which the best was chosen."""
        if not summary.is_winning_score(number, scored_from_round=measured_from):
            return name
        return f"{name} (best)" if number is None or _has_beaten_the_start(summary) else f"{name} (chosen)"

    def rescored(before_round: int) -> Iterator[dict[str, str]]:
        for one in (one for one in summary.rescorings if one.before_round == before_round):
            name = f"{'start' if one.round is None else one.round}, scored again"
            yield {"round": title(name, one.round, before_round), "validation": score_text(one.validation)}

    if summary.baseline is not None and summary.rounds:
        start = {"round": title("start", None, 0), "validation": score_text(summary.baseline)}
        rows.append(start | {"95% interval": intervals[None]} | _episode_cells(summary.baseline_metrics))
    for row in summary.rounds:
        rows += rescored(row.round)
        spent = row.training + row.scoring if row.training and row.scoring else None
        rows.append(
            {
                "round": title(str(row.round), row.round, row.round) + ("" if row.accepted else " (refused)"),
                "validation": score_text(row.validation),
                "95% interval": intervals.get(row.round, ""),
                **{f"on {name}": score_text(row.validation_sets.get(name)) for name in sets if len(sets) > 1},
                **_episode_cells(row.validation_metrics),
                "pool": f"{row.pool:,}",
                "kept": f"{row.kept:,}",
                "left out": ", ".join(f"{count:,} {why.replace('_', ' ')}" for why, count in row.dropped.items()),
                "generated": f"{spent.generated_tokens:,}" if spent else "-",
                "trained": f"{spent.trained_tokens:,}" if spent else "-",
            }
        )
    headings = rows[-1] if rows else {}
    return [{heading: row.get(heading, "") for heading in headings} for row in (*rows, *rescored(len(summary.rounds)))]


def _episode_cells(metrics: Metrics) -> dict[str, str]:
    return {name.replace("_", " "): f"{mean:.2f}" for name, mean in overall_counts(metrics).items()}


def warnings_by_round(summary: RunSummary) -> list[tuple[str, str]]:
    by_round = {row.round: row.warnings for row in summary.rounds} | {len(summary.rounds): summary.warnings}
    found = [(round_title(number), warning) for number, warnings in by_round.items() for warning in warnings]
    if (best := summary.best) and best.doubt:
        return [("best model", f"It is that of round {best.round}, {best.doubt}."), *found]
    return found


def _known(score: float | None) -> str | None:
    return None if score is None else score_text(score)


def _interval_note(interval: Interval | None) -> str:
    return f"95%: {interval_text(interval)}" if interval else ""
