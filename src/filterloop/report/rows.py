"""A table with notes, in a terminal."""

from collections.abc import Collection

from rich import box
from rich.console import Console
from rich.table import Table

from filterloop.report.text import printable


def print_rows(rows: list[dict[str, str]], notes: list[str], to_the_left: Collection[str]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in rows[0]:
        table.add_column(heading, justify="left" if heading in to_the_left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row.values()))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print(printable("\n".join(notes)), soft_wrap=True)
