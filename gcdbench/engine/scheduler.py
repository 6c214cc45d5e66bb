"""Admits slots, runs a window of their steps, and retires those that finish."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from gcdbench.data.images import Indices
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.engine.early_stopping import EarlyStopping
from gcdbench.engine.oracle import Oracle, run_step
from gcdbench.engine.slot_block import AttackRequest, SlotBlock
from gcdbench.engine.slot_table import QUERY_NUMBER_COLUMN, SlotTable
from gcdbench.engine.window import AdversarialExample, Window
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.context import EvaluationContext
from gcdbench.runtime.readback import defer_reads
from gcdbench.storage.rows import Row

MAX_WINDOW_LENGTH = 32
MAX_WINDOW_ELEMENT_COUNT = 2**28
"""Bounds the memory of a window's points, which stay on the device until the checkpoint."""
STEPS_PER_WINDOW_STEP = 8
"""A window grows by one step per this many completed steps, which bounds discarded queries."""
MIN_FORECAST_STEPS = 20
TF32_RESOLUTION = 2**-10


class ImageResult(NamedTuple):
    request: AttackRequest
    row: Row
    example: AdversarialExample | None = None
    device_description: str = ""
    """The device and arithmetic that answered, if the image was attacked."""


class Scheduler:
    """Holds the running blocks. A block's slots start together and are never refilled."""

    def __init__(
        self, context: EvaluationContext, table: SlotTable, early_stopping: EarlyStopping | None
    ) -> None:
        self.images, self.model = context.images, context.model
        self.table, self.early_stopping = table, early_stopping
        self.is_pending = np.ones(len(table.image_indices), bool)
        """Whether each slot has yet to start."""
        self.blocks: list[SlotBlock] = []
        self.oracles: dict[AttackRequest, Oracle] = {}
        shared_oracles: dict[object, Oracle] = {}
        for request in table.requests:
            defense = request.trial.defense
            has_small_probes = _has_small_probes(request, self.model)
            # Rounding would hide small probes, and so act as a defense, unless noise already does.
            is_exact = has_small_probes and not defense.random
            search_model = None if has_small_probes or defense.gates else context.half_model
            oracle = Oracle(DefensePipeline(defense, search_model or self.model), table, is_exact)
            if search_model:
                oracle.verifier = Oracle(DefensePipeline(defense, self.model), table, is_exact)
            self.oracles[request] = shared_oracles.setdefault(
                (id(defense), is_exact, search_model), oracle
            )

    @torch.inference_mode()
    def run_window(self) -> list[ImageResult]:
        """Run one window, and return the results of the slots that it finished."""
        free_slot_count = self.model.slot_count - sum(len(block.slots) for block in self.blocks)
        if self.is_pending.any() and 2 * free_slot_count >= self.model.slot_count:
            self._admit_slots(free_slot_count)
        self.model.hint_workload(self._estimate_remaining_evaluations())
        window_length, windows = choose_window_length(self.model, self.blocks), []
        for group in self._group_blocks_by_pass():
            first_oracle = next(iter(group))
            with defer_reads(), first_oracle.pipeline.model.use_graph_replay(first_oracle.exact):
                step_rows = [run_step(group) for _ in range(window_length)]
                for oracle, steps in zip(group, zip(*step_rows, strict=True), strict=True):
                    if evaluated_steps := list(filter(None, steps)):
                        windows.append(Window(oracle, evaluated_steps))
        return self._retire_slots(self._count_queries(windows))

    def _group_blocks_by_pass(self) -> list[dict[Oracle, list[SlotBlock]]]:
        """Group the blocks that share each model pass, by oracle."""
        groups = defaultdict[object, dict[Oracle, list[SlotBlock]]](dict)
        for block in self.blocks:
            oracle = self.oracles[block.request]
            key: object = oracle
            if block.attack.repeats > 1:
                key = block
            elif oracle.pipeline.can_share_pass:
                key = oracle.pipeline.model, oracle.exact
            groups[key].setdefault(oracle, []).append(block)
        return list(groups.values())

    def _admit_slots(self, slot_count: int) -> None:
        """Start up to `slot_count` slots: by request, since large blocks take fewer operations.

        Under early stopping, all attacks on an image start together instead.
        """
        table, device = self.table, self.model.device
        if self.early_stopping:
            image_count = max(1, slot_count // len(table.requests))
            next_images = np.unique(table.image_indices[self.is_pending])[:image_count]
            is_admitted = np.isin(table.image_indices, next_images)
        else:
            is_admitted = self.is_pending & (self.is_pending.cumsum() <= slot_count)
        self.is_pending &= ~is_admitted
        image_indices = np.unique(table.image_indices[is_admitted])
        clean_images = self.images.load(image_indices).to(device)
        for index, request in enumerate(table.requests):
            slots: Indices = np.flatnonzero(is_admitted & (table.request_indices == index))
            if len(slots):
                block_indices = table.image_indices[slots]
                block_clean_images = clean_images[np.searchsorted(image_indices, block_indices)]
                goals = torch.as_tensor(table.goals[slots], device=device)
                self.blocks.append(
                    SlotBlock(request, self.model, block_indices, slots, block_clean_images, goals)
                )

    def _estimate_remaining_evaluations(self) -> int:
        """An image that is active after t steps is assumed to need t more."""
        oldest_block = min(
            self.blocks, key=lambda block: (-block.query_count, block.attack.repeats)
        )
        remaining_steps = (
            oldest_block.trial.queries - oldest_block.query_count
        ) // oldest_block.attack.repeats
        slot_count = int(self.is_pending.sum()) + sum(len(block.slots) for block in self.blocks)
        return slot_count * min(remaining_steps, max(oldest_block.state.t, MIN_FORECAST_STEPS))

    def _count_queries(self, windows: list[Window]) -> dict[int, AdversarialExample]:
        """Count each slot's queries up to its last, and return the successes by slot."""
        table, examples = self.table, dict[int, AdversarialExample]()
        for window in windows:
            table.add_successes(window.slots[window.is_success], window.records[window.is_success])
        if self.early_stopping:
            for block in self.blocks:
                success_queries = table.success_queries[block.slots]
                self.early_stopping.record_successes(
                    block.attack, block.image_indices, success_queries
                )
            for block in self.blocks:
                query_limits = self.early_stopping.get_query_limits(
                    block.attack, block.image_indices
                )
                table.last_queries[block.slots] = table.last_queries[block.slots].clip(
                    max=query_limits
                )
        for window in windows:
            is_counted = window.records[:, QUERY_NUMBER_COLUMN] <= table.last_queries[window.slots]
            table.add_queries(window.slots[is_counted], window.records[is_counted])
            # A success is never replayed, so that it is always judged on the model itself.
            window.journal_writer.write(window.records, is_counted & ~window.is_success)
            if len(success_positions := np.flatnonzero(is_counted & window.is_success)):
                examples |= window.read_examples(success_positions)
        return examples

    def _retire_slots(self, examples: dict[int, AdversarialExample]) -> list[ImageResult]:
        results = []
        for block in self.blocks:
            is_active = block.query_count < self.table.last_queries[block.slots]
            if is_active.all():
                continue
            oracle = self.oracles[block.request]
            for slot in block.slots[~is_active].tolist():
                oracle.histories.pop(slot, None)
                example = examples.get(slot)
                row = self.table.build_row(slot, example.distance if example else None)
                results.append(ImageResult(block.request, row, example, oracle.device_description))
            block.compact(is_active)
        self.blocks = [block for block in self.blocks if len(block.slots)]
        return results


def choose_window_length(model: Classifier, blocks: list[SlotBlock]) -> int:
    """Return how many steps to run before the next checkpoint.

    It is 1 where a read costs nothing, or a query after a success does: on a CPU, for a function,
    an endpoint or a random model, behind a gate, and while a journal is replayed.
    """
    is_local = isinstance(model.network, nn.Module) and not model.random
    if not is_local or model.device.type == "cpu" or any(map(_needs_read_every_step, blocks)):
        return 1
    element_count = sum(block.clean.numel() + len(block.slots) * model.classes for block in blocks)
    window_length = min(
        MAX_WINDOW_LENGTH,
        MAX_WINDOW_ELEMENT_COUNT // element_count,
        *(block.query_count // STEPS_PER_WINDOW_STEP for block in blocks),
        *(block.budget - block.query_count for block in blocks),
    )
    return max(1, window_length)


def _needs_read_every_step(block: SlotBlock) -> bool:
    journal = block.request.journal
    return bool(block.trial.defense.gates or (journal and journal.has_cached_steps))


def _has_small_probes(request: AttackRequest, model: Classifier) -> bool:
    """Return whether the attack's probes are below the resolution of TF32 and float16."""
    input_size = model.examples.shape[1:].numel()
    return request.trial.attack.get_probe_magnitude(input_size) < TF32_RESOLUTION
