"""Runs attacks through the engine, and stores each row as it finishes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from gcdbench.defenses.validation import check_preserves_label
from gcdbench.engine import loop
from gcdbench.engine.early_stopping import EarlyStopping
from gcdbench.engine.evidence import Evidence
from gcdbench.engine.journal import Journal
from gcdbench.engine.scheduler import ImageResult
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.experiment.fingerprints import hash_description, hash_image
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.row_conversion import convert_row
from gcdbench.experiment.run_writer import RunWriter
from gcdbench.experiment.task import Task
from gcdbench.progress import track_stage
from gcdbench.runtime.context import EvaluationContext
from gcdbench.storage.records import Record, read_record, write_record
from gcdbench.storage.rows import Row
from gcdbench.storage.store import Store

EQUIVALENCE_FIELDS = ["protocol", "dataset", "model", "simplest", "seed", "queries", "targeted"]
EQUIVALENCE_FIELDS += ["bits", "surrogates", "pool", "rerun", "judging"]


class RowCheck(NamedTuple):
    """A task's stored rows, and those among them that are to be recomputed."""

    task: Task
    stored_rows: list[Row]
    checked_rows: list[Row]


def complete_runs(writers: list[RunWriter]) -> bool:
    """Complete runs that share their batches. Returns whether any stored row was reused."""
    task, context, resolver = writers[0].task, writers[0].context, writers[0].resolver
    replaced_defenses = {
        id(writer.trial.defense): writer.trial.defense
        for writer in writers
        if writer.canonical_trial.defense is not writer.trial.defense
    }
    for defense in replaced_defenses.values():
        check_preserves_label(defense, context.model, context.model.examples)
    for writer in writers:
        writer.copy_compatible_rows()
    early_stopping = _create_early_stopping(
        [(writer.task, writer.rows.values()) for writer in writers]
    )
    has_reused_rows = any(
        len(writer.get_pending_indices(early_stopping)) < len(writer.indices) for writer in writers
    )
    if groups := _group_equivalent_runs(writers, early_stopping):
        if context.model.random:
            manifests = [writer.location.manifest for writer in writers]
            generation = max(
                resolver.get_latest_generation(), *(manifest["rerun"] for manifest in manifests)
            )
            key = [manifests[0]["model"], generation or None]
            _sync_correct_mask(resolver.store, context, task.samples, key)
        max_query_count = sum(
            writer.trial.count_max_queries(len(writer.indices)) for writer in writers
        )
        with track_stage("attacks", max_query_count, context.model):
            _run_groups(groups, early_stopping)
    return has_reused_rows


def recompute_rows(resources: Resources, checks: Sequence[RowCheck]) -> list[list[Row]]:
    """Return each check's `checked_rows` as the engine computes them now. Nothing is stored."""
    requests, checks_by_threat = [], defaultdict(list)
    for check in checks:
        indices = np.sort([row.image for row in check.checked_rows])
        requests.append(AttackRequest(check.task.trial, indices, resources.surrogates))
        checks_by_threat[check.task.trial.attack.threat].append((check, requests[-1]))
    rows: dict[tuple[AttackRequest, int], Row] = {}
    for group in checks_by_threat.values():
        early_stopping = _create_early_stopping(
            [(check.task, check.stored_rows) for check, _ in group]
        )
        for results in loop.run_attacks(
            resources.context, [request for _, request in group], early_stopping=early_stopping
        ):
            rows |= {(result.request, result.row.image): result.row for result in results}
    return [
        [rows[request, row.image] for row in check.checked_rows]
        for check, request in zip(checks, requests, strict=True)
    ]


def _create_early_stopping(
    stored_rows: Sequence[tuple[Task, Iterable[Row]]],
) -> EarlyStopping | None:
    """Return the tasks' early stopping, if they use it, with their stored successes recorded."""
    if not (first_task := stored_rows[0][0]).race:
        return None
    early_stopping = EarlyStopping(first_task.samples)
    for task, rows in stored_rows:
        successes = np.array([(row.image, row.queries) for row in rows if row.success], np.int64)
        early_stopping.record_successes(task.trial.attack, *successes.reshape(-1, 2).T)
    return early_stopping


def _sync_correct_mask(
    store: Store, context: EvaluationContext, image_count: int, key: object
) -> None:
    """Sample once per `key` which images a stochastic model classifies correctly."""
    path = store.root / "probes" / f"right-{hash_description(key)}.json"
    images, sampled_mask = context.images, context.get_correct_mask(image_count).tolist()
    image_keys = [
        f"{hash_image(images, index)} {images.labels[index]}" for index in range(image_count)
    ]
    with store.lock():
        stored_mask = read_record(path, {"right": dict})["right"] if path.exists() else {}
        is_correct = dict(zip(image_keys, sampled_mask, strict=True)) | stored_mask
        if is_correct != stored_mask:
            write_record(path, {"right": is_correct})
    context.stored_correct_mask = torch.tensor([is_correct[image_key] for image_key in image_keys])


def _group_equivalent_runs(
    writers: list[RunWriter], early_stopping: EarlyStopping | None
) -> dict[AttackRequest, list[RunWriter]]:
    """Give runs with identical rows one engine request: that of the fewest repeats per point."""
    writers_by_key = defaultdict(list)
    for writer in writers:
        if len(writer.get_pending_indices(early_stopping)):
            manifest: Record = {**writer.location.manifest}
            key = hash_description([manifest[name] for name in EQUIVALENCE_FIELDS])
            writers_by_key[key].append(writer)
    groups = {}
    for key, group in writers_by_key.items():
        primary_writer = min(group, key=lambda writer: writer.trial.attack.repeats)
        indices = np.unique(
            np.concatenate([writer.get_pending_indices(early_stopping) for writer in group])
        )
        trial, repeats = primary_writer.canonical_trial, primary_writer.trial.attack.repeats
        if trial.attack.repeats != repeats:  # it would query more points than the budget allows
            trial = primary_writer.trial
        resolver = primary_writer.resolver
        journal = Journal(resolver.store.root / "progress" / f"{key}-{repeats}", indices)
        final_rows = (row for row in primary_writer.rows.values() if not row.stopped)
        journal.discard_images(row.image for row in final_rows if row.image not in indices)
        groups[AttackRequest(trial, indices, resolver.resources.surrogates, journal)] = group
    return groups


def _run_groups(
    groups: dict[AttackRequest, list[RunWriter]], early_stopping: EarlyStopping | None
) -> None:
    context = next(iter(groups.values()))[0].context
    for results in loop.run_attacks(context, list(groups), early_stopping=early_stopping):
        for request, group in groups.items() if results else ():
            if finished_results := [result for result in results if result.request is request]:
                _store_results(request, group, finished_results)


def _store_results(
    request: AttackRequest, writers: list[RunWriter], results: list[ImageResult]
) -> None:
    trial = request.trial
    for writer in writers:
        rows = [convert_row(result.row, trial.attack.repeats, writer.trial) for result in results]
        for row, result in zip(rows, results, strict=True):
            if writer.needs_evidence(row):
                evidence = Evidence.from_results(trial, writer.context.images, [result])
                writer.save_evidence(evidence, trial.defense is writer.trial.defense)
        writer.add_rows(rows, sorted({result.device_description for result in results} - {""}))
    # Another defense's early stopping may need to continue a stopped decision-based attack.
    is_shared = trial.attack.labels_only and trial.defense.preserves_label
    if request.journal:
        request.journal.discard_images(
            result.row.image for result in results if not (is_shared and result.row.stopped)
        )
