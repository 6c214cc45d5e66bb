"""Early stopping across attacks: a verdict needs only each image's fastest success."""

import numpy as np

from gcdbench.attacks import Attack
from gcdbench.data.images import Indices
from gcdbench.engine.slot_table import MAX_QUERY_NUMBER


class EarlyStopping:
    """Tracks the fastest success on each image, among attacks on one defense and threat model.

    Attacks with a surrogate have a verdict of their own, so they never stop the others.
    """

    def __init__(self, image_count: int) -> None:
        self._min_success_queries = np.full((2, image_count), MAX_QUERY_NUMBER)

    def record_successes(
        self, attack: Attack, image_indices: Indices, success_queries: Indices
    ) -> None:
        """Record the query numbers at which `attack` succeeded on distinct images."""
        for min_queries in self._min_success_queries[_get_group_index(attack) :]:
            min_queries[image_indices] = np.minimum(min_queries[image_indices], success_queries)

    def get_query_limits(self, attack: Attack, image_indices: Indices) -> Indices:
        """Return the query counts after which `attack` can no longer be fastest or tie."""
        return self._min_success_queries[_get_group_index(attack), image_indices]


def _get_group_index(attack: Attack) -> int:
    return int(attack.needs == "surrogates")
