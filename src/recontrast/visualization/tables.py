"""Format result tables as Markdown or LaTeX."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tabulate import tabulate

from recontrast.metrics.statistics import ConfidenceInterval

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "−": "$-$"}
_LATEX_ESCAPES |= {symbol: f"${symbol}$" for symbol in "<>|"} | {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}


class TextTable(NamedTuple):
    """A table of formatted cells, with optional footnotes in `notes`."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def to_markdown(self) -> str:
        """Return a Markdown table followed by `notes`."""
        table = self._format_cells("github", _escape_markdown)
        return "\n".join([table, *([""] if self.notes else []), *map(_escape_markdown, self.notes)]) + "\n"

    def to_latex(self) -> str:
        """Return a `tabular` environment that requires the booktabs package, with `notes` as comments."""
        # `latex_booktabs` would escape the cells again, so replace the rules of `latex_raw`.
        table = self._format_cells("latex_raw", _escape_latex)
        for rule in ("top", "mid", "bottom"):
            table = table.replace(r"\hline", rf"\{rule}rule", 1)
        return "\n".join([table, *(f"% {' '.join(note.split())}" for note in self.notes)]) + "\n"

    def _format_cells(self, table_format: str, escape: Callable[[str], str]) -> str:
        header, *rows = ([escape(cell) for cell in row] for row in (self.header, *self.rows))
        return tabulate(rows, header, tablefmt=table_format, disable_numparse=True, stralign=None)


def format_interval(estimate: ConfidenceInterval, decimals: int, *, signed: bool = False) -> str:
    """Format `estimate` as in `20.96 [20.11, 21.80]`, omitting the parts that are NaN."""
    mean, low, high = (f"{value:{'+' if signed else ''}z.{decimals}f}" for value in estimate)
    return "" if math.isnan(estimate.mean) else mean if math.isnan(estimate.low) else f"{mean} [{low}, {high}]"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\|*`]|<(?=\S)|(?<=\])\(|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))
    return re.sub(r"(?<![\w])-(?=\d)", "$-$", escaped)
