"""A function's pass over the clean images, which resumes after an interruption.

A finished pass is not kept: the next command repeats it, to detect that the function has changed.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
import xxhash

from gcdbench.models.endpoint.response_log import ResponseLog
from gcdbench.runtime.context import EvaluationContext

RELATIVE_TOLERANCE = ABSOLUTE_TOLERANCE = 1e-4


def complete_clean_pass(context: EvaluationContext, image_count: int, directory: Path) -> None:
    """Cache the logits of the first `image_count` images in `context`.

    They are logged in `directory` until the pass is complete. The logits that an interrupted pass
    left there are replayed if they match those of the model's example images.
    """
    if context.cached_count >= image_count:
        return

    def compute_key(index: int) -> bytes:
        return xxhash.xxh3_128_digest(context.images.read_content(index), index)

    log, examples = ResponseLog(directory), context.model.example_logits.cpu().numpy()
    logged = np.array([log.pop(compute_key(index)) for index in range(len(examples))], object)
    if logged.shape != examples.shape or not np.allclose(
        logged.astype(float), examples, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE
    ):
        log.clear()
        for index, row in enumerate(examples):
            log.append(compute_key(index), row)
    replayed = []
    for index in range(context.cached_count, image_count):
        if (row := log.pop(compute_key(index))) is None:
            break
        replayed.append(row)
    if replayed:
        context.append_logits(torch.from_numpy(np.stack(replayed)))
    while (start := context.cached_count) < image_count:
        stop = min(start + context.model.micro_batch_size, image_count)
        for index, row in enumerate(context.logits(stop)[start:].numpy(), start):
            log.append(compute_key(index), row)
    shutil.rmtree(directory, ignore_errors=True)
