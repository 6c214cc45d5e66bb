"""Detects a change in a user's code by recomputing some stored rows before they are reused.

Rounding may change the end of a long attack, so in float32 a row that differs only after query 100
counts only if a second row differs. No row is recomputed for a random model, whose clean scores go
through a permutation test at the 0.1% level instead; see revisions.py.
"""

from collections.abc import Collection, Sequence
from math import inf, isclose

import torch

from gcdbench.attacks import Distill
from gcdbench.experiment.attacking import RowCheck, recompute_rows
from gcdbench.experiment.fingerprints import describe_settings, list_user_classes
from gcdbench.experiment.reuse import ResultResolver
from gcdbench.experiment.revisions import get_tolerance
from gcdbench.experiment.task import Task
from gcdbench.runtime.context import EvaluationContext
from gcdbench.storage.rows import Row
from gcdbench.storage.store import Run

CHECKED_ROW_COUNT = 3
STABLE_QUERY_COUNTS = {torch.float64: inf, torch.float32: 100}
"""Rounding is not expected to change an attack's outcome within this many queries."""


def find_changed_tasks(resolver: ResultResolver, tasks: Sequence[Task]) -> list[Task]:
    """Recompute some stored rows of each task that involves a user's code.

    Returns:
        The tasks whose rows differ by more than rounding explains.
    """
    resources, context = resolver.resources, resolver.resources.context
    if context.model.random or resources.model_kind == "temporary":
        return []
    changed_tasks, checks, run_directories = [], [], set()
    # Recomputing a row of Distill would resend its pool and retrain its student.
    cheap_tasks = [task for task in tasks if type(task.attack) is not Distill]
    for task in cheap_tasks or tasks:
        has_user_method = list_user_classes(
            [describe_settings(task.defense), describe_settings(task.trial.attack)]
        )
        # A black-box model gets no request for the rows of the command that it resumes.
        is_checked = has_user_method and (task.reuse or not resources.is_black_box)
        if not (is_checked or resources.model_kind == "module"):
            continue
        location = resolver.locate_run(task)
        if location.path in resources.verified_runs:
            continue
        run_directories.add(location.path)
        rows = resolver.read_reusable_rows(location, task)
        is_comparable = resources.model_kind == "module" and (
            task.protocol == "strict" or task.defense.preserves_label
        )
        if rows and is_comparable and _has_correct_mask_changed(context, rows):
            changed_tasks.append(task)
            continue
        is_resumed = (
            location.path in location.compatible_manifests and not Run(location.path).has_all_rows
        )
        if checked_rows := _select_checked_rows(rows, is_resumed):
            checks.append(RowCheck(task, rows, checked_rows))
    for check, recomputed_rows in zip(checks, recompute_rows(resources, checks), strict=True):
        if _have_rows_changed(check.checked_rows, recomputed_rows, context.model.dtype):
            changed_tasks.append(check.task)
    if not changed_tasks:
        resources.verified_runs |= run_directories
    return changed_tasks


def _has_correct_mask_changed(context: EvaluationContext, rows: Sequence[Row]) -> bool:
    """Compare `attacked` with new predictions: formats 1 and 2 store no reference predictions."""
    logits = context.logits(max(row.image for row in rows) + 1)
    top_two_logits = logits.topk(2).values
    is_decisive = (top_two_logits[:, 0] - top_two_logits[:, 1] > get_tolerance(context)).tolist()
    predictions = logits.argmax(1).tolist()
    return any(
        is_decisive[row.image] and row.attacked != (predictions[row.image] == row.label)
        for row in rows
    )


def _select_checked_rows(rows: Collection[Row], is_resumed: bool) -> list[Row]:
    """Select the stored rows to recompute: the median and the slowest success, then failures.

    A resumed run gets only its cheapest row, so that repeated interruptions still make progress.
    """
    attacked_rows = sorted((row for row in rows if row.attacked), key=lambda row: row.queries)
    if is_resumed:
        return attacked_rows[:1]
    successes = [row for row in attacked_rows if row.success]
    preferred_rows = [successes[(len(successes) - 1) // 2], successes[-1]] if successes else []
    failures = [row for row in reversed(attacked_rows) if not row.success]
    return list(dict.fromkeys([*preferred_rows, *failures, *successes]))[:CHECKED_ROW_COUNT]


def _have_rows_changed(
    stored_rows: Sequence[Row], recomputed_rows: Sequence[Row], dtype: torch.dtype
) -> bool:
    """Return whether recomputed rows differ from the stored ones by more than rounding explains.

    One rounding error can change the rest of a long attack. So a late difference counts only if
    most rows have one.
    """
    divergence_queries = [
        _find_divergence(*pair) for pair in zip(stored_rows, recomputed_rows, strict=True)
    ]
    divergences = [query for query in divergence_queries if query is not None]
    if any(query <= STABLE_QUERY_COUNTS.get(dtype, 0) for query in divergences):
        return True
    return len(divergences) > max(1, len(stored_rows) / 2)


def _find_divergence(first_row: Row, second_row: Row) -> int | None:
    """Return the first query at which two rows of one image disagree, or None if they agree."""
    if first_row.attacked != second_row.attacked:
        return 0
    query_limit = min((row.queries for row in (first_row, second_row) if row.stopped), default=inf)
    successes = [
        row for row in (first_row, second_row) if row.success and row.queries <= query_limit
    ]
    is_same_success = (
        len(successes) == 2
        and first_row.queries == second_row.queries
        and isclose(first_row.distance or 0, second_row.distance or 0, rel_tol=1e-2)
    )
    return None if is_same_success else min((row.queries for row in successes), default=None)
