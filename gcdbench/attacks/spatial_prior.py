"""A prior on where in an image a classifier's input gradient is large."""

from functools import cache

import torch
from torch import Tensor

BORDER_WEIGHT = 0.25


@cache
@torch.inference_mode(False)
def get_center_weights(height: int, width: int, device: torch.device) -> Tensor:
    """Return [H,W] weights that decrease from 1 at the center to `BORDER_WEIGHT` at the border."""
    row_weights, column_weights = (
        (torch.pi * (torch.arange(size) + 0.5) / size).sin() for size in (height, width)
    )
    weights = BORDER_WEIGHT + (1 - BORDER_WEIGHT) * row_weights[:, None] * column_weights
    return weights.to(device)
