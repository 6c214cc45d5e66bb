"""Selects and plots the figures of a set of results."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from matplotlib import rc_context

from gcdbench.report.documents.data import ReportData
from gcdbench.report.figures import angles, curves
from gcdbench.report.figures.style import STYLE, ReportFigure, Styles, assign_styles
from gcdbench.report.tables.angles import group_traces
from gcdbench.report.tables.rates import (
    MIN_FILL_RATIO,
    compute_fill_ratio,
    group_additional_attacks,
)
from gcdbench.storage.atomic import write_atomic

NamedFigureIterator = Iterator[tuple[str, ReportFigure]]


@dataclass
class FigureSet:
    report_data: ReportData

    @cached_property
    def styles(self) -> Styles:
        return assign_styles(self.report_data.frame)

    @cached_property
    @rc_context(STYLE)
    def figures(self) -> dict[str, dict[str, ReportFigure]]:
        """All figures, by topic and then by name."""
        figures_by_topic = {
            "sweeps": self._plot_sweeps(),
            "attacks": self._plot_attacks(),
            "angles": self._plot_angles(),
            "audits": self._plot_audits(),
            "paper": self._plot_paper_tables(),
        }
        return {topic: dict(named_figures) for topic, named_figures in figures_by_topic.items()}

    def write(self, directory: Path) -> None:
        for name, figure in (pair for topic in self.figures.values() for pair in topic.items()):
            for file_format in ("png", "pdf"):
                write_atomic(directory / f"{name}.{file_format}", figure.to_bytes(file_format))

    def _plot_audits(self) -> NamedFigureIterator:
        for audit in self.report_data.audits:
            if not audit.is_partial:
                yield f"verdicts-{audit.name}", curves.plot_worst_cases(audit, self.styles)

    def _plot_sweeps(self) -> NamedFigureIterator:
        plot_functions = {"eps": curves.plot_eps_sweep, "tradeoff": curves.plot_tradeoff}
        return (
            (sweep.name, plot_functions[sweep.kind](sweep, self.styles))
            for sweep in self.report_data.sweeps
        )

    def _plot_attacks(self) -> NamedFigureIterator:
        for name, title, cells in group_additional_attacks(self.report_data.cells):
            if compute_fill_ratio(cells) >= MIN_FILL_RATIO:
                yield f"queries-{name}", curves.plot_attack_curves(title, cells, self.styles)

    def _plot_paper_tables(self) -> NamedFigureIterator:
        for table in (table for table in self.report_data.paper_tables if table.number < 4):
            yield (
                f"queries-table{table.name}",
                curves.plot_attack_curves(table.title, table.cells, self.styles),
            )

    def _plot_angles(self) -> NamedFigureIterator:
        for comparison_group, traces in group_traces(self.report_data.frame):
            arguments = comparison_group.title, traces, self.styles
            yield f"figure1-{comparison_group.name}", angles.plot_polar_histograms(*arguments)
            yield f"figure2-{comparison_group.name}", angles.plot_trajectories(*arguments)
            yield f"theorem-{comparison_group.name}", angles.plot_theorem(*arguments)
