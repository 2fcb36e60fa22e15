"""What intake found, in a few lines."""

from filterloop.records.intake import IntakeReport, describe_set_aside


def describe_replies(report: IntakeReport, kind: str) -> list[str]:
    held_out = f", {report.test} held out" * bool(report.test)
    counts = f"{kind.capitalize()}: {report.train} to train on{held_out}."
    return [counts, *describe_set_aside(report.set_aside), *report.warnings]


def describe_intake(report: IntakeReport) -> list[str]:
    sets = [
        f"{count} {name if name == 'validation' else f'validation ({name})'}"
        for name, count in report.validation.items()
    ]
    counts = [f"{report.train} train", *(sets or ["no validation"]), f"{report.test or 'no'} test"]
    return [f"Samples: {', '.join(counts)}.", *describe_set_aside(report.set_aside), *report.warnings]
