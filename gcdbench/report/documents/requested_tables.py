"""The files with which a command that has `baselines` ends."""

from dataclasses import replace

import pandas as pd

from gcdbench.report.documents.data import write_table
from gcdbench.report.tables.paper.layout import build_paper_tables
from gcdbench.report.tables.rates import aggregate_cells
from gcdbench.storage.store import Store


def write_requested_tables(store: Store, results: pd.DataFrame, failed_defenses: list[str]) -> str:
    """Write the paper's tables of one command's `results`, and return the console text."""
    text_blocks, directory = [], store.root / "tables"
    failures = [f"Failed to run: {'; '.join(failed_defenses)}."] * bool(failed_defenses)
    for source in build_paper_tables(results, aggregate_cells(results)):
        omissions = [*source.omissions, *failures]
        table = replace(source, omissions=omissions, has_size_in_name=True).build_table()
        write_table(table, directory)
        written_text = f"Wrote {directory / table.name}.tex, .md and .csv"
        text_blocks += [table.to_text(), *omissions, written_text]
    return (
        "\n".join(text_blocks) or "No table was written: none of the paper's attacks is complete."
    )
