"""Results at a glance, for terminals and notebooks."""

from collections.abc import Mapping
from html import escape
from typing import Any

UNITS = "Rates in %. VR is the verification rate at the given false accept rate."

_NAMES = ("Method", "Mask")


class Results(dict[str, Any]):
    """What `run` and `evaluate` return: a dictionary of plain JSON that shows as a table.

    ``dict(results)`` shows every key.
    """

    def __repr__(self) -> str:
        if not (table := self._table()):
            return super().__repr__()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if title in _NAMES else cell.rjust(width)
                for cell, width, title in zip(row, widths, table[0], strict=True)
            )
            for row in table
        ]
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str | None:
        if not (table := self._table()):
            return None
        sides = ["left" if title in _NAMES else "right" for title in table[0]]

        def row(cells: list[str], tag: str) -> str:
            aligned = zip(cells, sides, strict=True)
            return "".join(f'<{tag} style="text-align:{s}">{escape(c)}</{tag}>' for c, s in aligned)

        body = "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in table[1:])
        # The classes keep MathJax from typesetting a name such as $x$.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table><thead><tr>{row(table[0], 'th')}</tr></thead><tbody>{body}</tbody></table>"
            f"<small>{'<br>'.join(map(escape, self._notes()))}</small></div>"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _table(self) -> list[list[str]] | None:
        """None once the user has taken out something that the table needs."""
        try:
            header, rows = summary_table(self.get("methods", {"": self}))
        except (KeyError, IndexError):
            return None
        return [header, *rows]

    def _notes(self) -> list[str]:
        notes = [UNITS, *failure_notes(self), *self.get("protocol", {}).get("notes", ())]
        if skipped := self.get("skipped"):
            notes.append(f"Images left out because they cannot be used: {len(skipped):,}.")
        return notes


def failure_notes(method: Mapping[str, Any]) -> list[str]:
    kinds = {"acquire": "probes", "enrol": "models"}
    return [
        f"Failures to {verb} ({samples} with no score, which the rates leave out): {count:,}."
        for verb, samples in kinds.items()
        if (count := method.get(f"failures_to_{verb}"))
    ]


def summary_table(methods: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each method and mask, without the columns that no row has."""
    rows = [
        {"Method": method, "Mask": name, **_figures(described, name)}
        for method, described in methods.items()
        for name in described["masks"]
    ]
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    return header, [[row[title] or "-" for title in header] for row in rows]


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
