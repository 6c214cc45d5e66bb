"""Recomputes only the activations that a changed window affects, as in Square Attack.

Each image is compared with recent ones. If it differs from one of them in a small window, the
first stages run on crops around that window, and the other activations are reused.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from math import prod

import numpy as np
import torch

from gcdbench.runtime.backends.onnx_runtime.graph import CHANNELS_FIRST, CHANNELS_LAST
from gcdbench.runtime.backends.onnx_runtime.session import ParallelSession
from gcdbench.runtime.backends.onnx_runtime.stages import (
    Stage,
    count_conv_flops,
    split_local_stages,
)
from gcdbench.runtime.verification import Tolerance, verify_outputs

TYPICAL_WINDOW_SIDE = 1 / 7  # as a fraction of the image's side; it sets the number of stages
MAX_WINDOW_AREA = 1 / 8  # as a fraction of the image's area
MAX_CROP_AREA = 0.75  # as a fraction of a stage's input; larger crops are slower than Winograd
STAGE_OVERHEAD_FLOPS = 1.5e7  # the cost of cropping, calling and patching
MIN_SAVED_FLOPS_FRACTION = 0.1
MAX_CACHE_BYTES = 2**30
MAX_CACHE_ENTRIES = 1024
MAX_IDLE_CALLS = 12  # after this many calls without a match, a base is evicted
TOLERANCE = Tolerance(logits=1e-4, derivatives=1e-4)

Box = tuple[slice, slice]


@dataclass(eq=False)
class CacheEntry:
    """A recent image. It stores only patches until it becomes the base of another entry."""

    image: np.ndarray
    """Channels last, like `patches` and `feature_maps`."""
    row_column_sums: np.ndarray
    """A signature for the nearest-neighbor search."""
    base: "CacheEntry | None" = None
    patches: list[tuple[Box, np.ndarray]] = field(default_factory=list)
    """The box in which each stage's output differs from the base's, and its values there."""
    feature_maps: list[np.ndarray] = field(default_factory=list)
    """Each stage's output."""
    last_used_call: int = 0


