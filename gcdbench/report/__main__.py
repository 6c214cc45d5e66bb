import argparse
import sys
from pathlib import Path

from gcdbench.errors import InputError
from gcdbench.report.documents.data import ReportData, TableSize
from gcdbench.report.documents.run_summary import collect_warnings, write_summary
from gcdbench.report.results import select_current
from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.store import Store

OMISSION_HINT = (
    "--samples and --queries pick a table's size. To add a defense to it, run it at that size."
)


def write_report(
    store: Store, output_kind: str | None, table_size: TableSize = (None, None)
) -> None:
    report_data = ReportData.from_source(
        store, write_summary(store) if output_kind in (None, "tables") else None
    )
    report_data.table_size = table_size
    runs = select_current(report_data.frame, "run")
    unfinished_warnings = [
        f"Left out, since it is unfinished: {run.directory}" for run in runs.run[~runs.has_all_rows]
    ]
    for warning in [*store.read_errors, *unfinished_warnings, *collect_warnings(report_data.frame)]:
        print(warning, file=sys.stderr)
    if not any(report_data.tables.values()):
        print(f"There are no results in {store.root}.", file=sys.stderr)
        return
    if table_size != (None, None) and not report_data.paper_tables:
        groups = sorted(set(report_data.cells.comparison_group))
        sizes = dict.fromkeys(f"--samples {g.samples} --queries {g.queries}" for g in groups)
        raise InputError(
            f"{store.root} holds none of the paper's tables at that size. Its complete runs have: "
            f"{'; '.join(sizes) or 'none'}. Choose one, or run that size."
        )
    if omissions := [
        f"{table.name}: {text}" for table in report_data.list_tables() for text in table.omissions
    ]:
        print(*omissions, OMISSION_HINT, sep="\n", file=sys.stderr)
    if output_kind in (None, "tables"):
        report_data.write_tables(store.root / "tables")
        print(f"Wrote {store.root / 'tables'}")
    if output_kind == "tables":
        return
    from gcdbench.report.documents.figure_set import FigureSet  # matplotlib is slow to import
    from gcdbench.report.documents.page import render_page

    figure_set = FigureSet(report_data)
    if output_kind in (None, "figures"):
        figure_set.write(store.root / "figures")
        print(f"Wrote {store.root / 'figures'}")
    if output_kind in (None, "page"):
        write_atomic(store.root / "report.html", render_page(figure_set))
        print(f"Wrote {store.root / 'report.html'}")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m gcdbench.report", description="Write tables, figures and report.html."
    )
    parser.add_argument("directories", nargs="*", type=Path, default=[Path("results/local")])
    output_group = parser.add_mutually_exclusive_group()
    output_group.add_argument("--only", choices=["tables", "figures", "page"])
    output_group.add_argument(
        "--overview", type=Path, help="write just this Markdown page on all directories"
    )
    parser.add_argument("--samples", type=int, help="the images of the paper's Tables 1, 2 and 4")
    parser.add_argument("--queries", type=int, help="their query budget")
    options = parser.parse_args()
    table_size = options.samples, options.queries
    if options.overview and table_size != (None, None):
        parser.error("--samples and --queries do not apply to --overview")
    try:
        for directory in options.directories:
            if not directory.is_dir():
                raise InputError(f"There is no directory {directory}. Give a run's results_dir.")
            if not options.overview:
                write_report(Store(directory), options.only, table_size)
        if options.overview:
            from gcdbench.report.overview.page import write_overview  # imports matplotlib

            write_overview(options.directories, options.overview)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
