"""Short notes on data files: what intake found, and which cells were guarded against formulas."""

from filterloop.records.intake import IntakeReport, describe_set_aside


def describe_replies(report: IntakeReport, kind: str) -> list[str]:
    held_out = f", {report.test} held out" if report.test else ""
    counts = f"{kind.capitalize()}: {report.train} to train on{held_out}."
    return [counts, *describe_set_aside(report.set_aside), *report.warnings]


def describe_intake(report: IntakeReport) -> list[str]:
    sets = [
        f"{count} {name if name == 'validation' else f'validation ({name})'}"
        for name, count in report.validation.items()
    ]
    counts = [f"{report.train} train", *(sets or ["no validation"]), f"{report.test or 'no'} test"]
    return [f"Samples: {', '.join(counts)}.", *describe_set_aside(report.set_aside), *report.warnings]


def guard_notes(guarded_cells: int) -> list[str]:
    note = (
        f"An apostrophe keeps {guarded_cells} cells from running as formulas in a spreadsheet. filterloop reads them "
        "without it, but other programs may not: for those, add --no-formula-guard."
    )
    return [note] if guarded_cells else []
