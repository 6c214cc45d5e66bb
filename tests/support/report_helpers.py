"""Views of a store that the report's tests share."""

from synthetic_runs import assign_query

from gcdbench.report.audit.ci import ThresholdCheck
from gcdbench.report.audit.groups import group_audits
from gcdbench.report.documents.audit_summary import AuditSummary
from gcdbench.report.documents.data import ReportData
from gcdbench.report.results import load_results_frame


def build_successes(success_count):
    return assign_query(10, range(success_count))


def find_tables(store, prefix):
    tables = ReportData.from_source(store).list_tables()
    return [table for table in tables if table.name.startswith(prefix)]


def find_each_table(store, *prefixes):
    """Return the only table of each of `prefixes`, from one pass over the store."""
    tables = find_tables(store, prefixes)
    matches = ([table for table in tables if table.name.startswith(prefix)] for prefix in prefixes)
    return [table for (table,) in matches]


def summarize_audit(store):
    return AuditSummary(group_audits(load_results_frame(store))[0])


def create_check(store, fail_above=None, failed_defenses=()):
    frame = load_results_frame(store)
    runs = frame[frame.kind == "run"]
    return ThresholdCheck(runs, frame, fail_above, True, dict(failed_defenses))
