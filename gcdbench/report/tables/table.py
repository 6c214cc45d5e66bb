"""A table and its output formats, each of which escapes user-supplied names."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from math import isnan
from textwrap import fill, wrap

import pandas as pd

from gcdbench.report.naming import OUR_ATTACK_MARK, MethodLabel
from gcdbench.report.tables.method_notes import build_method_notes

MISSING_VALUE = "–"
SINGLE_COLUMN_WIDTH = 55
"""Characters that fit one column of a two-column paper."""

MIN_HEADING_WIDTH = 12
"""Characters of a LaTeX heading that always fit on one line."""

LINE_WIDTH = 100
"""Of prose in the console."""

EXPERIMENTAL_NOTE = (
    "Do not deploy a defense marked experimental. Its attack success rate here is only a lower "
    "bound: transfer attacks are known to succeed on most images."
)

OUR_ATTACK_NOTE = f"Attacks marked{OUR_ATTACK_MARK} are gcdbench's own, not published ones."
NOTES_BY_MARK = {"experimental)": EXPERIMENTAL_NOTE, OUR_ATTACK_MARK: OUR_ATTACK_NOTE}

TableRows = list[dict[str, str]]

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--", "\n": " "}
    | {"ε": r"$\varepsilon$", "ξ": r"$\xi$", "σ": r"$\sigma$", "π": r"$\pi$"}
    | {"ℓ": r"$\ell$", "∞": r"$\infty$", "±": r"$\pm$", "×": r"$\times$", "≥": r"$\geq$"}
    | {"†": r"\dag{}"}
)


class Bold(str):
    """A cell that holds the best value of its column."""

    bold = True


@dataclass
class Table:
    name: str
    title: str
    notes: list[str]
    rows: TableRows
    """Cells by heading. A row that starts with an empty cell continues the one above."""
    data: pd.DataFrame
    """The same values as numbers, for the CSV file."""
    wraps_text: bool = False
    """Its cells are sentences or lists, which are left-aligned and may wrap."""
    number: int = 0
    """The number of the corresponding table in the paper, or 0. LaTeX output omits it."""
    omissions: list[str] = field(default_factory=list)
    """Sentences on stored defenses that it has no row for. They are both notes and warnings."""

    def __post_init__(self) -> None:
        """Add the notes on omitted defenses, on methods, and on the marks in its cells."""
        text = " ".join(cell for row in self.grid for cell in row)
        mark_notes = (note for mark, note in NOTES_BY_MARK.items() if mark in text)
        notes = [*self.notes, *self.omissions, *build_method_notes(self.data), *mark_notes]
        self.notes = list(dict.fromkeys(notes))

    @property
    def heading(self) -> str:
        return f"Table {self.number}. {self.title}" if self.number else self.title

    @property
    def grid(self) -> list[list[str]]:
        """The headings, then the rows."""
        header = list(dict.fromkeys(heading for row in self.rows for heading in row))
        return [header, *([row.get(key, MISSING_VALUE) for key in header] for row in self.rows)]

    @property
    def widths(self) -> list[int]:
        return [max(map(len, column)) for column in zip(*self.grid, strict=True)]

    def to_text(self, with_notes: bool = False) -> str:
        widths = self.widths
        padded_lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in self.grid)
        notes = [fill(" ".join(self.notes), LINE_WIDTH)] if with_notes else []
        return "\n".join([self.title, *padded_lines, *notes])

    def to_markdown(self) -> str:
        heading, notes_text = map(escape_markdown, (self.heading, " ".join(self.notes)))
        return f"## {heading}\n\n{format_markdown_grid(self.grid)}\n\n{notes_text}\n"

    def to_latex(self) -> str:
        """Return a float that needs booktabs and graphicx. A wide one spans both columns."""
        headings, *grid_rows = self.grid
        rows = [" & ".join(map(_escape_latex, cells)) + r" \\" for cells in grid_rows]
        header = " & ".join(
            _escape_latex(heading) if self.wraps_text else _format_latex_heading(heading, cells)
            for heading, *cells in zip(headings, *grid_rows, strict=True)
        )
        if any(row.startswith(" &") for row in rows):
            rows[1:] = [r"\addlinespace " * (not row.startswith(" &")) + row for row in rows[1:]]
        value_column_count = len(self.widths) - 1
        column_specifier = (
            rf"p{{{0.7 / value_column_count:.2f}\linewidth}}" if self.wraps_text else "r"
        )
        environment = (
            "table*" if sum(self.widths) + 2 * value_column_count > SINGLE_COLUMN_WIDTH else "table"
        )
        return "\n".join(
            [
                rf"\begin{{{environment}}}[tp]\centering",
                rf"\caption{{{_escape_latex(' '.join([f'{self.title}.', *self.notes]))}}}",
                rf"\label{{tab:{self.name}}}\smallskip\small\setlength{{\tabcolsep}}{{4pt}}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{l{column_specifier * value_column_count}}}\toprule",
                rf"{header} \\ \midrule",
                *rows,
                r"\bottomrule\end{tabular}}",
                f"\\end{{{environment}}}\n",
            ]
        )


def _format_latex_heading(heading: str, cells: list[str]) -> str:
    """Wrap a heading that would widen its column, since a wide table is scaled down."""
    width = max([MIN_HEADING_WIDTH, *map(len, cells)])
    lines = wrap(heading, width, break_long_words=False, break_on_hyphens=False)
    text = r"\\".join(map(_escape_latex, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}r@{{}}}}{text}\end{{tabular}}" if len(lines) > 1 else text


def _escape_latex(cell: str) -> str:
    text = re.sub(
        r"\$\\ell\$(?:\$(\\infty)\$|(\d))", r"$\\ell_\1\2$", cell.translate(_LATEX_ESCAPES)
    )
    text = re.sub(r"(?<![^\s(])-(?=\d)", "$-$", text)  # a minus sign
    text = re.sub(r"(?<=\d) (\$\\pm\$) (?=\d)", r"\1", text)  # a narrower table is scaled less
    return rf"\textbf{{{text}}}" if isinstance(cell, Bold) else text


def escape_markdown(cell: str) -> str:
    text = re.sub(r"[\\`*<>&|\[\]~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell).replace("\n", " ")
    return f"**{text}**" if isinstance(cell, Bold) else text


def format_markdown_grid(grid: list[list[str]]) -> str:
    """Format a Markdown table whose header is the first row of `grid`."""
    header, *rows = grid
    grid_rows = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in grid_rows)


def format_csv(frame: pd.DataFrame) -> str:
    """Format CSV text.

    A leading apostrophe keeps a spreadsheet from running a user's name as a formula.
    """

    def escape_formula(cell: object) -> object:
        is_formula = str(cell).startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if is_formula and not isinstance(cell, int | float) else cell

    escaped_frame = frame.map(escape_formula).rename(columns=escape_formula)
    return escaped_frame.to_csv(index=False, lineterminator="\n", float_format="%.8g")


def describe_omissions(methods: Iterable[MethodLabel], reason: str) -> list[str]:
    """Return a sentence that names `methods` as left out, or none if there are none."""
    titles = [method.title for method in sorted(set(methods))]
    return [f"Left out, {reason}: {'; '.join(titles)}."] if titles else []


def format_number(value: float, decimals: int = 1) -> str:
    return MISSING_VALUE if isnan(value) else f"{value:z.{decimals}f}"


def format_interval(value: float, low: float, high: float, decimals: int = 0) -> str:
    interval_text = f" ({low:.{decimals}f}-{high:.{decimals}f})" if not isnan(low) else ""
    return format_number(value) + interval_text


def format_range(counts: Collection[float]) -> str:
    """Format the least and the greatest of `counts`, or one number if they round to the same."""
    return " to ".join(dict.fromkeys(f"{count:.0f}" for count in (min(counts), max(counts))))


def mark_bold(text: str, is_bold: bool) -> str:
    return Bold(text) if is_bold else text


def format_spread(mean: float, deviation: float, decimals: int = 1) -> str:
    deviation_text = "" if isnan(deviation) else f" ± {deviation:.{decimals}f}"
    return format_number(mean, decimals) + deviation_text


def format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
