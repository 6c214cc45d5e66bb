"""The orthonormal discrete cosine transform (DCT-II) of images."""

from functools import cache
from math import pi

import torch
from torch import Tensor


def invert_dct(coefficients: Tensor, height: int, width: int) -> Tensor:
    """Return [N,C,height,width] images whose lowest frequencies are [N,C,h,w] `coefficients`."""
    row_basis = _get_basis(height, coefficients.device)[: coefficients.shape[2]]
    column_basis = _get_basis(width, coefficients.device)[: coefficients.shape[3]]
    return row_basis.T @ coefficients @ column_basis


@cache
@torch.inference_mode(False)
def _get_basis(size: int, device: torch.device) -> Tensor:
    """Return [size,size] orthonormal cosines, one per row, by increasing frequency."""
    indices = torch.arange(size, dtype=torch.float64)
    basis = (pi / size * indices[:, None] * (indices + 0.5)).cos()
    return (basis / basis.norm(dim=1, keepdim=True)).float().to(device)
