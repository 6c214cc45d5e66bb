"""The text, HTML and figures of a `Result` and an `Audit` in a notebook."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import rc_context

from gcdbench.errors import InputError
from gcdbench.report.audit.advice import Advice
from gcdbench.report.audit.groups import AuditGroup, group_audits
from gcdbench.report.documents.audit_summary import describe_audits
from gcdbench.report.documents.page import TEMPLATE_ENVIRONMENT
from gcdbench.report.documents.run_summary import collect_warnings
from gcdbench.report.figures import curves
from gcdbench.report.figures.examples import (
    MAX_EXAMPLES,
    Example,
    get_class_names,
    load_examples,
    plot_examples,
)
from gcdbench.report.figures.style import (
    STYLE,
    ReportFigure,
    add_labels_and_legend,
    assign_styles,
    create_figure,
)
from gcdbench.report.results import build_results_frame
from gcdbench.report.tables.audit import build_verdict_table
from gcdbench.report.tables.table import Table, format_interval, format_number
from gcdbench.storage.rows import summarize_rows
from gcdbench.storage.store import Run

OPTIONAL_COUNT_HEADINGS = {"unbilled": "Queries outside the budget", "refused": "Queries rejected"}


def render_result_html(rows: pd.DataFrame) -> str:
    metrics = summarize_rows(rows)
    row = {
        "Images attacked": f"{metrics['attacked']} of {len(rows)}",
        "Attack success rate, % (95% CI)": format_interval(
            metrics["asr"], metrics["asr_low"], metrics["asr_high"]
        ),
        "Mean queries to success": format_number(metrics["avg_queries"], 0),
        "Median": format_number(metrics["median_queries"], 0),
        "Queries outside the ε-ball": str(rows.outside.sum()),
    } | {
        heading: str(rows[key].sum())
        for key, heading in OPTIONAL_COUNT_HEADINGS.items()
        if rows[key].sum()
    }
    return _render_html([], [Table("", "", [], [row], rows)], [])


@rc_context(STYLE)
def plot_result_curve(rows: pd.DataFrame, query_budget: int) -> ReportFigure:
    figure, (axes,) = create_figure("")
    curves.plot_success_curve(axes, curves.get_queries_to_success(rows), query_budget)
    return add_labels_and_legend(figure, "queries", "attack success rate, %")


@rc_context(STYLE)
def plot_result_examples(
    clean_images: np.ndarray,
    adversarial_images: np.ndarray,
    labels: np.ndarray,
    predictions: np.ndarray,
    class_names: Sequence[str] | None = None,
) -> ReportFigure:
    """Plot the first of the images [N,C,H,W], with their labels and the served predictions."""
    examples = map(
        Example,
        clean_images[:MAX_EXAMPLES],
        adversarial_images,
        map(int, labels),
        map(int, predictions),
    )
    return plot_examples(list(examples), class_names)


def render_audit_text(runs: list[Run]) -> str:
    return "\n\n".join(describe_audits(group_audits(build_results_frame(runs))))


def render_audit_html(runs: list[Run]) -> str:
    audits = group_audits(frame := build_results_frame(runs))
    tables = [build_verdict_table(variant) for audit in audits for variant in audit.variants]
    return _render_html(list(map(Advice, audits)), tables, list(collect_warnings(frame)))


@rc_context(STYLE)
def plot_audit_curves(runs: list[Run]) -> ReportFigure:
    frame = build_results_frame(runs)
    return curves.plot_worst_cases(_get_first_audit(frame), assign_styles(frame))


@rc_context(STYLE)
def plot_audit_examples(runs: list[Run]) -> ReportFigure:
    audit = _get_first_audit(build_results_frame(runs))
    return plot_examples(load_examples(audit, list(audit.worst_cases)), get_class_names(audit))


def _get_first_audit(frame: pd.DataFrame) -> AuditGroup:
    if not (audits := group_audits(frame)):
        raise InputError("These runs hold no finished audit.")
    return audits[0]


def _render_html(advice_list: list[Advice], tables: list[Table], warnings: list[str]) -> str:
    template = TEMPLATE_ENVIRONMENT.get_template("notebook.html")
    return template.render(advice_list=advice_list, tables=tables, warnings=warnings)
