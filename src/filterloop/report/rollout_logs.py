"""What `filter --rollouts` prints of a run's logs."""

from filterloop.rollout_logs.filtering import LogReport

_MEANINGS = {
    "too_easy": "solved",
    "too_hard": "out of reach",
    "trainable": "worth training on",
    "unsure": "in doubt",
    "never_drawn": "never drawn",
}


def describe_logs(report: LogReport) -> list[str]:
    first, last = report.steps
    ranges = [f"`{name}` (from {low:g} to {high:g})" for name, (low, high) in report.score_ranges.items()]
    ungraded = f" {report.ungraded:,} rollouts have none." if report.ungraded else ""
    lines = [
        f"Read {report.rollouts:,} rollouts of steps {first} to {last}, in groups of {report.group_size}.",
        f"The score is {'the mean of ' if ranges[1:] else ''}{' and '.join(ranges)}.{ungraded}",
        f"Matched {report.matched:,}; {report.unmatched:,} unmatched, {report.ambiguous:,} ambiguous.",
        *(f"  {name}: {example}" for name, examples in report.examples.items() for example in examples),
        "",
    ]
    rows = sum(report.statuses.values())
    lines += [f"  {_MEANINGS[name]:<18}{count:>10,}{count / rows:>6.0%}" for name, count in report.statuses.items()]
    if report.equal_groups is None:
        return [*lines, ""]
    waste = f"{report.equal_groups:.0%} of the groups had equal rewards and taught nothing."
    return [*lines, "", f"{waste} They took {report.wasted_share:.0%} of the run's generation."]