class IncrementalExecutor:
    def __init__(self, full_session: ParallelSession) -> None:
        self.full_session, self.stages = full_session, _select_stages(full_session)
        # Twice the bytes of the float32 feature maps, to allow for patches.
        entry_bytes = 2 * 4 * sum(prod(stage.shapes[1]) for stage in self.stages)
        self.capacity = min(MAX_CACHE_ENTRIES, MAX_CACHE_BYTES // max(1, entry_bytes))
        self.is_verified = False
        self.clear_cache()

    def clear_cache(self) -> None:
        self.call_count = 0
        self.unmatched_entries: deque[CacheEntry] = deque(maxlen=self.capacity)
        """The most recent images that matched no base."""
        self.entries_by_base: dict[CacheEntry, list[CacheEntry]] = {}
        """The most recent images derived from each base. Any of them may become the next base."""

    @cached_property
    def tail_session(self) -> ParallelSession:
        graph = self.full_session.graph
        return ParallelSession(
            graph.extract_subgraph(self.stages[-1].graph.outputs + graph.inputs[1:], graph.outputs)
        )

    def run(self, images: np.ndarray, *extra_inputs: np.ndarray) -> list[np.ndarray]:
        entries = _create_entries(images)
        boxes = self._match_bases(entries)
        if boxes and not self.is_verified:
            self.is_verified = True
            if not self._verify_stages(*(array[:1] for array in (images, *extra_inputs))):
                self.stages = []
        if not (boxes and self.stages):
            return self.full_session.run(images, *extra_inputs)
        is_matched = np.array([entry in boxes for entry in entries])
        pool = self.full_session.get_worker_pool()
        new_bases = [base for base in self.entries_by_base if not base.feature_maps]
        pool.map(self._compute_feature_maps, new_bases)
        features = np.stack(pool.map(lambda pair: self._update_window(*pair), list(boxes.items())))
        outputs = self.tail_session.run(
            features.transpose(CHANNELS_FIRST), *(array[is_matched] for array in extra_inputs)
        )
        if is_matched.all():
            return outputs
        unmatched_outputs = self.full_session.run(
            *(array[~is_matched] for array in (images, *extra_inputs))
        )
        row_order = np.argsort(np.argsort(~is_matched, stable=True))
        return [
            np.concatenate(pair)[row_order] for pair in zip(outputs, unmatched_outputs, strict=True)
        ]

    def _verify_stages(self, image: np.ndarray, *extra_inputs: np.ndarray) -> bool:
        """Compare with the full graph on one window; also creates sessions before threads do."""
        changed_image, box = image.copy(), (slice(0, 3), slice(1, 4))
        changed_image[..., *box] = 1 - changed_image[..., *box]
        base, entry = _create_entries(np.concatenate([image, changed_image]))
        entry.base = base
        try:
            self._compute_feature_maps(base)
            features = self._update_window(entry, box)[None].transpose(CHANNELS_FIRST)
            actual, expected = (
                list(map(torch.from_numpy, session.run(array, *extra_inputs)))
                for session, array in (
                    (self.tail_session, features),
                    (self.full_session, changed_image),
                )
            )
            verify_outputs(actual, expected, TOLERANCE)
        except Exception:  # ONNX Runtime's exceptions have no common base class
            return False
        return True

    def _match_bases(self, entries: list[CacheEntry]) -> dict[CacheEntry, Box]:
        """Assign a base to each entry that has a near one. Return the boxes where they differ."""
        self.call_count += 1
        entries_by_base = {
            base: derived_entries
            for base, derived_entries in self.entries_by_base.items()
            if self.call_count - base.last_used_call <= MAX_IDLE_CALLS
        }
        candidates = [*entries_by_base, *chain(*entries_by_base.values()), *self.unmatched_entries]
        row_column_sums = np.array([candidate.row_column_sums for candidate in candidates])
        boxes = {}
        superseded_bases = set()  # bases whose derived entry is now a base
        for entry in entries:
            base, box = _find_nearest_entry(entry, candidates, row_column_sums)
            # An entry that is about to supersede its own base may exceed the capacity.
            capacity = 2 * self.capacity if base.base else self.capacity
            has_capacity = base in entries_by_base or len(entries_by_base) < capacity
            if not (box and has_capacity):
                self.unmatched_entries.append(entry)
                continue
            if base.last_used_call < self.call_count:
                base.last_used_call, entries_by_base[base] = self.call_count, []
            superseded_bases.add(base.base)
            entries_by_base[base].append(entry)
            entry.base, boxes[entry] = base, box
        self.entries_by_base = {
            base: derived_entries
            for base, derived_entries in entries_by_base.items()
            if base not in superseded_bases or base.last_used_call == self.call_count
        }
        self.unmatched_entries = deque(
            (entry for entry in self.unmatched_entries if not entry.last_used_call), self.capacity
        )
        return boxes

    def _compute_feature_maps(self, entry: CacheEntry) -> None:
        if entry.base:
            entry.feature_maps = list(map(_apply_patch, entry.base.feature_maps, entry.patches))
        else:
            feature_map = entry.image
            for stage in self.stages:
                feature_map = stage(feature_map)
                entry.feature_maps.append(feature_map)
        entry.base, entry.patches = None, []

    def _update_window(self, entry: CacheEntry, box: Box) -> np.ndarray:
        """Recompute each stage around `box`, and return the last stage's output."""
        assert entry.base
        stage_input, patch = entry.base.image, (box, entry.image[box])
        for stage, stage_output in zip(self.stages, entry.base.feature_maps, strict=True):
            rows, columns = (stage.compute_crop(patch[0][axis], axis + 1) for axis in (0, 1))
            crop, valid_box, box = zip(rows, columns, strict=True)
            patch = box, stage(_apply_patch(stage_input, patch, crop))[valid_box]
            entry.patches.append(patch)
            stage_input = stage_output
        return _apply_patch(stage_input, patch)


def _select_stages(full_session: ParallelSession) -> list[Stage]:
    """Return the stages that save most FLOPs on a typical window, if that saving is enough."""
    graph, stages, cumulative_savings = full_session.graph, list[Stage](), [0.0]
    height = graph.shapes[graph.inputs[0]][1]
    changed_range = slice(height // 3, height // 3 + max(1, round(TYPICAL_WINDOW_SIDE * height)))
    for stage in split_local_stages(graph):
        crop, _, changed_range = stage.compute_crop(changed_range, 1)
        area_fraction = ((crop.stop - crop.start) / stage.shapes[0][1]) ** 2
        if area_fraction > MAX_CROP_AREA:
            break
        stages.append(stage)
        saved_flops = (1 - area_fraction) * count_conv_flops(stage.graph)
        cumulative_savings.append(cumulative_savings[-1] + saved_flops - STAGE_OVERHEAD_FLOPS)
    if max(cumulative_savings) <= MIN_SAVED_FLOPS_FRACTION * count_conv_flops(graph):
        return []
    return stages[: np.argmax(cumulative_savings)]


def _create_entries(images: np.ndarray) -> list[CacheEntry]:
    row_column_sums = np.hstack([images.sum((1, 3)), images.sum((1, 2))])
    image_copies = (image.copy() for image in images.transpose(CHANNELS_LAST))
    return list(map(CacheEntry, image_copies, row_column_sums))


def _find_nearest_entry(
    entry: CacheEntry, candidates: list[CacheEntry], row_column_sums: np.ndarray
) -> tuple[CacheEntry, Box | None]:
    """Find the nearest candidate by its signature, and the changed box from its pixels."""
    if not candidates:
        return entry, None
    height, width = entry.image.shape[:2]
    mismatch_mask = row_column_sums != entry.row_column_sums
    areas = mismatch_mask[:, :height].sum(1) * mismatch_mask[:, height:].sum(1)
    base = candidates[areas.argmin()]
    if not 0 < areas.min() <= MAX_WINDOW_AREA * height * width:
        return base, None
    changed_mask = (base.image != entry.image).any(2)
    rows, columns = (np.flatnonzero(changed_mask.any(axis)) for axis in (1, 0))
    if not len(rows):
        return base, None
    box = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    return base, box if changed_mask[box].size <= MAX_WINDOW_AREA * height * width else None


def _apply_patch(
    feature_map: np.ndarray, patch: tuple[Box, np.ndarray], crop: Box | None = None
) -> np.ndarray:
    """Return a copy of `feature_map[crop]` with the overlapping part of `patch` applied."""
    crop = crop or (slice(0, feature_map.shape[0]), slice(0, feature_map.shape[1]))
    (box, patch_values), patched_crop = patch, feature_map[crop].copy()

    def get_overlap(origin: Box) -> list[slice]:
        """Return the intersection of `box` and `crop`, relative to `origin`."""
        overlap = []
        for box_range, crop_range, origin_range in zip(box, crop, origin, strict=True):
            start = max(box_range.start, crop_range.start)
            stop = max(start, min(box_range.stop, crop_range.stop))
            overlap.append(slice(start - origin_range.start, stop - origin_range.start))
        return overlap

    patched_crop[*get_overlap(crop)] = patch_values[*get_overlap(box)]
    return patched_crop
