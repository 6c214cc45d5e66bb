"""The files and the console text with which an audit command ends."""

from gcdbench.report.audit.ci import ThresholdCheck
from gcdbench.report.documents.audit_summary import describe_audits
from gcdbench.report.documents.data import VERDICTS_FILE, ReportData
from gcdbench.report.documents.figure_set import FigureSet
from gcdbench.report.documents.page import render_page
from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.store import Store


def write_audit_outputs(store: Store, check: ThresholdCheck) -> str:
    """Write verdicts.json and report.html into `store`, and return the console text."""
    write_atomic(store.root / VERDICTS_FILE, check.to_json())
    text_blocks = [*describe_audits(check.audits, check.failed_defenses), *check.warnings]
    page_path = store.root / "report.html"
    # A page from an earlier command must not outlive a failure.
    if check.audits or check.failed_defenses:
        first_audit_name = check.audits[0].name if check.audits else None
        figure_set = FigureSet(ReportData.from_source(store, check.stored_results))
        write_atomic(page_path, render_page(figure_set, first_audit_name))
        text_blocks.append(f"Wrote {page_path} and {VERDICTS_FILE}")
    return "\n\n".join(text_blocks)
