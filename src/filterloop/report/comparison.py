"""The tables, verdicts and notes of a comparison and of an evaluation."""

import re
from collections.abc import Iterator

from filterloop.records.comparison import Arm, Comparison, Difference
from filterloop.records.evaluation import EvaluationReport, SuiteFacts
from filterloop.report.text import markdown_table, markdown_text, score_text

_COMPUTE_TOLERANCE = 0.1
_NOTABLE_CUT_OFF_SHARE = 0.1
_GRADES_THE_TEST = r"(reward|grading|environment)\b"


def arm_rows(comparison: Comparison) -> list[dict[str, str]]:
    rows = []
    for arm in comparison.arms:
        row = {
            "arm": _name(arm),
            "test": score_text(arm.test),
            "rounds": "/".join(str(run.rounds) for run in arm.runs),
            "generated": f"{arm.compute.generated_tokens:,}",
            "trained": f"{arm.compute.trained_tokens:,}",
            "seconds": f"{arm.compute.device_seconds:,.1f}",
        }
        if comparison.target is not None:
            needed = arm.compute_to_target
            missing = "never" if arm.same_validation else "-"
            row["to target"] = missing if needed is None else f"{needed:,.{int(comparison.by == 'seconds')}f}"
        rows.append(row)
    return rows


def comparison_page(comparison: Comparison) -> str:
    """Return the table and the verdicts as Markdown."""
    rows = arm_rows(comparison)
    table = markdown_table([*rows[0]], ([*row.values()] for row in rows))
    return "\n\n".join([table, *map(markdown_text, closing_lines(comparison))])


def closing_lines(comparison: Comparison) -> list[str]:
    own, *controls = comparison.arms
    unit = "device-seconds" if comparison.by == "seconds" else "tokens generated + 3 x tokens trained"
    kept = "kept equal" if comparison.equal_compute else "counted"
    lines = [
        f"Means over {len(own.runs)} seeds, on {comparison.test_samples} test samples, from "
        f"{score_text(comparison.test_at_start)} at the start. Compute is {kept} in {unit}."
    ]
    if comparison.target is not None:
        lines.append(f"The target is a validation score of {score_text(comparison.target)}.")
    for arm in controls:
        assert arm.difference
        found = arm.difference
        interval = f"{found.mean:+.3f}; 95% interval {found.low:+.3f} to {found.high:+.3f}"
        lines.append(f"{_name(own)} against {_name(arm)}: {found.verdict} ({interval}).")
        if saving := arm.saving:
            lines.append(
                f"  For the same validation score, {_name(arm)} needs {saving.mean:.2f} times the compute "
                f"(95% interval {saving.low:.2f} to {saving.high:.2f})."
            )
        if not arm.same_validation:
            lines.append(
                f"  {_name(arm)} is validated on other samples, so it has no compute to target and no saving. "
                "For those, give all arms the same data.validation file and select.sets."
            )
        if abs((share := arm.compute.cost(comparison.by) / own.compute.cost(comparison.by)) - 1) > _COMPUTE_TOLERANCE:
            stops = (run.stop_reason for run in arm.runs if run.stop_reason)
            usual = "Its scoring and its steps do not divide more finely." if comparison.equal_compute else ""
            lines.append(f"  {_name(arm)} used {share:.0%} of the compute. {next(stops, usual)}".rstrip())
        if any(re.match(_GRADES_THE_TEST, override) for override in arm.overrides):
            lines.append(f"  {_name(arm)} changes how the test is graded, so its score may be on another scale.")
    for arm in (arm for arm in comparison.arms if arm.runs):
        lines.append(f"Runs of {_name(arm)}: {', '.join(f'{run.run} (seed {run.seed})' for run in arm.runs)}.")
    return lines


def _name(arm: Arm) -> str:
    """Drop the folders of a policy's file. A setting's value stays whole."""
    return arm.name if "=" in arm.name else arm.name.rpartition("/")[2]


def evaluation_rows(report: EvaluationReport) -> list[dict[str, str]]:
    rows = []
    for suite, facts in report.suites.items():
        for place, arm in enumerate(report.arms):
            result = arm.suites[suite]
            row = {"suite": suite, "arm": arm.name, "score": f"{result.score:.{_places(facts)}f}"}
            row["difference (95%)"] = _difference(result.difference, facts) if place else "baseline"
            rows.append(row | {"generated": f"{result.generated_tokens:,}", "verified": f"{result.verified_tokens:,}"})
    return rows


def evaluation_notes(report: EvaluationReport) -> Iterator[str]:
    yield "Generated and verified are tokens: those of all candidates, and those that a reward model has read."
    for suite, facts in report.suites.items():
        yield _describe(suite, facts)
        for arm in report.arms:
            result = arm.suites[suite]
            shown = {name: value for name, value in result.figures.items() if "/" not in name}
            if shown.keys() - {"pass@1"}:
                figures = (f"{name} {value:.{3 if name.startswith('pass') else 2}f}" for name, value in shown.items())
                yield f"  {arm.name}: {', '.join(figures)}"
            if result.cut_off_share >= _NOTABLE_CUT_OFF_SHARE:
                what, limit = ("episodes", " or max_turns") if "turns" in result.figures else ("replies", "")
                share = f"{result.cut_off_share:.0%} of the {what}"
                yield f"  {arm.name}: {share} were cut off at max_completion_tokens{limit}."
            if gain := result.over_random:
                yield f"  {arm.name} against a random pick: {_difference(gain, facts)}, {gain.verdict}."
    for arm in report.arms:
        if len(arm.differs_in) > 1:
            yield (
                f"{arm.name} differs from {report.arms[0].name} in more than one setting "
                f"({', '.join(arm.differs_in)}), so its difference is not the effect of any one."
            )
    if report.prm:
        accuracy = (
            "" if report.prm_accuracy is None else f" judges {report.prm_accuracy:.1%} of held-out steps rightly, and"
        )
        yield f"The process reward model{accuracy} is in {report.prm}"


def evaluation_metrics(report: EvaluationReport) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {}
    for arm in report.arms:
        for suite, result in arm.suites.items():
            own = result.model_dump(include={"score", "generated_tokens", "verified_tokens", "cut_off_share"})
            own |= result.figures
            for name, difference in (("difference", result.difference), ("over_random", result.over_random)):
                if difference:
                    own |= {name: difference.mean, f"{name}_low": difference.low, f"{name}_high": difference.high}
            metrics |= {f"{suite}/{arm.name}/{name}".replace("@", "_at_"): value for name, value in own.items()}
    return metrics


def _describe(suite: str, facts: SuiteFacts) -> str:
    if facts.measure == "score":
        left_out = f" {facts.left_out} more were set aside or not graded in some arm, and count in none."
        return f"{suite}: the mean score of {facts.size} samples.{left_out if facts.left_out else ''}"
    caution = " They are not those of playpen's validation list, so it is not comparable with playpen's."
    return f"{suite}: the {facts.measure} of {facts.size} episodes.{'' if facts.comparable_with_playpen else caution}"


def _difference(difference: Difference | None, facts: SuiteFacts) -> str:
    if difference is None:
        return "too few to tell"
    mean, low, high = (f"{value:+.{_places(facts)}f}" for value in (difference.mean, difference.low, difference.high))
    return f"{mean} ({low} to {high})"


def _places(facts: SuiteFacts) -> int:
    return 3 if facts.measure == "score" else 2
