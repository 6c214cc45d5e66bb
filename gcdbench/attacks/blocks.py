"""The coarse-to-fine partition of coordinates that SignHunter and RayS flip.

Level h partitions d coordinates into blocks of size ⌈d/2ʰ⌉. Blocks are numbered level by level, and
the index wraps around after the last level.
"""

from functools import cache
from math import ceil

import torch
from torch import Tensor


@cache
def _get_block_bounds(coordinate_count: int, device: torch.device) -> Tensor:
    """Return the [B,2] start and stop indices of the blocks of all levels."""
    block_lengths = [
        ceil(coordinate_count / 2**level)
        for level in range((coordinate_count - 1).bit_length() + 1)
    ]
    starts = [torch.arange(0, coordinate_count, length, device=device) for length in block_lengths]
    stops = [start + length for start, length in zip(starts, block_lengths, strict=True)]
    return torch.stack([torch.cat(starts), torch.cat(stops)], 1)


def get_block_slice(coordinate_count: int, block_index: int) -> slice:
    """Return the coordinates of one block, without using the device."""
    bounds = _get_block_bounds(coordinate_count, torch.device("cpu"))
    return slice(*bounds[block_index % len(bounds)].tolist())


def get_block_mask(coordinate_count: int, block_index: Tensor) -> Tensor:
    """Return the [N,d] mask of the coordinates of each of the [N] blocks."""
    bounds = _get_block_bounds(coordinate_count, block_index.device)
    start, stop = bounds[block_index % len(bounds)].split(1, 1)
    coordinates = torch.arange(coordinate_count, device=block_index.device)
    return (coordinates >= start) & (coordinates < stop)
