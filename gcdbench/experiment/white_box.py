"""Computes an audit's white-box reference, once for all defenses of a model."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from gcdbench.engine import white_box
from gcdbench.engine.evidence import Evidence
from gcdbench.engine.trial import AttackNotApplicableError
from gcdbench.errors import InputError
from gcdbench.experiment.attacking import complete_runs
from gcdbench.experiment.fingerprints import hash_description, hash_image
from gcdbench.experiment.reuse import ResultResolver, is_resumed_by
from gcdbench.experiment.run_writer import RunWriter
from gcdbench.experiment.task import Task
from gcdbench.progress import report_queries, track_stage
from gcdbench.storage.manifest import update_manifest
from gcdbench.storage.store import Run
from gcdbench.storage.white_box import Outcome, WhiteBoxRecord


def complete_audit_runs(writers: list[RunWriter]) -> bool:
    """Like `complete_runs`, but compute the reference before, and raise it afterwards."""
    reference = WhiteBoxReference(writers[0].resolver, writers[0].task)
    if writers[0].task.white_box:
        reference.compute_outcomes()
    robust_indices = reference.list_robust_indices()
    for writer in writers:
        reference.link_run(writer.location.path)
        writer.evidence_indices |= robust_indices
    has_reused_rows = complete_runs(writers)
    reference.add_outcomes(
        {
            index: "black_box"
            for writer in writers
            for index in robust_indices
            if _is_adversarial_without_defense(writer, index)
        }
    )
    return has_reused_rows


class WhiteBoxReference:
    """The record of a task's images. Those of other image sets supply the images they share."""

    def __init__(self, resolver: ResultResolver, task: Task) -> None:
        self.store, self.resources, self.task = resolver.store, resolver.resources, task
        key = {
            "version": white_box.VERSION,
            "model": resolver.model_description,
            "threat": asdict(task.trial.attack.threat),
            "bits": task.bits,
            "target_seed": task.seed if task.targeted else None,
        }
        self.key, images = hash_description(key), self.resources.images
        image_set_key = hash_description(self.resources.fingerprint_images(task.samples))
        self.path = self.store.get_record_path("white_box", f"{self.key}-{image_set_key}")
        self.image_keys = {
            index: f"{index} {hash_image(images, index)} {images.labels[index]}"
            for index in task.indices.tolist()
        }
        self.min_creation_time = _get_min_creation_time(resolver, task)

    def compute_outcomes(self) -> None:
        """Run APGD on the images without an outcome, and store each batch as it finishes."""
        # The jobs of other defenses wait here, and then find the outcomes stored.
        with FileLock(self.store.root / "progress" / f"{self.path.stem}-{self.task.shard}.lock"):
            try:
                self._attack_pending_images()
            except AttackNotApplicableError as reason:
                with self.store.lock():
                    WhiteBoxRecord(skipped=str(reason)).save(self.path)

    def list_robust_indices(self) -> set[int]:
        outcomes = self._read_record().outcomes
        return {index for index, key in self.image_keys.items() if outcomes.get(key) == "robust"}

    def add_outcomes(self, outcomes: dict[int, Outcome]) -> None:
        with self.store.lock():
            record = self._read_record()
            added_outcomes = {self.image_keys[index]: value for index, value in outcomes.items()}
            merged_outcomes = _merge_outcomes(record.outcomes, added_outcomes)
            if merged_outcomes != record.outcomes:
                WhiteBoxRecord(record.created, merged_outcomes).save(self.path)

    def link_run(self, run_directory: Path) -> None:
        """Name the record in a run's manifest, if there is one that this command may use."""
        with self.store.lock():
            if self._read_records(self.path.name):
                manifest_path = self.store.get_manifest_path(run_directory)
                update_manifest(manifest_path, white_box={"record": self.path.stem})

    def _attack_pending_images(self) -> None:
        context, stored_outcomes = self.resources.context, dict[str, Outcome]()
        white_box.check_applicable(context.model, self.task.trial.attack.threat)
        for record in self._read_records(f"{self.key}-*.json"):
            stored_outcomes = _merge_outcomes(stored_outcomes, record.outcomes)
        outcomes = {
            index: stored_outcomes[key]
            for index, key in self.image_keys.items()
            if key in stored_outcomes
        }
        pending_indices = [index for index in self.image_keys if index not in outcomes]
        # A stochastic model's attacked images are drawn later, so all of them are attacked here.
        if pending_indices and not context.model.random:
            is_correct = context.get_correct_mask(self.task.samples).tolist()
            outcomes |= {
                index: "misclassified" for index in pending_indices if not is_correct[index]
            }
            pending_indices = [index for index in pending_indices if is_correct[index]]
        self.add_outcomes(outcomes)
        context.model.reset_workload()  # so that no result depends on earlier passes
        max_pass_count = len(pending_indices) * white_box.MAX_PASSES_PER_IMAGE
        with track_stage("white-box reference", max_pass_count, context.model):
            self._attack_images(pending_indices)

    def _attack_images(self, pending_indices: list[int]) -> None:
        context = self.resources.context
        batch_size, initial_count = context.model.micro_batch_size, context.model.evaluation_count
        for start in range(0, len(pending_indices), batch_size):
            indices = pending_indices[start : start + batch_size]
            fooled_mask = white_box.run_apgd(context, self.task.trial, np.array(indices))
            self.add_outcomes(
                {
                    index: "apgd" if is_fooled else "robust"
                    for index, is_fooled in zip(indices, fooled_mask, strict=True)
                }
            )
            pass_count = context.model.evaluation_count - initial_count
            pending_count = len(pending_indices) - start - len(indices)
            report_queries(pass_count, pass_count + pending_count * white_box.MAX_PASSES_PER_IMAGE)

    def _read_record(self) -> WhiteBoxRecord:
        return next(iter(self._read_records(self.path.name)), WhiteBoxRecord())

    def _read_records(self, pattern: str) -> list[WhiteBoxRecord]:
        records = self.store.read(self.path.parent.glob(pattern), WhiteBoxRecord.load).values()
        return [record for record in records if record.created >= self.min_creation_time]


def _merge_outcomes(first: dict[str, Outcome], second: dict[str, Outcome]) -> dict[str, Outcome]:
    """Return the union, in which an image that has been fooled stays so."""
    return first | {
        key: value for key, value in second.items() if first.get(key) in (None, "robust")
    }


def _get_min_creation_time(resolver: ResultResolver, task: Task) -> str:
    """A command that computes its runs anew reuses only what it wrote, before any interruption."""
    if not resolver.resources.may_recompute(task):
        return ""
    pending_times = (
        manifest["created"]
        for manifest in resolver.model_manifests
        if is_resumed_by(manifest, task) and not manifest["superseded"]
    )
    return min([resolver.start_time, *pending_times])


@torch.inference_mode()
def _is_adversarial_without_defense(writer: RunWriter, image_index: int) -> bool:
    """Return whether a run succeeded on an image with a point that needs no defense to succeed."""
    if not ((row := writer.rows.get(image_index)) and row.success):
        return False
    if writer.trial.defense.preserves_label:
        return True
    with suppress(InputError):  # a reused row may lack its adversarial example
        evidence = Evidence.load(Run(writer.location.path).get_evidence_path(image_index))
        model = writer.context.model
        points, goals = evidence.adversarial.to(model.device), evidence.goal.to(model.device)
        return bool(white_box.judge_points(model, points, goals, evidence.targeted))
    return False
