"""The style, panel layout and legend that all figures share."""

import io
from collections.abc import Mapping
from itertools import count
from textwrap import fill
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gcdbench.report import published
from gcdbench.report.naming import MethodLabel

# A user's names are text, even with dollar signs in them. Publishers refuse Type 3 fonts.
STYLE: Any = {"text.parse_math": False, "font.size": 9, "pdf.fonttype": 42, "legend.frameon": False}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 9}
FIGURE_WIDTH = 6.0
COLORS = [f"C{color_index}" for color_index in (7, 2, 1, 5, 4, 0, 3, 9, 6, 8)]
LINE_STYLES = ["-", "--", ":", "-."]
FIXED_STYLE_DEFENSES = [*published.DEFENSES, "label_only"]

Styles = Mapping[MethodLabel, dict[str, Any]]


class ReportFigure(Figure):
    """A figure that renders in a notebook without pyplot."""

    def to_bytes(self, file_format: str) -> bytes:
        metadata = {"CreationDate": None} if file_format == "pdf" else None
        with matplotlib.rc_context(STYLE):
            self.savefig(stream := io.BytesIO(), format=file_format, dpi=150, metadata=metadata)
        return stream.getvalue()

    def _repr_png_(self) -> bytes:
        return self.to_bytes("png")


def assign_styles(frame: pd.DataFrame) -> Styles:
    """Give each defense one style for all figures. FIXED_STYLE_DEFENSES always get the same."""
    defenses = sorted(set(frame.defense))
    fixed_indices = {
        defense: FIXED_STYLE_DEFENSES.index(str(defense))
        for defense in defenses
        if str(defense) in FIXED_STYLE_DEFENSES
    }
    # COLORS[0], grey, is reserved for the undefended model.
    free_indices = (
        index for index in count() if index % 10 and index not in fixed_indices.values()
    )
    style_indices = {
        defense: fixed_indices[defense] if defense in fixed_indices else next(free_indices)
        for defense in defenses
    }
    return {
        defense: {"color": COLORS[index % 10], "ls": LINE_STYLES[index // 10 % 4]}
        for defense, index in style_indices.items()
    }


def create_figure(
    title: str, panel_count: int = 1, height: float = 3.2, **options: Any
) -> tuple[ReportFigure, list[Axes]]:
    """Create a figure with up to three panels per row. `height` applies to a single panel."""
    column_count = min(panel_count, 2 if panel_count == 4 else 3)
    row_count = -(-panel_count // column_count)
    figure = ReportFigure(
        (FIGURE_WIDTH, height if panel_count == 1 else 0.9 + 1.6 * row_count), layout="constrained"
    )
    figure.suptitle(fill(title.replace(" ε = ", "\xa0ε\xa0=\xa0"), 80), fontsize=9)
    return figure, [
        figure.add_subplot(row_count, column_count, index + 1, **options)
        for index in range(panel_count)
    ]


def add_labels_and_legend(figure: ReportFigure, x_label: str, y_label: str) -> ReportFigure:
    """Label the axes, and add one legend for all panels below them."""
    lines_by_label = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    legend_lines = {
        label[1:]: line for label, line in lines_by_label.items() if label.startswith(" ")
    }
    last_row_axes = figure.axes[-figure.axes[0].get_gridspec().ncols :]  # type: ignore[union-attr]
    for axes in last_row_axes:
        axes.set_xlabel(x_label)
    figure.supylabel(y_label, fontsize=9)
    if legend_lines:
        column_count = max(1, min(4, 80 // (8 + max(map(len, legend_lines)))))
        figure.set_figheight(figure.get_figheight() + 0.19 * -(-len(legend_lines) // column_count))
        figure.legend(
            legend_lines.values(),
            legend_lines,
            loc="outside lower center",
            ncols=column_count,
            fontsize=8,
        )
    return figure


def get_legend_options(text: str) -> dict[str, Any]:
    """Return a line's legend options. A leading space keeps a label such as `_name` visible."""
    return {"label": f" {text}"}
