"""Converts the rows of a compatible run to another query budget and repeat count."""

from math import ceil

from gcdbench.engine.trial import Trial
from gcdbench.storage.rows import Row


def convert_row(row: Row, source_repeats: int, trial: Trial) -> Row:
    """Convert a row of a compatible run to the row that `trial` would record.

    Args:
        row: From a run with any query budget. A failure that ended before the budget of `trial`
            is returned as stopped.
        source_repeats: The number of times that the row's attack queried each point.
        trial: The trial to convert to.
    """
    if not row.attacked:
        return row
    attack, budget = trial.attack, trial.attack.get_query_budget(trial.queries)
    row = _truncate_row(_convert_repeats(row, source_repeats, trial), budget)
    return row._replace(
        stopped=not row.success and row.queries < budget,
        first_steps=attack.count_steps(row.first_queries) if row.first_queries else 0,
        unbilled=ceil(row.queries / attack.repeats) if attack.needs_clean_scores else 0,
    )


def _convert_repeats(row: Row, source_repeats: int, trial: Trial) -> Row:
    """Compatible runs differ in `repeats` only without noise, so a point's answers are equal."""
    target_repeats = trial.attack.repeats
    if source_repeats == target_repeats:
        return row
    if trial.protocol == "paper":  # a point is judged after its last repeat
        query_count = row.queries // source_repeats * target_repeats
    else:
        point_count = ceil(row.queries / source_repeats)
        query_count = (point_count - 1) * target_repeats + (1 if row.success else target_repeats)
    return row._replace(
        queries=query_count,
        first_queries=query_count if row.success else 0,
        overflow_query=row.overflow_query // source_repeats * target_repeats,
        outside=_keep_if_zero(row.outside),
    )


def _truncate_row(row: Row, budget: int) -> Row:
    if row.queries <= budget:
        return row
    first_queries = row.first_queries if row.first_queries <= budget else 0
    return row._replace(
        success=False,
        distance=None,
        queries=budget,
        first_queries=first_queries,
        confirm_draws=_keep_if_zero(row.confirm_draws) if first_queries else 0,
        outside=_keep_if_zero(row.outside),
        refused=_keep_if_zero(row.refused),
        overflow_query=row.overflow_query if row.overflow_query <= budget else 0,
    )


def _keep_if_zero(total: int | None) -> int | None:
    """Return a counter for a part of a row: 0 if its `total` is 0, and otherwise unknown."""
    return 0 if total == 0 else None
