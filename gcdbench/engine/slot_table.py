"""The host's record of each slot: its attack, its image, and the queries counted so far."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.data.images import Indices
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.engine.trial import Trial
from gcdbench.randomness import StreamId, Streams
from gcdbench.storage.rows import Row

(
    QUERY_NUMBER_COLUMN,
    MISCLASSIFIED_COLUMN,
    CONFIRM_DRAWS_COLUMN,
    OUTSIDE_COLUMN,
    REJECTED_COLUMN,
    OVERFLOWED_COLUMN,
) = range(RECORD_WIDTH := 6)
"""The columns of a query's record. A slot's queries are numbered from 1. A misclassification is set
only inside the threat model."""
MAX_QUERY_NUMBER = np.iinfo(np.int64).max

QueryRecords = NDArray[np.int64]


class SlotTable:
    """One slot for each request and each image that it attacks.

    Args:
        attacked_indices: The ascending image indices of each request. All share a seed, a protocol
            and `targeted`.
        labels: The labels of the whole dataset.
        class_count: The model's number of classes.
        targets: The targets of the whole dataset. By default a targeted run draws them.

    Attributes:
        goals: Each slot's label, or its target in a targeted run.
        success_queries: The number of each slot's first successful query, or `MAX_QUERY_NUMBER`.
        last_queries: The number of the last query that counts: the least of the budget, the first
            success and the limit of early stopping.
    """

    def __init__(
        self,
        attacked_indices: Mapping[AttackRequest, Indices],
        labels: Tensor,
        class_count: int,
        targets: Tensor | None = None,
    ) -> None:
        self.requests = list(attacked_indices)
        image_counts = list(map(len, attacked_indices.values()))
        self.seed, self.targeted = self.requests[0].trial.seed, self.requests[0].trial.targeted
        self.protocol = self.requests[0].trial.protocol
        self.request_indices = np.repeat(np.arange(len(image_counts)), image_counts)
        self.image_indices = np.concatenate(list(attacked_indices.values()))
        self.labels = self.goals = labels.numpy()[self.image_indices]
        if targets is not None:
            self.goals = targets.cpu().numpy()[self.image_indices]
        elif self.targeted:
            rng = Streams.from_seed(
                self.seed, StreamId.TARGET, self.image_indices, torch.device("cpu")
            )
            self.goals = (self.labels + 1 + rng.integers(class_count - 1).numpy()) % class_count
        trials = [request.trial for request in self.requests]
        self.budgets = np.repeat(
            [trial.attack.get_query_budget(trial.queries) for trial in trials], image_counts
        )
        self.last_queries = self.budgets.copy()
        self.success_queries, self._first_misclassified_queries = np.full(
            (2, sum(image_counts)), MAX_QUERY_NUMBER
        )
        self._record_totals = np.zeros((sum(image_counts), RECORD_WIDTH), np.int64)

    def get_trial(self, slot: int) -> Trial:
        return self.requests[self.request_indices[slot]].trial

    def add_successes(self, slots: Indices, records: QueryRecords) -> None:
        np.minimum.at(self.success_queries, slots, records[:, QUERY_NUMBER_COLUMN])
        np.minimum.at(self.last_queries, slots, records[:, QUERY_NUMBER_COLUMN])

    def add_queries(self, slots: Indices, records: QueryRecords) -> None:
        """Count the queries `records` [M, RECORD_WIDTH]. `slots` [M] may repeat."""
        np.add.at(self._record_totals, slots, records)
        is_misclassified = records[:, MISCLASSIFIED_COLUMN] > 0
        np.minimum.at(
            self._first_misclassified_queries,
            slots[is_misclassified],
            records[is_misclassified, QUERY_NUMBER_COLUMN],
        )

    def build_row(self, slot: int, distance: float | None) -> Row:
        """Return the row of a finished slot. `distance` is that of its success, if it has one."""
        attack, totals = self.get_trial(slot).attack, self._record_totals[slot].tolist()
        query_count, overflow_count = int(self.last_queries[slot]), totals[OVERFLOWED_COLUMN]
        first_query_number = int(self._first_misclassified_queries[slot])
        was_misclassified = totals[MISCLASSIFIED_COLUMN] > 0
        return Row(
            image=int(self.image_indices[slot]),
            label=int(self.labels[slot]),
            target=int(self.goals[slot]) if self.targeted else None,
            attacked=True,
            success=distance is not None,
            queries=query_count,
            first_queries=first_query_number if was_misclassified else 0,
            first_steps=attack.count_steps(first_query_number) if was_misclassified else 0,
            confirm_draws=totals[CONFIRM_DRAWS_COLUMN],
            distance=distance,
            stopped=distance is None and query_count < int(self.budgets[slot]),
            outside=totals[OUTSIDE_COLUMN],
            unbilled=-(-query_count // attack.repeats) if attack.needs_clean_scores else 0,
            refused=totals[REJECTED_COLUMN],
            overflow_query=query_count + 1 - overflow_count if overflow_count else 0,
        )
