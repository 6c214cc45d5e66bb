"""One client's query history, and the application of gates to a batch of queries."""

import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.data.images import Indices
from gcdbench.defenses.base import Gate
from gcdbench.errors import InputError
from gcdbench.runtime.autograd import allow_autograd
from gcdbench.runtime.classifier import Classifier

# Upper bounds on the Python objects around the array data
BYTES_PER_RESPONSE = 512
BYTES_PER_CONTAINER = 1024


def hash_images(images: Tensor) -> list[int]:
    pixels = images.detach().to("cpu", torch.float32).contiguous().numpy()
    return [xxhash.xxh3_128_intdigest(image.data, seed=image.shape[-1]) for image in pixels]


class RingBuffer:
    """The latest `capacity` fingerprints, unordered, in at most `max_bytes`. It grows on demand."""

    def __init__(self, capacity: int, max_bytes: int) -> None:
        self.capacity, self.max_bytes, self.append_count = capacity, max_bytes, 0
        self.rows: NDArray[np.generic] = np.empty(0)

    def append(self, fingerprint: Tensor) -> None:
        row = fingerprint.numpy()
        if not self.append_count:
            if row.nbytes > self.max_bytes:
                raise InputError(
                    f"A query history cannot hold one fingerprint of {row.nbytes} bytes. Raise "
                    "max_history_bytes."
                )
            self.capacity = _limit_capacity(self.capacity, row.nbytes, self.max_bytes)
            self.rows = np.empty((0, *row.shape), row.dtype)
        index = self.append_count % self.capacity
        if index == len(self.rows):
            resized_rows = np.empty(
                (min(self.capacity, 2 * index + 1), *row.shape), self.rows.dtype
            )
            resized_rows[:index] = self.rows
            self.rows = resized_rows
        self.rows[index] = row
        self.append_count += 1

    def get_contents(self, reference_fingerprint: Tensor) -> Tensor:
        """Return [M,D]. `reference_fingerprint` [D] gives an empty result its shape and dtype."""
        if not self.append_count:
            return reference_fingerprint[None][:0]
        return torch.from_numpy(self.rows[: self.append_count])


@dataclass(eq=False, slots=True)
class CachedResponse:
    """The progress of one distinct query. A retry after an exception resumes from it."""

    passed_gate_count: int = 0
    is_rejected: bool = False
    scores: NDArray[np.float64] | None = None


class QueryHistory:
    """Each gate's fingerprints, and the responses that exact repeats get again.

    Args:
        gates: The gates of the defense.
        max_bytes: The size limit. Each gate's buffer and the response cache get an equal part, and
            hold fewer than `capacity` queries if that part is too small.
        caches_scores: If False, an exact repeat passes the gates as before but is scored again.
    """

    def __init__(
        self, gates: Sequence[Gate], max_bytes: int = sys.maxsize, caches_scores: bool = True
    ) -> None:
        self.gates, self.caches_scores = gates, caches_scores
        self._max_component_bytes = max_bytes // (len(gates) + 1) - BYTES_PER_CONTAINER
        self._score_bytes = 0
        self.buffers = [RingBuffer(gate.capacity, self._max_component_bytes) for gate in gates]
        self.responses: OrderedDict[int, CachedResponse] = OrderedDict()
        self.rejections: OrderedDict[int, CachedResponse] = OrderedDict()
        """Separate, so that they cannot evict the response to a query that a buffer still holds."""

    @property
    def byte_count(self) -> int:
        """An upper bound on its memory use."""
        return (
            sum(buffer.rows.nbytes for buffer in self.buffers)
            + len(self.responses) * (BYTES_PER_RESPONSE + self._score_bytes)
            + len(self.rejections) * BYTES_PER_RESPONSE
            + (len(self.buffers) + 1) * BYTES_PER_CONTAINER
        )

    def prefill_benign_fingerprints(self) -> None:
        for gate, buffer in zip(self.gates, self.buffers, strict=True):
            for fingerprint in gate.get_benign_fingerprints():
                buffer.append(fingerprint)

    def get_response(self, image_hash: int) -> CachedResponse:
        """Return the cached response to an image, or register an empty one."""
        rejection = self.rejections.get(image_hash)
        return rejection or self.responses.setdefault(image_hash, CachedResponse())

    def apply_gate(self, gate_index: int, fingerprint: Tensor, image_hash: int) -> None:
        gate, buffer = self.gates[gate_index], self.buffers[gate_index]
        is_rejected = bool(gate.refuses(fingerprint, buffer.get_contents(fingerprint)))
        if gate.remembers_refused or not is_rejected:
            buffer.append(fingerprint)
        response = self.responses[image_hash]
        if is_rejected:
            response.is_rejected = True
            self.rejections[image_hash] = self.responses.pop(image_hash)
        else:
            response.passed_gate_count += 1

    def store_scores(self, response: CachedResponse, scores: NDArray[np.float64]) -> None:
        if self.caches_scores:
            response.scores = scores.copy()
            self._score_bytes = max(self._score_bytes, scores.nbytes)

    def evict_oldest_responses(self) -> None:
        """Reduce the response cache to its capacity."""
        capacity = max(gate.capacity for gate in self.gates)
        entry_bytes = 2 * BYTES_PER_RESPONSE + self._score_bytes  # one response, one rejection
        capacity = _limit_capacity(capacity, entry_bytes, self._max_component_bytes)
        for cache in (self.responses, self.rejections):
            while len(cache) > capacity:
                cache.popitem(last=False)


