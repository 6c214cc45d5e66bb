"""The engine's entry point: runs attack requests, and yields their rows as they finish."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from gcdbench.engine.early_stopping import EarlyStopping
from gcdbench.engine.judging import select_attacked_images
from gcdbench.engine.pool_queries import run_pool_attack
from gcdbench.engine.scheduler import ImageResult, Scheduler
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.engine.slot_table import SlotTable
from gcdbench.progress import report_queries
from gcdbench.runtime.context import EvaluationContext
from gcdbench.storage.rows import Row


def run_attacks(
    context: EvaluationContext,
    requests: Sequence[AttackRequest],
    targets: Tensor | None = None,
    early_stopping: EarlyStopping | None = None,
) -> Iterator[list[ImageResult]]:
    """Attack the requested images that are classified correctly.

    Args:
        context: The model and the dataset.
        requests: The trials, which share a seed, a protocol, `targeted` and the model's batches.
        targets: The target class of each image of the dataset. By default they are drawn.
        early_stopping: If given, an attack stops on an image once another has been faster.

    Yields:
        The rows of the images that are not attacked; then, at each checkpoint, those that finished.
    """
    attacked_indices = {
        request: select_attacked_images(context, request.trial, request.image_indices)
        for request in requests
    }
    labels = context.images.labels
    yield [
        ImageResult(request, Row(image, int(labels[image])))
        for request in requests
        for image in np.setdiff1d(request.image_indices, attacked_indices[request]).tolist()
    ]
    pool_requests = {
        request: attacked_indices.pop(request)
        for request in requests
        if request.trial.attack.needs == "pool"
    }
    if attacked_indices:
        table = SlotTable(attacked_indices, labels, context.model.classes, targets)
        scheduler = Scheduler(context, table, early_stopping)
        retired_query_count = 0
        pool_query_count = sum(
            request.trial.count_max_queries(len(indices))
            for request, indices in pool_requests.items()
        )
        while scheduler.blocks or scheduler.is_pending.any():
            results = scheduler.run_window()
            retired_query_count += sum(result.row.queries for result in results)
            active_count = sum(len(block.slots) * block.query_count for block in scheduler.blocks)
            max_query_count = int(table.last_queries.sum()) + pool_query_count
            report_queries(retired_query_count + active_count, max_query_count)
            yield results
    for request, indices in pool_requests.items():
        yield from run_pool_attack(context, request, indices, targets, early_stopping)
