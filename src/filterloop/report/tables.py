"""Terminal output for runs, dry runs, comparisons and evaluations, and the scores that `score` prints and writes."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from filterloop.config.schema import Config
from filterloop.curriculum.rules import describe_dropped
from filterloop.curriculum.warnings import NO_UPDATE, has_warning, headline
from filterloop.data.io.sources import local_files
from filterloop.errors import BadInput
from filterloop.files import replacing
from filterloop.records.comparison import Comparison
from filterloop.records.evaluation import EvaluationReport
from filterloop.records.rollouts import EPISODE_COUNTS
from filterloop.records.stored import read_table, write_table
from filterloop.records.summary import PlannedStage, RunSummary
from filterloop.report.comparison import arm_rows, closing_lines, evaluation_notes, evaluation_rows
from filterloop.report.text import printable, round_title, score_text

_SUFFIXES = (".jsonl", ".parquet")
_MOST_SOURCES = 20
_LATEST_ROUNDS_BY_SOURCE = 4


def print_summary(summary: RunSummary, *, as_json: bool) -> None:
    if as_json:
        print(summary.model_dump_json(indent=1))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    if summary.evaluation:
        _print_evaluation(summary.evaluation)
    if summary.rounds or summary.baseline is not None:
        console.print(_rounds_table(summary))
    if by_source := _sources_table(summary):
        console.print(by_source)
    console.print(printable("\n".join(_summary_lines(summary))), soft_wrap=True)


def print_plan(plan: list[PlannedStage], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"stages": [stage.model_dump() for stage in plan]}, indent=1))
        return
    width = max(len(stage.title) for stage in plan)
    for stage in plan:
        print(printable(f"{stage.title:{width}}  {stage.state:7}  {'; '.join(stage.why)}".rstrip()))
    states = Counter(stage.state for stage in plan)
    line = f"{states['cached']} cached, {states['compute']} to compute"
    print(
        f"{line}, and {states['depends']} unless their inputs come out as before." if states["depends"] else f"{line}."
    )


def print_scores(summary: RunSummary, out: Path | None, *, as_json: bool) -> None:
    if not summary.scores:
        print_summary(summary, as_json=as_json)
        return
    scores = Path(summary.scores)
    statuses = Counter(read_table(scores, ["status"])["status"].to_pylist())
    if as_json:
        found = {"statuses": statuses, "samples": list(_rows(scores))}
        print(json.dumps(summary.model_dump(mode="json") | found, indent=1))
        return
    print_summary(summary, as_json=False)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    print(printable(f"Scored {statuses.total()} samples: {counts}." + (f"\nWrote {out}." if out else "")))


def print_comparison(comparison: Comparison, *, as_json: bool) -> None:
    if as_json:
        print(comparison.model_dump_json(indent=1))
        return
    _print_rows(arm_rows(comparison), closing_lines(comparison), left_aligned=("arm",))


def _print_evaluation(report: EvaluationReport) -> None:
    _print_rows(evaluation_rows(report), list(evaluation_notes(report)), left_aligned=("suite", "arm"))


def _print_rows(rows: list[dict[str, str]], notes: list[str], left_aligned: Collection[str]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in rows[0]:
        table.add_column(heading, justify="left" if heading in left_aligned else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row.values()))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print(printable("\n".join(notes)), soft_wrap=True)


def _rounds_table(summary: RunSummary) -> Table:
    sets = list(summary.rounds[0].validation_sets) if summary.rounds else []
    sets = sets if len(sets) > 1 else []
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("round", "pool", "kept", "dropped", "validation", *map(printable, sets), ""):
        table.add_column(heading, justify="left" if heading in ("dropped", "") else "right")
    blanks = [""] * len(sets)

    def note(number: int | None, measured_from: int) -> str:
        """The mark goes beside the score by which the best was chosen."""
        return "best" if summary.is_winning_score(number, scored_from_round=measured_from) else ""

    def add_rescorings(before_round: int) -> None:
        if rescored := [one for one in summary.rescorings if one.before_round == before_round]:
            table.add_section()
        for one in rescored:
            name = f"{'start' if one.round is None else one.round}, scored again"
            table.add_row(name, "", "", "", score_text(one.validation), *blanks, note(one.round, before_round))

    if summary.baseline is not None:
        table.add_row("start", "", "", "", score_text(summary.baseline), *blanks, note(None, 0))
    for row in summary.rounds:
        add_rescorings(row.round)
        dropped = {reason: count for reason, count in row.dropped.items() if reason != "dropped_earlier"}
        scores = [row.validation, *(row.validation_sets.get(name) for name in sets)]
        mark = note(row.round, row.round) if row.accepted else "refused"
        table.add_row(
            str(row.round), str(row.pool), str(row.kept), describe_dropped(dropped), *map(score_text, scores), mark
        )
    add_rescorings(len(summary.rounds))
    return table


def _sources_table(summary: RunSummary) -> Table | None:
    """Return validation by source, with the columns that fit a terminal: the start, the best and the latest rounds."""
    best = summary.best.round if summary.best else None
    rounds = (row for row in summary.rounds if row in summary.rounds[-_LATEST_ROUNDS_BY_SOURCE:] or row.round == best)
    columns = {round_title(None): summary.baseline_sources} if summary.baseline_sources else {}
    columns |= {round_title(row.round): row.validation_sources for row in rounds}
    if len(sources := sorted({source for scores in columns.values() for source in scores})) < 2:
        return None
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("validation by source", overflow="fold")
    for heading in columns:
        table.add_column(heading, justify="right", no_wrap=True)
    for source in sources[:_MOST_SOURCES]:
        name = printable(source.removeprefix("validation/"))
        table.add_row(name, *(score_text(scores.get(source)) for scores in columns.values()))
    if len(sources) > _MOST_SOURCES:
        table.add_row(f"and {len(sources) - _MOST_SOURCES} more")
    return table


def _figures(title: str, values: dict[str, float]) -> str:
    def digits(name: str) -> int:
        return 3 if name.startswith("pass@") else 2 if name in EPISODE_COUNTS else 1

    figures = (f"{name} {value:.{digits(name)}f}" for name, value in values.items())
    return f"{title}: {', '.join(figures)}."


def _latest_warnings(summary: RunSummary) -> list[str]:
    """Return the last warning of each kind, since a long run may repeat one in every round."""
    by_round = [(row.round, warning) for row in summary.rounds for warning in row.warnings]
    by_round += [(len(summary.rounds), warning) for warning in summary.warnings]
    lines = []
    for kind in dict.fromkeys(headline(warning) for _, warning in by_round):
        *earlier, (_, latest) = (entry for entry in by_round if headline(entry[1]) == kind)
        rounds = ", ".join(str(number) for number, _ in earlier)
        lines.append(f"{latest} (Also in round{'s' if len(earlier) > 1 else ''} {rounds}.)" if earlier else latest)
    return lines


def _summary_lines(summary: RunSummary) -> list[str]:
    states = Counter(stage.state for stage in summary.stages)
    lines = [
        f"Run {summary.title} {summary.state_text}: {states['computed']} stages computed, {states['cached']} cached."
    ]
    if summary.fork:
        lines.append(f"The rounds before round {summary.fork.round} are those of run {summary.fork.run}.")
    for number in dict.fromkeys(one.before_round for one in summary.rescorings):
        lines.append(f"Validation changed before round {number}. Scores from before and after that do not compare.")
    unfinished = [stage for stage in summary.stages if stage.state in ("running", "failed")]
    lines += [f"{stage.title}: {'interrupted' if stage.interrupted else stage.state}" for stage in unfinished]
    if summary.reason:
        lines.append(summary.reason)
    lines += [f"Warning: {warning}" for warning in _latest_warnings(summary)]
    if summary.set_aside:
        broken = f", {summary.broken} of them for broken media" if summary.broken else ""
        lines.append(f"Rows set aside at intake: {summary.set_aside}{broken}. `filterloop check` says why.")
    if (aligned := summary.alignment) and aligned.set_aside_pairs:
        lines.append(f"Pairs set aside: {aligned.set_aside_pairs}. `filterloop check` says why.")
    if aligned and aligned.sft_model:
        lines.append(f"SFT model: {aligned.sft_model}")
    if aligned and aligned.reward_model:
        lines.append(f"Reward model ({aligned.reward_accuracy:.1%} of held-out pairs right): {aligned.reward_model}")
    at_start = summary.baseline_metrics.items()
    lines += [
        _figures(f"At the start on {name}", values) for name, values in at_start if {"turns", "pass@1"} & {*values}
    ]
    if summary.rounds:
        last = summary.rounds[-1]
        lines += [_figures(f"Round {last.round} on {name}", values) for name, values in last.validation_metrics.items()]
        if last.throughput and not has_warning(last, NO_UPDATE):
            lines.append(f"Training, over its last steps: {last.throughput:,.0f} tokens per second and device.")
    if summary.test:
        lines.append(
            f"Test: {score_text(summary.test.start)} at the start, {score_text(summary.test.best)} for the best model."
        )
        if summary.test.best_metrics:
            lines.append(_figures("Test at the start", summary.test.start_metrics))
            lines.append(_figures("Test of the best model", summary.test.best_metrics))
    if summary.scores:
        lines.append(f"Scores: {summary.scores}")
    if summary.best:
        start = "the SFT model" if aligned and aligned.sft_model else "the starting model"
        origin = start if summary.best.round is None else f"round {summary.best.round}"
        description = ", ".join(filter(None, [origin, summary.best.doubt]))
        lines.append(f"Best model ({description}): {summary.best.path}")
    if summary.registered:
        lines.append(f"In MLflow's registry: {summary.registered}")
    return lines


def require_writable(out: Path, config: Config) -> None:
    if out.suffix not in _SUFFIXES:
        raise BadInput(f"--out: the name must end in {' or '.join(_SUFFIXES)}.")
    if not out.parent.is_dir():
        raise BadInput(f"--out: there is no folder {out.parent}.")
    if out.exists() and any(out.samefile(file) for _, source in config.data.sources() for file in local_files(source)):
        raise BadInput(f"--out: {out} is one of the data files, and would be lost. Name another.")


def write_scores(scores: Path, out: Path) -> None:
    try:
        if out.suffix == ".parquet":
            write_table(out, read_table(scores))
            return
        with replacing(out) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in _rows(scores))
    except OSError as error:
        raise BadInput(f"Cannot write {out}: {error.strerror}. The scores are in {scores}.") from None


def _rows(scores: Path) -> Iterator[dict[str, Any]]:
    for batch in read_table(scores).to_batches(10_000):
        yield from batch.to_pylist()
