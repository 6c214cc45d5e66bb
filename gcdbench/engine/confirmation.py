"""The sequential test that separates an adversarial example from a chance misclassification."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gcdbench.data.images import Indices

ACCEPT_THRESHOLD = 12
REJECT_THRESHOLD = 2

Mask = NDArray[np.bool_]


def confirm_candidates(
    candidate_count: int, sample_misclassified: Callable[[Indices, Indices], Mask]
) -> tuple[Mask, Indices]:
    """Sample each candidate until misclassified or correct draws lead by their threshold.

    Each round takes the draws that are needed whatever their outcomes, so none is wasted.

    Args:
        candidate_count: How many points to test.
        sample_misclassified: Maps [M] candidate indices and their [M] draw numbers to whether each
            of those draws is misclassified.

    Returns:
        Whether each candidate is confirmed, and how many draws it took.
    """
    misclassified_lead, draw_counts = np.zeros((2, candidate_count), np.int64)
    while (
        needed_draws := np.minimum(
            misclassified_lead + REJECT_THRESHOLD, ACCEPT_THRESHOLD - misclassified_lead
        )
    ).any():
        candidates = np.repeat(np.arange(candidate_count), needed_draws)
        draw_counts += needed_draws
        draw_numbers = (
            np.arange(len(candidates)) + (draw_counts - needed_draws.cumsum())[candidates]
        )
        np.add.at(
            misclassified_lead,
            candidates,
            np.where(sample_misclassified(candidates, draw_numbers), 1, -1),
        )
    return misclassified_lead == ACCEPT_THRESHOLD, draw_counts
