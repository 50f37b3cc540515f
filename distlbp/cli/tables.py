"""Results as tables on standard output."""

from collections.abc import Iterable, Sequence
from typing import Any

from distlbp.cli.console import printable


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> None:
    """The first `names` columns are text, and the others numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, title in enumerate(header):
        table.add_column(Text(title), justify="left" if position < names else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # Never narrowed to the terminal, which would cut figures short.
    Console(width=10_000).print(table)


def print_results(methods: dict[str, Any]) -> None:
    from distlbp.results import Results

    results = Results(methods=methods)
    header, *rows = results.table()
    print_table(header, rows, names=1 + ("Method" in header))
    print(*results.notes(), sep="\n")
