"""A baseline that serves only the highest scores."""

from typing import ClassVar

import torch
from torch import Tensor

from gcdbench.defenses.base import LogitDefense
from gcdbench.randomness import Streams
from gcdbench.settings import Count


class TopK(LogitDefense):
    """Serves the `k` highest probabilities, renormalized, and 0 for all other classes.

    Args:
        k: The number of classes to keep.
    """

    k: Count = 5

    preserves_label: ClassVar[bool] = True

    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        dropped_classes = logits.argsort(dim=1, descending=True, stable=True)[:, self.k :]
        return logits.scatter(1, dropped_classes, -torch.inf).softmax(1)
