"""The command line's tables of the requested results."""

from collections.abc import Iterator
from math import nan
from typing import Any

import pandas as pd

from gcdbench.report import published
from gcdbench.report.comparison_group import format_eps
from gcdbench.report.results import select_current
from gcdbench.report.tables.angles import build_angle_tables
from gcdbench.report.tables.clean import build_utility_table, group_clean_metrics
from gcdbench.report.tables.paper.comparison import build_paper_comparison
from gcdbench.report.tables.paper.layout import build_paper_tables
from gcdbench.report.tables.rates import aggregate_cells, format_rate
from gcdbench.report.tables.table import MISSING_VALUE, Table, format_number


def describe_results(frame: pd.DataFrame) -> Iterator[str]:
    """Yield blocks of text. Under early stopping only winning runs complete, so none is listed."""
    runs = select_current(frame, "run")
    if not (runs.has_all_rows & ~runs.complete).any():
        cells = aggregate_cells(frame)
        for comparison_group, group_cells in cells.groupby("comparison_group"):
            rows = map(
                _build_run_row, group_cells.sort_values(["defense", "attack", "eps"]).itertuples()
            )
            yield Table("", comparison_group.title, [], list(rows), group_cells).to_text()
        for source in build_paper_tables(frame, cells):
            if source.comparison_group.queries != published.QUERY_BUDGET:
                continue
            for table in build_paper_comparison(source):
                if table.name.startswith("beside"):
                    yield table.to_text(with_notes=True)
    yield from (
        build_utility_table(*source).to_text()
        for source in group_clean_metrics(select_current(frame, "price"))
    )
    yield from (table.to_text() for table in build_angle_tables(frame))
    for run in runs.run[~runs.has_all_rows]:
        yield f"{run.directory.name}: {len(run.rows)} of {run.manifest['samples']} images so far."


def _build_run_row(cell: Any) -> dict[str, str]:
    has_outside_counts = all(run.rows.outside.notna().all() for run in cell.runs)
    query_counts = {
        key: sum(run.rows[key].sum() for run in cell.runs) for key in ("unbilled", "refused")
    }
    return {
        "defense": cell.defense.marked_name,
        "attack": cell.attack.marked_name,
        "loss": cell.record["loss"] or "-",
        "attacked": format_number(cell.attacked, 0),
        "asr (± sd of seeds)" if cell.seeds > 1 else "asr (95%)": format_rate(cell),
        "avg_queries": format_number(cell.avg_queries, 0),
        "median": format_number(cell.median_queries, 0),
        **(
            {"asr_first": format_number(cell.asr_first)}
            if cell.protocol == "strict"
            else {"avg_queries_paper": format_number(cell.avg_queries_paper, 0)}
        ),
        "accuracy": format_number(cell.price.get("accuracy", nan)),
        "acc_drop": format_number(cell.price.get("acc_drop", nan)),
        "threat": f"{cell.norm} {format_eps(cell.eps, cell.norm)}",
        "outside": str(sum(run.rows.outside.sum() for run in cell.runs))
        if has_outside_counts
        else MISSING_VALUE,
        **({"overflowed": f"{cell.overflowed:.1f}%"} if cell.overflowed > 0 else {}),
    } | {key: str(count) for key, count in query_counts.items() if count}
