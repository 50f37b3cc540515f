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
    """One row for each method and mask, leaving out the columns that no row has."""
    rows = [
        {"Method": method, "Mask": name, **_figures(described, name)}
        for method, described in methods.items()
        for name in described["masks"]
    ]
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    names = 1 + ("Method" in header)
    print_table(header, ([row[title] or "-" for title in header] for row in rows), names)
    print("Rates in %. VR is the verification rate at the given false accept rate.")


def _figures(method: dict[str, Any], name: str) -> dict[str, str]:
    mask, is_whole = method["masks"][name], name == "all"
    probe_time = method.get("seconds_per_probe") if is_whole else None
    rank_1 = (
        None if is_whole and "accuracy" in method else mask.get("identification", {}).get("rank_1")
    )
    return {
        "Genuine": f"{mask['genuine']:,}",
        "Impostor": f"{mask['impostor']:,}",
        "Accuracy": _percent(method.get("accuracy") if is_whole else None),
        "Rank 1": _percent(rank_1),
        "EER": _percent(mask["eer"]),
        **{f"VR@{100 * float(far):g}%": _percent(vr) for far, vr in mask["vr_at_far"].items()},
        "ms/probe": "" if probe_time is None else f"{1000 * probe_time:.2f}",
    }


def _percent(rate: float | None) -> str:
    return "" if rate is None else f"{100 * rate:.2f}"
