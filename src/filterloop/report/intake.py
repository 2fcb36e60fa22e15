"""What intake found, in a few lines."""

from filterloop.records.samples import IntakeReport, describe_set_aside


def describe_intake(report: IntakeReport) -> list[str]:
    sets = [
        f"{count} {name if name == 'validation' else f'validation ({name})'}"
        for name, count in report.validation.items()
    ]
    counts = [f"{report.train} train", *(sets or ["no validation"]), f"{report.test or 'no'} test"]
    return [f"Samples: {', '.join(counts)}.", *describe_set_aside(report.set_aside), *report.warnings]
