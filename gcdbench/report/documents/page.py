"""Renders report.html, a self-contained page."""

from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context

from gcdbench.report.audit.advice import Advice
from gcdbench.report.audit.recommendation import RECOMMENDATION_RULES
from gcdbench.report.documents.audit_summary import AuditSummary
from gcdbench.report.documents.data import ReportData
from gcdbench.report.documents.figure_set import FigureSet
from gcdbench.report.documents.run_summary import collect_warnings
from gcdbench.report.figures.examples import get_class_names, load_examples, plot_examples
from gcdbench.report.figures.style import STYLE
from gcdbench.report.results import select_current
from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.store import Run, Store

TEMPLATE_ENVIRONMENT = Environment(
    loader=PackageLoader("gcdbench.report"), autoescape=True, undefined=StrictUndefined
)
TEMPLATE_ENVIRONMENT.filters["png"] = lambda figure: b64encode(figure.to_bytes("png")).decode()
TEMPLATE_ENVIRONMENT.globals["recommendation_rules"] = RECOMMENDATION_RULES


def write_page(source: Store | list[Run], path: str | Path) -> None:
    write_atomic(Path(path), render_page(FigureSet(ReportData.from_source(source))))


@rc_context(STYLE)
def render_page(figure_set: FigureSet, first_audit_name: str | None = None) -> str:
    """The page opens with the complete audit of that name, or else with the first one."""
    report_data = figure_set.report_data
    audits = [audit for audit in report_data.audits if not audit.is_partial]
    audits.sort(key=lambda audit: audit.name != first_audit_name)
    summaries = [AuditSummary(audit, report_data.failed_defenses) for audit in audits[:1]]
    summaries += map(AuditSummary, audits[1:])
    examples = load_examples(audits[0], summaries[0].example_defenses) if audits else []
    return TEMPLATE_ENVIRONMENT.get_template("page.html").render(
        summaries=summaries,
        partial_advice=next(map(Advice, report_data.audits), None),
        examples=examples and plot_examples(examples, get_class_names(audits[0])),
        report_data=report_data,
        figures=figure_set.figures,
        warnings=[*_describe_missing_results(report_data), *collect_warnings(report_data.frame)],
        glossary={
            group: _build_glossary(report_data.frame[group]) for group in ("defense", "attack")
        },
    )


def _describe_missing_results(report_data: ReportData) -> Iterator[str]:
    for name, message in report_data.failed_defenses.items():
        yield f"The requested defense {name} failed in the last audit: {message}"
    runs = select_current(report_data.frame, "run")
    if titles := [defense.title for defense in sorted(set(runs.defense[~runs.has_all_rows]))]:
        yield f"Unfinished runs are left out, against: {'; '.join(titles)}."


def _build_glossary(methods: pd.Series) -> dict[tuple[str, str], str]:
    return {
        (method.display_name, method.name): method.explanation
        for method in sorted(methods.dropna())
    }
