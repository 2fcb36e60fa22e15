"""What someone should know of a file of copied rows."""


def guard_notes(guarded_cells: int) -> list[str]:
    note = (
        f"An apostrophe keeps {guarded_cells} cells from running as formulas in a spreadsheet. filterloop reads them "
        "without it, but other programs may not: for those, add --no-formula-guard."
    )
    return [note] if guarded_cells else []
