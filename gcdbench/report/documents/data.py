"""The audits and tables that a set of results supports."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from gcdbench.report.audit.groups import AuditGroup, filter_reportable_defenses, group_audits
from gcdbench.report.results import load_results_frame
from gcdbench.report.tables.angles import build_angle_tables
from gcdbench.report.tables.audit import build_audit_tables
from gcdbench.report.tables.clean import build_table3, build_utility_table, group_clean_metrics
from gcdbench.report.tables.contrasts import build_contrast_tables
from gcdbench.report.tables.paper.comparison import build_paper_comparison
from gcdbench.report.tables.paper.layout import PaperTable, build_paper_tables
from gcdbench.report.tables.protocol_gaps import build_protocol_gap_tables
from gcdbench.report.tables.rates import (
    aggregate_cells,
    build_attack_table,
    drop_early_stopping_artifacts,
    group_additional_attacks,
)
from gcdbench.report.tables.sweeps import Sweep, build_sweeps
from gcdbench.report.tables.table import Table, escape_markdown, format_csv
from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.store import Run, Store

VERDICTS_FILE = "verdicts.json"
LATEX_PREAMBLE = r"""\documentclass[twocolumn]{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
"""

type TableSize = tuple[int | None, int | None]
"""The images and the query budget of the paper's tables. None selects a value automatically."""


@dataclass
class ReportData:
    frame: pd.DataFrame
    note: str = ""
    """The text of a store's NOTE.txt."""
    failed_defenses: dict[str, str] = field(default_factory=dict)
    """The error message of each defense that failed in the store's last audit command."""
    table_size: TableSize = (None, None)

    @classmethod
    def from_source(
        cls, source: Store | list[Run], frame: pd.DataFrame | None = None
    ) -> "ReportData":
        frame = load_results_frame(source) if frame is None else frame
        if not isinstance(source, Store):
            return cls(frame)
        note_paths = source.root.glob("NOTE.txt")
        words = (
            word for path in note_paths for word in path.read_text("utf-8-sig", "replace").split()
        )
        return cls(frame, " ".join(words), _read_failed_defenses(source))

    @cached_property
    def cells(self) -> pd.DataFrame:
        return aggregate_cells(self.frame)

    @cached_property
    def audits(self) -> list[AuditGroup]:
        return list(filter(None, map(filter_reportable_defenses, group_audits(self.frame))))

    @cached_property
    def paper_tables(self) -> list[PaperTable]:
        return build_paper_tables(self.frame, self.cells, *self.table_size)

    @cached_property
    def sweeps(self) -> list[Sweep]:
        return list(build_sweeps(self.cells, self.audits))

    @cached_property
    def tables(self) -> dict[str, list[Table]]:
        """All tables, by topic."""
        clean_metrics = list(group_clean_metrics(self.frame[self.frame.current]))
        paper_tables = [
            table
            for source in self.paper_tables
            for table in (*build_paper_comparison(source), source.build_table())
        ]
        paper_tables += [table for source in clean_metrics for table in build_table3(*source)]
        cell_indices = drop_early_stopping_artifacts(self.cells).index.append(
            [source.cells.index for source in self.paper_tables]
        )
        return {
            "verdicts": [table for audit in self.audits for table in build_audit_tables(audit)],
            "prices": [build_utility_table(*source) for source in clean_metrics],
            "sweeps": [sweep.build_table() for sweep in self.sweeps],
            "attacks": [
                build_attack_table(*source) for source in group_additional_attacks(self.cells)
            ],
            "paper": [
                *sorted(paper_tables, key=lambda table: table.number),
                *build_protocol_gap_tables(self.cells),
            ],
            "tests": list(build_contrast_tables(self.cells.loc[cell_indices.unique()])),
            "angles": list(build_angle_tables(self.frame)),
        }

    def list_tables(self) -> list[Table]:
        return [table for topic_tables in self.tables.values() for table in topic_tables]

    def render_markdown(self) -> str:
        """Return all tables as one page."""
        heading = f"# Tables\n\n{escape_markdown(self.note)}\n"
        return "\n".join([heading, *(table.to_markdown() for table in self.list_tables())])

    def write_tables(self, directory: Path) -> None:
        tables = self.list_tables()
        for table in tables:
            write_table(replace(table, notes=[*table.notes, *filter(None, [self.note])]), directory)
        input_commands = "".join(f"\\input{{{table.name}.tex}}\\clearpage\n" for table in tables)
        write_atomic(directory / "all.tex", f"{LATEX_PREAMBLE}{input_commands}\\end{{document}}\n")
        write_atomic(directory / "README.md", self.render_markdown())


def write_table(table: Table, directory: Path) -> None:
    """Write `table` as CSV, Markdown and LaTeX."""
    texts = {"csv": format_csv(table.data), "md": table.to_markdown(), "tex": table.to_latex()}
    for suffix, text in texts.items():
        write_atomic(directory / f"{table.name}.{suffix}", text)


def _read_failed_defenses(store: Store) -> dict[str, str]:
    try:
        return dict(json.loads((store.root / VERDICTS_FILE).read_bytes())["failed_defenses"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # absent, or an older release's
        return {}
