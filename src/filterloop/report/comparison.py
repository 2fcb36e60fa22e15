"""A comparison as a table and a verdict for each control."""

from filterloop.records.comparison import Arm, Comparison
from filterloop.report.text import markdown_table, markdown_text, score_text

_COMPUTE_TOLERANCE = 0.1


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
            row["to target"] = "never" if needed is None else f"{needed:,.{int(comparison.by == 'seconds')}f}"
        rows.append(row)
    return rows


def comparison_page(comparison: Comparison) -> str:
    """Returns the table and the verdicts as Markdown."""
    rows = arm_rows(comparison)
    table = markdown_table([*rows[0]], ([*row.values()] for row in rows))
    return "\n\n".join([table, *map(markdown_text, closing_lines(comparison))])


def closing_lines(comparison: Comparison) -> list[str]:
    own, *controls = comparison.arms
    unit = "device-seconds" if comparison.by == "seconds" else "tokens generated + 3 x tokens trained"
    lines = [
        f"Means over {len(own.runs)} seeds, on {comparison.test_samples} test samples, from "
        f"{score_text(comparison.test_at_start)} at the start. Compute is kept equal in {unit}."
    ]
    if comparison.target is not None:
        lines.append(f"The target is a validation score of {score_text(comparison.target)}.")
    for arm in controls:
        assert arm.difference
        found = arm.difference
        interval = f"{found.mean:+.3f}; 95% interval {found.low:+.3f} to {found.high:+.3f}"
        lines.append(f"{_name(own)} against {_name(arm)}: {found.verdict} ({interval}).")
        if abs((share := arm.compute.cost(comparison.by) / own.compute.cost(comparison.by)) - 1) > _COMPUTE_TOLERANCE:
            stops = (run.stop_reason for run in arm.runs if run.stop_reason)
            cause = next(stops, "Its scoring and its steps do not divide more finely.")
            lines.append(f"  {_name(arm)} used {share:.0%} of the compute. {cause}")
    return lines


def _name(arm: Arm) -> str:
    return arm.name.rpartition("/")[2]
