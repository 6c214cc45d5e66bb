"""A baseline that serves no scores."""

from typing import ClassVar

import torch
from torch import Tensor

from gcdbench.defenses.base import LogitDefense
from gcdbench.randomness import Streams


class LabelOnly(LogitDefense):
    """Serves the predicted class as a one-hot vector."""

    preserves_label: ClassVar[bool] = True

    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
