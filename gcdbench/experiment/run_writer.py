"""Writes a run's rows and adversarial examples, from compatible runs and from the engine."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from gcdbench.data.images import Indices
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.engine.early_stopping import EarlyStopping
from gcdbench.engine.evidence import Evidence
from gcdbench.errors import InputError
from gcdbench.experiment.reuse import ResultLocation, ResultResolver, select_most_complete
from gcdbench.experiment.task import Task
from gcdbench.randomness import StreamId, Streams
from gcdbench.storage.row_file import RowWriter
from gcdbench.storage.rows import Row, frame_to_rows
from gcdbench.storage.store import Run

REPORT_IMAGE_COUNT = 8  # the successes among these first images are always saved, for the report


class RunWriter:
    """A registered run that is being completed."""

    def __init__(self, resolver: ResultResolver, task: Task, location: ResultLocation) -> None:
        self.resolver, self.task, self.location = resolver, task, location
        self.context = resolver.resources.context
        self.trial, self.indices = task.trial, task.indices
        self.canonical_trial = self.trial.canonicalize(self.context.model)
        self._run, self._row_writer = Run(location.path), RowWriter(location.path)
        self.rows = {row.image: row for row in frame_to_rows(self._run.rows)}
        self.evidence_indices = set(range(REPORT_IMAGE_COUNT))
        self._has_written = False
        self._devices: set[str] = set()

    def copy_compatible_rows(self) -> None:
        """Copy the rows that this run lacks from the other compatible runs."""
        other_manifests = {
            run_path: manifest
            for run_path, manifest in self.location.compatible_manifests.items()
            if run_path != self.location.path
        }
        for path, rows in self.resolver.iterate_reusable_rows(
            self.location._replace(compatible_manifests=other_manifests),
            self.trial,
            self.get_pending_indices,
        ):
            for row in filter(self.needs_evidence, rows):
                with suppress(InputError):  # a row is valid without its adversarial example
                    evidence = Evidence.load(Run(path).get_evidence_path(row.image))
                    self.save_evidence(
                        evidence, self.resolver.has_same_defense(other_manifests[path])
                    )
            rows = [row for row in rows if self.task.race or not row.stopped]
            self.add_rows(rows, other_manifests[path].get("computed_on", []))

    def get_pending_indices(self, early_stopping: EarlyStopping | None = None) -> Indices:
        """Return the images whose attack has yet to start or to continue."""
        indices = self.indices
        early_stopping = early_stopping or EarlyStopping(self.task.samples)
        query_limits = early_stopping.get_query_limits(self.trial.attack, indices)
        return indices[~np.fromiter(map(self._is_final, indices.tolist(), query_limits), bool)]

    def _is_final(self, image_index: int, query_limit: float) -> bool:
        if (row := self.rows.get(image_index)) is None:
            return False
        if row.success and self.task.save_adversarial:
            return self._run.get_evidence_path(image_index).exists()
        return not row.stopped or row.queries >= query_limit

    def add_rows(self, rows: list[Row], devices: list[str]) -> None:
        rows = [row for row in rows if select_most_complete(self.rows.get(row.image), row) is row]
        if rows:
            if not self._devices.issuperset(devices):
                self._devices = self.resolver.store.add_devices(self.location.path, devices)
            self._row_writer.append(rows)
            self.rows |= {row.image: row for row in rows}
            self._has_written = True

    def close(self) -> Path:
        if self._has_written:
            self._row_writer.compact()
        return self.location.path

    def needs_evidence(self, row: Row) -> bool:
        return row.success and (self.task.save_adversarial or row.image in self.evidence_indices)

    @torch.inference_mode()
    def save_evidence(self, evidence: Evidence, has_same_defense: bool) -> None:
        """Save one image's adversarial example, with the scores that this run's defense serves."""
        model, image_index = self.context.model, int(evidence.image)
        if not has_same_defense:
            rng = Streams.from_seed(self.trial.seed, StreamId.CLEAN, [image_index], model.device)
            pipeline = DefensePipeline(self.trial.defense, model)
            prepared_inputs = pipeline.prepare(evidence.adversarial.to(model.device))
            evidence = replace(evidence, scores=pipeline.sample_scores(prepared_inputs, rng).cpu())
        evidence.save(self._run.get_evidence_path(image_index))
