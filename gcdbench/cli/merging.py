"""Runs cells together in this process, so that no cell's last images run alone."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from gcdbench.cli.cells import Cell
from gcdbench.errors import InputError

if TYPE_CHECKING:
    from gcdbench.defenses import Defense
    from gcdbench.experiment.resources import Resources
    from gcdbench.experiment.task import Job
    from gcdbench.settings import Settings

METHOD_FIELDS = ("defense", "attack", "names", "about", "changes")
"""The fields in which the jobs of merged cells may differ."""

type MergedCells = list[list[Cell]]
"""Cells that share their model passes, grouped by defense."""


def can_share_batches(jobs: Sequence["Job"], resources: "Resources") -> bool:
    """Return whether a cell's single run may share its model passes with other attacks' runs.

    A user's attack may fail, and a service may reach its request limit. Either would then leave
    every run unfinished.
    """
    job, *other_jobs = jobs
    if other_jobs or job.attack is None or job.angles or job.race or resources.is_black_box:
        return False
    return _is_builtin(job.attack)


def merge_cells(cells: Sequence[Cell]) -> list[MergedCells]:
    """Partition the cells that can share batches. A part differs in attacks and logit defenses."""
    from gcdbench.experiment.fingerprints import describe_settings, hash_description

    parts = defaultdict[Hashable, dict[Hashable, list[Cell]]](lambda: defaultdict(list))
    for cell in filter(lambda cell: cell.can_share_batches, cells):
        job = cell.jobs[0]
        # Not the overrides, since a method's config can set or interpolate any other setting.
        settings = repr([value for name, value in job if name not in METHOD_FIELDS])
        defense_key = job.names["defense"], hash_description(describe_settings(job.defense))
        part_key = settings, None if _can_share_logits(job.defense) else defense_key
        parts[part_key][defense_key].append(cell)
    return [list(part.values()) for part in parts.values()]


def run_merged_cells(merged_cells: MergedCells) -> None:
    """Run the cells' jobs, and record each cell's outcome.

    After an InputError they have none, so that they are launched separately and only the invalid
    ones fail. Any other error is the outcome of all.
    """
    from gcdbench.experiment.execution import execute_runs

    first_cell, *other_cells = cells = list(chain(*merged_cells))
    task_groups = [[cell.jobs[0] for cell in group] for group in merged_cells]
    with first_cell.record_errors():
        with suppress(InputError):
            resources = first_cell.load_resources()
            statuses = execute_runs(task_groups, resources, first_cell.plan.start_time)
            for cell, status in zip(cells, chain(*statuses), strict=True):
                cell.add_outcome(status)
        return
    for cell in other_cells:
        cell.add_outcome(first_cell.outcomes[-1])


def _can_share_logits(defense: "Defense") -> bool:
    """Return whether runs of `defense` may also share their passes with other defenses' runs."""
    is_stateless = not (defense.gates or defense.needs_fit)  # fitting may add gates
    return is_stateless and defense.score_stages[0].uses_only_logits and _is_builtin(defense)


def _is_builtin(method: "Settings") -> bool:
    from gcdbench.experiment.fingerprints import describe_settings, list_user_classes

    return not list_user_classes(describe_settings(method))
