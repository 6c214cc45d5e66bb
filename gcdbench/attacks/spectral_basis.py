"""An orthonormal basis of images, ordered from smooth gray patterns to fine colored ones.

The input gradient of an adversarially trained model is concentrated in low frequencies, in the
luminance and near the image center, so the first basis vectors capture most of it.
"""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_FREQUENCY_COUNT = 32  # per image axis
CENTER_WARP = 0.4  # the relative increase of the spatial frequency at the image center
FREQUENCY_OFFSET = 2  # added to a frequency before the factor for its color multiplies it


@dataclass(frozen=True)
class SpectralBasis:
    """The products of one cosine along the channels, one along the rows and one along the columns.

    Attributes:
        colors: [C,C] orthonormal rows, of which the first is gray.
        rows: [h,H] orthonormal rows.
        columns: [w,W] orthonormal rows.
        ranks: [C,h,w] the index of each basis vector in `order`.
        order: The (color, row, column) indices of the basis vectors, from coarse to fine.
    """

    colors: Tensor
    rows: Tensor
    columns: Tensor
    ranks: Tensor
    order: list[list[int]]

    def get_indices(self, rank: int) -> list[int]:
        """Return the entry of `order` for `rank`, which wraps around after the last one."""
        return self.order[rank % len(self.order)]

    def build_vector(self, rank: int) -> Tensor:
        """Return the [C,H,W] basis vector of `rank`."""
        color, row, column = self.get_indices(rank)
        return self.colors[color, :, None, None] * self.rows[row, :, None] * self.columns[column]

    def compute_coefficients(self, images: Tensor) -> Tensor:
        """Project [...,C,H,W] images to [...,C,h,w] coefficients."""
        planes = self.rows @ images @ self.columns.T
        return (self.colors @ planes.flatten(-2)).view_as(planes)

    def synthesize_images(self, coefficients: Tensor) -> Tensor:
        """Map [...,C,h,w] coefficients to [...,C,H,W] images."""
        planes = self.rows.T @ coefficients @ self.columns
        return (self.colors.T @ planes.flatten(-2)).view_as(planes)


@cache
@torch.inference_mode(False)
def get_spectral_basis(shape: tuple[int, ...], device: torch.device) -> SpectralBasis:
    """Return the basis for images of `shape` (C, H, W)."""
    colors = _build_cosine_matrix(shape[0], shape[0], warp=0)
    rows, columns = (
        _build_cosine_matrix(size, min(size, MAX_FREQUENCY_COUNT), CENTER_WARP)
        for size in shape[1:]
    )
    indices = np.indices((len(colors), len(rows), len(columns)))
    frequencies = np.sqrt(indices[1] ** 2 + indices[2] ** 2)
    order = ((frequencies + FREQUENCY_OFFSET) * (1 + np.sqrt(indices[0]))).argsort(None, "stable")
    ranks = order.argsort().reshape(frequencies.shape)
    upload = partial(torch.as_tensor, dtype=torch.float32, device=device)
    ordered_indices = indices.reshape(3, -1).T[order].tolist()
    return SpectralBasis(
        upload(colors), upload(rows), upload(columns), upload(ranks), ordered_indices
    )


def _build_cosine_matrix(size: int, frequency_count: int, warp: float) -> NDArray[np.float64]:
    """Return the [frequency_count, size] orthonormalized DCT-II of a warped axis."""
    angles = np.pi * (np.arange(size) + 0.5) / size
    warped_angles = angles - warp * np.sin(2 * angles) / 2
    cosines = np.cos(warped_angles[:, None] * np.arange(frequency_count))
    q, r = np.linalg.qr(cosines * np.sqrt(1 - warp * np.cos(2 * angles))[:, None])
    return (q * np.sign(r.diagonal())).T
