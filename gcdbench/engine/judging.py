"""What `protocol=paper` judges: one defended answer per clean image, and the current points.

No answer here counts against the query budget, reaches the attack or passes through a gate.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gcdbench.data.images import Indices
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.engine.replay import BlockQuery
from gcdbench.engine.slot_block import SlotBlock
from gcdbench.engine.trial import Trial
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.context import EvaluationContext
from gcdbench.runtime.readback import require_condition


class Scorer(Protocol):
    """The part of `Oracle` that answers a point without counting a query."""

    pipeline: DefensePipeline

    def prepare(self, images: Tensor) -> Tensor: ...

    def sample_scores(self, prepared_inputs: Tensor, rng: Streams | None, /) -> Tensor: ...


class Candidates(NamedTuple):
    """The points that may be successes. The first axis of every field is the slot."""

    points: Tensor
    scores: Tensor
    is_eligible: Tensor
    """Whether the point is judged after this query, and lies in the threat model."""
    has_overflowed: Tensor


@torch.inference_mode()
def select_attacked_images(context: EvaluationContext, trial: Trial, indices: Indices) -> Indices:
    """Return the ascending `indices` that the trial's protocol counts as classified correctly."""
    indices, model = np.unique(indices), context.model
    image_count = int(indices[-1]) + 1
    if trial.protocol == "strict" or trial.defense.preserves_label:
        return indices[context.get_correct_mask(image_count).numpy()[indices]]
    pipeline, correct_masks = DefensePipeline(trial.defense, model), []
    for batch_indices in np.split(indices, range(model.slot_count, len(indices), model.slot_count)):
        if pipeline.uses_only_logits:
            prepared_inputs = context.logits(image_count)[batch_indices.tolist()]
        else:
            prepared_inputs = context.images.load(batch_indices)
        rng = Streams.from_seed(trial.seed, StreamId.JUDGING, batch_indices, model.device)
        scores = pipeline.sample_scores(prepared_inputs.to(model.device), rng.fold_in(0)).cpu()
        labels = context.images.labels[batch_indices.tolist()]
        correct_masks.append((scores.argmax(1) == labels) & ~scores[:, 0].isnan())
    return indices[torch.cat(correct_masks).numpy()]


def score_current_points(
    oracle: Scorer, query: BlockQuery, prepared_inputs: Tensor, scores: Tensor
) -> Candidates:
    """Answer the points that the attack holds once it has been told the response to `query`.

    Args:
        oracle: The oracle that answered `query`.
        query: The query. Only its `rows` are judged; the journal holds the verdicts of the others.
        prepared_inputs: The oracle's prepared form of the queried points.
        scores: The scores that it served for them.
    """
    block, attack = query.block, query.block.attack
    queried_points = query.select(block.points)
    false_mask = torch.zeros(len(scores), dtype=torch.bool, device=scores.device)
    overflow_mask = attack.get_overflow_mask(block.state)
    has_overflowed = false_mask if overflow_mask is None else query.select(overflow_mask).clone()
    current_points = None if block.repeat_responses else block.get_current_points()
    points = queried_points if current_points is None else query.select(current_points)
    # Without noise, the prepared form is the scores. Behind a gate, `prepared_inputs` lacks it.
    reusable_inputs = scores if not oracle.pipeline.is_random else prepared_inputs
    is_reusable = not (oracle.pipeline.is_random and oracle.pipeline.gates)
    if current_points is not None:
        is_reusable &= attack.holds_queried_point and not len(query.cached_rows)
        if is_reusable:
            reusable_inputs = _update_point_cache(oracle, block, points, reusable_inputs)
    step_count = attack.count_steps(query.number)
    is_step_end = 0 < step_count < attack.count_steps(query.number + 1)
    if block.repeat_responses or not (is_step_end or current_points is None):
        return Candidates(points, scores, false_mask, has_overflowed)
    rng = query.select(block.judging_rng).fold_in(query.number)
    judged_scores = oracle.sample_scores(
        reusable_inputs if is_reusable else oracle.prepare(points), rng
    )
    was_rejected = scores[:, 0].isnan() & _get_equal_point_mask(points, queried_points)
    is_eligible = block.threat.contains(query.select(block.clean), points) & ~was_rejected
    return Candidates(points, judged_scores, is_eligible, has_overflowed)


def _update_point_cache(
    oracle: Scorer, block: SlotBlock, points: Tensor, prepared_inputs: Tensor
) -> Tensor:
    """Return the prepared form of the current `points`, given that of the last queried points."""
    is_queried = _get_equal_point_mask(points, block.points)
    if block.current_point_cache:
        cached_points, cached_inputs = block.current_point_cache
    elif block.state.t > 1:  # the journal answered the earlier queries
        cached_points, cached_inputs = points, oracle.prepare(points)
    else:
        cached_points, cached_inputs = block.points, prepared_inputs
    require_condition(
        (is_queried | _get_equal_point_mask(points, cached_points)).all(),
        f"{type(block.attack).__name__} moved to a point that it did not query, so it must "
        "declare `holds_queried_point = False`.",
    )
    is_queried = is_queried.view(-1, *[1] * (prepared_inputs.ndim - 1))
    block.current_point_cache = points, torch.where(is_queried, prepared_inputs, cached_inputs)
    return block.current_point_cache[1]


def _get_equal_point_mask(first_points: Tensor, second_points: Tensor) -> Tensor:
    """Return [N] whether two batches have equal points."""
    return (first_points == second_points).flatten(1).all(1)
