"""Computes the missing results of tasks."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from gcdbench.attacks.threat import ThreatModel
from gcdbench.experiment.attacking import complete_runs
from gcdbench.experiment.baselines import copy_shipped_rows, load_shipped_cost
from gcdbench.experiment.checks import validate_task
from gcdbench.experiment.image_counts import count_clean_samples, list_image_indices
from gcdbench.experiment.notices import build_reuse_notice
from gcdbench.experiment.resolution import prepare_task, resolve_tasks
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.reuse import ResultLocation, ResultResolver
from gcdbench.experiment.run_writer import RunWriter
from gcdbench.experiment.task import Task
from gcdbench.experiment.white_box import complete_audit_runs
from gcdbench.metrics import gradient_angles
from gcdbench.metrics.utility_cost import measure_utility_cost
from gcdbench.storage.records import write_record


class TaskStatus(TypedDict, total=False):
    """The outcome of a task: its stored result or the reason to skip it, and any notice."""

    stored: str
    """A run's directory, or the file of an angle trace or of a utility cost."""
    skipped: str
    notice: str


def execute_tasks(tasks: Sequence[Task], resources: Resources, start_time: str) -> list[TaskStatus]:
    """Compute or reuse the results of tasks that differ only in their attacks.

    Args:
        tasks: The tasks of one defense.
        resources: Their model and images.
        start_time: The time at which their command began.

    Returns:
        A status for each task.
    """
    first_task = tasks[0]
    if first_task.attack and not first_task.angles:
        return execute_runs([tasks], resources, start_time)[0]
    validate_task(first_task, resources)
    resolver = resolve_tasks(tasks, resources, start_time)[0]
    if first_task.attack:
        return [{"stored": str(_compute_angles(resolver, task))} for task in tasks]
    cost_location = _compute_utility_cost(resolver, first_task)
    status = TaskStatus(stored=str(cost_location.path))
    if notice := build_reuse_notice(resolver, cost_location):
        status["notice"] = notice
    return [status]


def execute_runs(
    task_groups: Sequence[Sequence[Task]], resources: Resources, start_time: str
) -> list[list[TaskStatus]]:
    """Like `execute_tasks`, for the runs of several defenses, which share their model passes.

    The groups may differ only in their defenses and attacks.
    """
    all_statuses: list[list[TaskStatus]] = [[{} for _ in tasks] for tasks in task_groups]
    statuses_by_scope = defaultdict[object, dict[RunWriter, TaskStatus]](dict)
    for tasks, statuses in zip(task_groups, all_statuses, strict=True):
        validate_task(tasks[0], resources)
        resolver, prepared_tasks, skip_reasons = resolve_tasks(tasks, resources, start_time)
        cost_location = _compute_utility_cost(resolver, tasks[0])
        reasons_by_threat = defaultdict[ThreatModel, dict[str, str]](dict)
        for index, reason in skip_reasons.items():
            task, statuses[index]["skipped"] = tasks[index], reason
            reasons_by_threat[task.trial.attack.threat][task.names["attack"]] = reason
        tasks_by_threat = defaultdict[ThreatModel, dict[int, Task]](dict)
        for index, task in prepared_tasks.items():
            tasks_by_threat[task.trial.attack.threat][index] = task
        for threat, group in tasks_by_threat.items():
            reasons = reasons_by_threat[threat]
            writers = _register_runs(resolver, list(group.values()), cost_location, reasons)
            # Early stopping and audits compare one defense's attacks under one threat model.
            scope = (id(tasks), threat) if tasks[0].race or tasks[0].suite else None
            statuses_by_scope[scope] |= zip(writers, map(statuses.__getitem__, group), strict=True)
    for writer_statuses in statuses_by_scope.values():
        writers = list(writer_statuses)
        has_reused_rows = (complete_audit_runs if writers[0].task.suite else complete_runs)(writers)
        for writer, status in writer_statuses.items():
            status["stored"] = str(writer.close())
            if has_reused_rows and (notice := build_reuse_notice(writer.resolver, writer.location)):
                status["notice"] = notice
    return all_statuses


def _compute_utility_cost(resolver: ResultResolver, task: Task) -> ResultLocation:
    resolver.resources.context.model.reset_workload()  # so that no result depends on earlier passes
    sample_count = count_clean_samples(task, len(resolver.resources.images))
    location = resolver.locate_utility_cost(task, sample_count)
    if not location.path.exists():
        metrics = load_shipped_cost(resolver, task, location) or measure_utility_cost(
            resolver.resources.context, resolver.defense, sample_count, task.seed
        )
        write_record(location.path, {**location.manifest, "price": metrics})
    resolver.mark_latest(location)
    return location


def _compute_angles(resolver: ResultResolver, task: Task) -> Path:
    task, indices = prepare_task(resolver, task), list_image_indices(task)
    location = resolver.locate_angles(task, indices)
    if not location.path.exists():
        trace = gradient_angles.trace_angles(
            task.trial, resolver.resources.context, np.array(indices)
        )
        write_record(location.path, {**location.manifest, **trace})
    resolver.mark_latest(location)
    return location.path


def _register_runs(
    resolver: ResultResolver,
    tasks: list[Task],
    cost_location: ResultLocation,
    skip_reasons: dict[str, str],
) -> list[RunWriter]:
    """Register the runs of one defense, and copy the rows that the package ships."""
    store, first_task = resolver.store, tasks[0]
    with store.lock():
        if resolver.resources.may_recompute(first_task):
            # Another shard may have begun the new generation.
            resolver.manifests = store.read_all_manifests()
        locations = [resolver.locate_run(task) for task in tasks]
        for location in locations:
            manifest = location.manifest
            manifest["clean"] = cost_location.path.stem
            manifest["clean_samples"] = cost_location.manifest["samples"]
            if first_task.race:
                manifest["race"] = [task.names["attack"] for task in tasks]
            if skip_reasons:
                manifest["skipped"], manifest["skip_reasons"] = list(skip_reasons), skip_reasons
            store.register_run(location.path, manifest, is_audit=first_task.suite is not None)
            resolver.mark_latest(location)
        resolver.supersede_earlier_results(first_task, locations)
    writers = [RunWriter(resolver, *pair) for pair in zip(tasks, locations, strict=True)]
    for writer in writers:
        copy_shipped_rows(writer)
    return writers