def apply_gates(
    gates: Sequence[Gate],
    model: Classifier,
    images: Tensor,
    histories: Sequence[QueryHistory],
    compute_scores: Callable[[Indices], Tensor],
) -> Tensor:
    """Process the images in row order. A gate sees only those that passed the preceding gates."""
    hashes = hash_images(images)
    responses = list(map(QueryHistory.get_response, histories, hashes))
    try:
        for gate_index, gate in enumerate(gates):
            rows = _select_rows(responses, [r.passed_gate_count == gate_index for r in responses])
            if not len(rows):
                continue
            with allow_autograd(type(gate).__name__):
                fingerprints = gate.fingerprint(model, images[rows]).detach().cpu()
            for row, fingerprint in zip(rows, fingerprints, strict=True):
                histories[row].apply_gate(gate_index, fingerprint, hashes[row])
        scores_by_response = {r: r.scores for r in responses if r.scores is not None}
        rows = _select_rows(responses, [r.scores is None for r in responses])
        new_scores = compute_scores(rows).cpu().numpy() if len(rows) else ()
        for row, scores in zip(rows, new_scores, strict=True):
            scores_by_response[responses[row]] = scores
            histories[row].store_scores(responses[row], scores)
    finally:
        for history in set(histories):
            history.evict_oldest_responses()
    nan_scores = np.full(model.classes, np.nan)
    served_scores = np.stack([scores_by_response.get(r, nan_scores) for r in responses])
    return torch.from_numpy(served_scores).to(model.device)


def _select_rows(responses: list[CachedResponse], pending_flags: list[bool]) -> Indices:
    """Return the first row of each distinct query that is pending and not rejected."""
    first_rows: dict[CachedResponse, int] = {}
    for row, (response, is_pending) in enumerate(zip(responses, pending_flags, strict=True)):
        if is_pending and not response.is_rejected:
            first_rows.setdefault(response, row)
    return np.fromiter(first_rows.values(), np.int64)


def _limit_capacity(capacity: int, entry_bytes: int, max_bytes: int) -> int:
    """Return how many of `capacity` entries fit in `max_bytes`, and warn if not all do."""
    if capacity * entry_bytes <= max_bytes:
        return capacity
    entry_count = max(0, max_bytes // max(1, entry_bytes))
    warnings.warn(
        f"A query history holds {entry_count} queries of {entry_bytes} bytes instead of "
        f"capacity={capacity}, so an attacker can flush it sooner. Raise max_history_bytes, or "
        f"audit the defense with capacity={entry_count}.",
        stacklevel=1,
    )
    return entry_count
