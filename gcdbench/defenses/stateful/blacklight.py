"""Blacklight: near-duplicate detection by pixel hashes."""

from functools import lru_cache
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import model_validator
from torch import Tensor

from gcdbench.defenses.base import Gate
from gcdbench.errors import InputError
from gcdbench.runtime.classifier import Classifier
from gcdbench.settings import Count, Seed

MAX_SMALL_IMAGE_SIZE = 64 * 64 * 3
HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2⁶⁴


class Blacklight(Gate):
    """Rejects a query that shares many hashes of its quantized pixels with an earlier query.

    This follows the implementation by the authors of OARS, the attack that breaks it.

    Args:
        capacity: The number of fingerprints in a history.
        window: The number of values in one hash: by default 20, or 50 for images above 64×64.
        stride: The step between windows: by default 1, or 25 for images above 64×64.
        quantum: The quantization step, for values from 0 to 255.
        hashes: The fingerprint size. The largest distinct hashes are kept.
        shared: The number of common hashes at which two queries match.
        salt: The seed of the offsets that are added before quantization. Keep it secret in
            production.

    Raises:
        InputError: If `shared` exceeds `hashes`.

    References:
        Li et al., Blacklight, USENIX Security 2022. Feng et al., OARS, CCS 2023.
    """

    window: Count | None = None
    stride: Count | None = None
    quantum: Count = 50
    hashes: Count = 50
    shared: Count = 25
    salt: Seed = 0

    remembers_refused: ClassVar[bool] = True

    @model_validator(mode="after")
    def _validate_match_threshold(self) -> Self:
        if self.shared > self.hashes:
            raise ValueError(f"shared={self.shared} can never be reached with hashes={self.hashes}")
        return self

    def fingerprint(self, model: Classifier, images: Tensor) -> Tensor:
        """Return int64 [N,hashes], padded with -1 where there are too few distinct hashes."""
        pixels = 255 * images.flatten(1).cpu().numpy()
        salted_pixels = pixels + _generate_offsets(self.salt, pixels.shape[1])
        salted_pixels[salted_pixels >= 255] -= 255
        levels = np.rint(salted_pixels / self.quantum).astype(np.uint64)
        hashes = np.sort(self._hash_windows(levels))
        hashes[:, 1:][hashes[:, 1:] == hashes[:, :-1]] = -1
        return torch.from_numpy(np.partition(hashes, -self.hashes)[:, -self.hashes :].copy())

    def refuses(self, fingerprint: Tensor, remembered: Tensor) -> bool:
        hashes, history = fingerprint.numpy(), remembered.numpy()
        hashes = hashes[hashes >= 0]
        # A lookup table of the lowest 16 bits excludes most rows much faster than a search.
        lookup_table = np.zeros(2**16, np.uint8)
        lookup_table[hashes.astype(np.uint16)] = 1
        candidates = history[lookup_table.take(history.astype(np.uint16)).sum(1) >= self.shared]
        return any((row[:, None] == hashes).sum() >= self.shared for row in candidates[::-1])

    def _hash_windows(self, levels: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Compute Σ level_k·MULTIPLIER^k over each window from prefix sums, then mix the bits."""
        input_size = levels.shape[1]
        defaults = (20, 1) if input_size <= MAX_SMALL_IMAGE_SIZE else (50, 25)
        window, stride = self.window or defaults[0], self.stride or defaults[1]
        if (input_size - window) // stride + 1 < self.hashes:
            raise InputError(
                f"Images of {input_size} values have fewer than hashes={self.hashes} windows. "
                "Lower Blacklight's window, stride, or hashes and shared."
            )
        terms = levels * _compute_powers(HASH_MULTIPLIER, input_size)
        prefix_sums = np.pad(terms.cumsum(1), ((0, 0), (1, 0)))
        inverse_powers = _compute_powers(pow(HASH_MULTIPLIER, -1, 2**64), input_size)
        window_sums = prefix_sums[:, window::stride] - prefix_sums[:, :-window:stride]
        hashes = window_sums * inverse_powers[: input_size - window + 1 : stride]
        hashes = (hashes ^ hashes >> 32) * HASH_MULTIPLIER
        return ((hashes ^ hashes >> 29) >> 1).astype(np.int64)


@lru_cache(8)
def _generate_offsets(salt: int, length: int) -> NDArray[np.float32]:
    return np.random.default_rng(salt).integers(255, size=length).astype(np.float32)


@lru_cache(8)
def _compute_powers(base: int, length: int) -> NDArray[np.uint64]:
    return np.full(length, base, np.uint64).cumprod(dtype=np.uint64)
