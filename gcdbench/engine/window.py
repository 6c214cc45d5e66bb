"""A window: consecutive steps whose queries are read from the device and judged together."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gcdbench.attacks.losses import compute_adversarial_mask
from gcdbench.data.images import Indices
from gcdbench.engine.confirmation import Mask, confirm_candidates
from gcdbench.engine.judging import Candidates
from gcdbench.engine.oracle import Oracle, QueryBatch, Step, concatenate_tensors
from gcdbench.engine.replay import JournalWriter
from gcdbench.engine.slot_table import (
    CONFIRM_DRAWS_COLUMN,
    MISCLASSIFIED_COLUMN,
    OUTSIDE_COLUMN,
    OVERFLOWED_COLUMN,
    QUERY_NUMBER_COLUMN,
    RECORD_WIDTH,
    REJECTED_COLUMN,
)
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.readback import DeferredRead, read_to_cpu

REJECTED_LABEL = -1


class AdversarialExample(NamedTuple):
    point: Tensor
    scores: Tensor
    distance: float


class Window:
    """Judges the queries of `steps`. Every array has one entry for each query, in their order.

    An attack keeps running after its success until the window ends. It never sees a verdict, so
    discarding those later queries gives the same rows as stopping it at once.

    Attributes:
        slots: [M] the slot of each query.
        records: [M, RECORD_WIDTH] what each query adds to its slot's counters.
        is_success: [M] whether the query is a confirmed adversarial example; under
            `protocol=paper`, whether the attack's current point after it is misclassified.
    """

    def __init__(self, oracle: Oracle, steps: list[Step]) -> None:
        self.oracle, self.steps, self.table = oracle, steps, oracle.table
        queries = [query for step in steps for query in step.queries]
        self.journal_writer = JournalWriter(queries)
        self.slots: Indices = np.concatenate([step.batch.slots for step in steps])
        self.scores = concatenate_tensors([step.scores for step in steps])
        deferred_inside_mask = DeferredRead(
            concatenate_tensors([step.batch.inside for step in steps])
        )
        labels, is_eligible = _read_labels(self.scores), deferred_inside_mask.get().numpy()
        self.records = np.zeros((len(self.slots), RECORD_WIDTH), np.int64)
        self.records[:, QUERY_NUMBER_COLUMN] = np.repeat(
            [query.number for query in queries], [len(query.rows) for query in queries]
        )
        self.records[:, OUTSIDE_COLUMN] = ~is_eligible
        self.records[:, REJECTED_COLUMN] = labels == REJECTED_LABEL
        self.candidates = [step.candidates for step in steps if step.candidates]
        if self.candidates:
            self.scores = concatenate_tensors([candidates.scores for candidates in self.candidates])
            flags = [
                torch.stack([candidate.is_eligible, candidate.has_overflowed], 1)
                for candidate in self.candidates
            ]
            deferred_flags = DeferredRead(concatenate_tensors(flags))
            labels = _read_labels(self.scores)
            is_eligible, self.records[:, OVERFLOWED_COLUMN] = deferred_flags.get().numpy().T
        self.is_success = self._get_misclassified_mask(labels, self.slots) & is_eligible
        needs_confirmation = oracle.pipeline.is_random and not self.candidates
        if oracle.verifier and self.is_success.any() and not needs_confirmation:
            self._verify_successes(oracle.verifier, np.flatnonzero(self.is_success))
        self.records[:, MISCLASSIFIED_COLUMN] = self.is_success
        if needs_confirmation and self.is_success.any():
            self._confirm_successes(np.flatnonzero(self.is_success))

    def read_examples(self, positions: Indices) -> dict[int, AdversarialExample]:
        """Copy the queries at `positions` to the host, by slot."""
        slots, index = self.slots[positions], torch.as_tensor(positions, device=self.scores.device)
        points = self._gather_column("points", index)
        clean_images = self._gather_column("clean", index)
        scores = self.scores[index].cpu()
        threats = [self.table.get_trial(slot).attack.threat for slot in slots]
        distances = {
            threat: threat.distance(clean_images, points).tolist() for threat in set(threats)
        }
        points = points.cpu()
        return {
            slot: AdversarialExample(points[row], scores[row], distances[threats[row]][row])
            for row, slot in enumerate(slots.tolist())
        }

    def _gather_column(self, column_name: str, index: Tensor) -> Tensor:
        batches: list[Candidates] | list[QueryBatch] = [step.batch for step in self.steps]
        if self.candidates and column_name == "points":
            batches = self.candidates
        column = concatenate_tensors([getattr(batch, column_name) for batch in batches])
        return column.index_select(0, index)

    def _get_misclassified_mask(self, labels: Indices, slots: Indices) -> Mask:
        is_adversarial = compute_adversarial_mask(
            labels, self.table.goals[slots], self.table.targeted
        )
        return is_adversarial & (labels != REJECTED_LABEL)

    def _verify_successes(self, verifier: Oracle, positions: Indices) -> None:
        """Keep the misclassifications that the full-precision model repeats, with its scores."""
        index = torch.as_tensor(positions, device=self.scores.device)
        with verifier.pipeline.model.use_graph_replay(verifier.exact):
            scores = verifier.prepare(self._gather_column("points", index))
            if verifier.pipeline.is_random:  # repeat the judged answer, with the same noise
                image_indices = self.table.image_indices[self.slots[positions]]
                rng = Streams.from_seed(
                    self.table.seed, StreamId.JUDGING, image_indices, index.device
                )
                scores = verifier.sample_scores(
                    scores, rng.fold_in(self.records[positions, QUERY_NUMBER_COLUMN])
                )
        self.scores = self.scores.index_copy(0, index, scores)
        labels = _read_labels(scores)
        self.is_success[positions] = self._get_misclassified_mask(labels, self.slots[positions])

    def _confirm_successes(self, positions: Indices) -> None:
        """Sample the misclassified points again, with noise of their own and without the gates."""
        oracle = self.oracle.verifier or self.oracle
        slots, model = self.slots[positions], oracle.pipeline.model
        index = torch.as_tensor(positions, device=model.device)
        if oracle is self.oracle and not oracle.pipeline.gates:
            prepared_inputs = self._gather_column("prepared", index)
        else:
            prepared_inputs = oracle.prepare(self._gather_column("points", index))
        image_indices = self.table.image_indices[slots]
        query_numbers = self.records[positions, QUERY_NUMBER_COLUMN]
        rng = Streams.from_seed(self.table.seed, StreamId.CONFIRMATION, image_indices, model.device)

        def sample_misclassified(candidates: Indices, draw_numbers: Indices) -> Mask:
            counters = query_numbers[candidates] << 32 | draw_numbers
            scores = []
            for start in range(0, len(candidates), model.slot_count):
                rows = slice(start, start + model.slot_count)
                index = torch.as_tensor(candidates[rows], device=model.device)
                draw_rng = rng[index].fold_in(counters[rows])
                scores.append(oracle.sample_scores(prepared_inputs[index], draw_rng))
            return self._get_misclassified_mask(
                _read_labels(concatenate_tensors(scores)), slots[candidates]
            )

        with model.use_single_image_batches():
            is_confirmed, draw_counts = confirm_candidates(len(positions), sample_misclassified)
        self.is_success[positions] = is_confirmed
        self.records[positions, CONFIRM_DRAWS_COLUMN] = draw_counts


def _read_labels(scores: Tensor) -> Indices:
    return read_to_cpu(scores.argmax(1).masked_fill_(scores[:, 0].isnan(), REJECTED_LABEL)).numpy()
