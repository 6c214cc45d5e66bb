"""The journal as a cache of responses, from which an interrupted run resumes."""

from functools import cache
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from gcdbench.data.images import Indices
from gcdbench.engine.confirmation import Mask
from gcdbench.engine.slot_block import SlotBlock
from gcdbench.engine.slot_table import QUERY_NUMBER_COLUMN, QueryRecords
from gcdbench.runtime.readback import DeferredRead, read_to_cpu


class BlockQuery:
    """A block's current query, split into the rows that the journal holds and those to evaluate.

    Attributes:
        cached_rows: The block's rows whose responses are in the journal.
        rows: The other rows. `slots` and `image_indices` are theirs.
        response: The encoded response for `rows`, once the oracle has set it.
    """

    response: Tensor

    def __init__(self, block: SlotBlock) -> None:
        self.block, self.number, self.journal = block, block.query_count, block.request.journal
        is_cached = np.zeros(len(block.slots), bool)
        if self.journal:
            self.checksums = _compute_checksums(block.points - block.clean)
            if self.journal.has_cached_steps:
                checksums = read_to_cpu(self.checksums).numpy()
                is_cached = self.journal.get_cached_mask(
                    block.image_indices, self.number - 1, checksums
                )
        self.cached_rows: Indices = np.flatnonzero(is_cached)
        self.rows: Indices = np.flatnonzero(~is_cached)
        self.slots, self.image_indices = block.slots[self.rows], block.image_indices[self.rows]

    def select[Batch](self, batch: Batch) -> Batch:
        """Return the `rows` of one of the block's tensors or streams."""
        return batch[self.rows] if len(self.cached_rows) else batch  # type: ignore[index]

    def read_cached_responses(self) -> tuple[QueryRecords, Tensor]:
        """Return the records and the encoded responses of `cached_rows`."""
        assert self.journal
        image_indices = self.block.image_indices[self.cached_rows]
        records, responses = self.journal.read(image_indices, self.number - 1)
        return records.astype(np.int64), torch.as_tensor(responses, device=self.block.clean.device)


class JournalWriter:
    """Starts to read a window's responses from the device, and later appends them to journals."""

    def __init__(self, queries: list[BlockQuery]) -> None:
        end_positions = np.cumsum([len(query.rows) for query in queries])
        entries = [
            (query, np.arange(stop - len(query.rows), stop))
            for query, stop in zip(queries, end_positions, strict=True)
            if query.journal
        ]
        entries.sort(key=lambda entry: id(entry[0].journal))
        self.pending_writes = []
        for journal, group in groupby(entries, lambda entry: entry[0].journal):
            journal_queries, positions = zip(*group, strict=True)
            self.pending_writes.append(
                (
                    journal,
                    np.concatenate(positions),
                    np.concatenate([query.image_indices for query in journal_queries]),
                    DeferredRead(
                        torch.cat([query.select(query.checksums) for query in journal_queries])
                    ),
                    DeferredRead(torch.cat([query.response for query in journal_queries])),
                )
            )

    def write(self, records: QueryRecords, is_selected: Mask) -> None:
        """Append the window's queries where the mask `is_selected` is true."""
        for journal, positions, image_indices, checksums, responses in self.pending_writes:
            row_mask = is_selected[positions]
            selected_records = records[positions[row_mask]]
            journal.write(
                image_indices[row_mask],
                selected_records[:, QUERY_NUMBER_COLUMN] - 1,
                checksums.get().numpy()[row_mask],
                selected_records.astype(np.uint64),
                responses.get().numpy()[row_mask],
            )


def _compute_checksums(perturbations: Tensor) -> Tensor:
    """Return [N] random projections, which unlike hashes are stable under rounding."""
    flat_perturbations = perturbations.flatten(1)
    return flat_perturbations @ _get_projection(
        flat_perturbations.shape[1], flat_perturbations.device
    )


@cache
def _get_projection(size: int, device: torch.device) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device)
