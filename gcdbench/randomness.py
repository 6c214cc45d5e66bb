"""Counter-based random numbers, computed on the model's device.

A draw is a function of the seed, the stream's role, the image, the step and the call number, so it
does not depend on the batch, the device or a resume. An integer hash of those values selects
offsets into two seeded tables of noise, and the draw is the sum of the two slices. That takes the
same few tensor operations for any batch size, all of them exact on every device.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cache
from itertools import count
from math import prod
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TABLE_BITS = 20
MAX_SLICE_LENGTH = 1024
UNIFORM_BITS = 23  # the sum of two such fractions is exact in float32
GOLDEN_GAMMA = 0x9E3779B97F4A7C15

Distribution = Literal["uniform", "normal"]


class StreamId(IntEnum):
    """The role of a stream. Streams with different roles are independent."""

    ATTACK = 0
    DEFENSE = 1
    CONFIRMATION = 2
    TARGET = 3
    CLEAN = 4
    PROBE = 5
    JUDGING = 6
    POOL = 7


class Streams:
    """One random stream for each of N images. Row n of a draw depends on stream n alone.

    The tables are public, so these numbers suit experiments, and not a deployed defense.

    Args:
        keys: int64 [N], on the device where the draws are computed.
        call_numbers: The counter of draws, if it is shared with other streams.
    """

    def __init__(self, keys: Tensor, call_numbers: Iterator[int] | None = None) -> None:
        self.keys = keys
        self._call_numbers = call_numbers or count()

    @classmethod
    def from_seed(cls, seed: int, role: StreamId, ids: Iterable[int], device: torch.device) -> Self:
        """Return the streams of the images with the dataset indices `ids`."""
        root_key = np.random.SeedSequence(seed, spawn_key=(role,)).generate_state(1, np.uint64)
        keys = _hash_counter(root_key + _hash_counter(np.fromiter(ids, np.uint64)))
        return cls(torch.as_tensor(keys.view(np.int64), device=device))

    def __getitem__(self, rows: NDArray[np.integer] | Tensor | slice) -> "Streams":
        """Select streams. They share the call counter, so no draw is repeated."""
        return Streams(self.keys[rows], self._call_numbers)

    def fold_in(self, counter: int | NDArray[np.integer]) -> "Streams":
        """Derive independent streams for a `counter`, such as a step, or for [N] counters."""
        salt: Any = _hash_counter(counter)
        if isinstance(counter, int):
            salt = _convert_to_int64(salt)
        else:
            salt = torch.as_tensor(salt.view(np.int64), device=self.keys.device)
        keys = (self.keys ^ salt).mul_(_convert_to_int64(GOLDEN_GAMMA))
        return Streams(keys.bitwise_xor_(keys >> 32))

    def uniform(self, *shape: int) -> Tensor:
        """Draw uniform numbers.

        Args:
            *shape: The shape of each image's draw.

        Returns:
            float32 [N, *shape] in [0, 1).
        """
        return self._draw_samples("uniform", shape)

    def normal(self, *shape: int) -> Tensor:
        """Draw standard normal numbers.

        Args:
            *shape: The shape of each image's draw.

        Returns:
            float32 [N, *shape].
        """
        return self._draw_samples("normal", shape)

    def signs(self, *shape: int) -> Tensor:
        """Draw random signs.

        Args:
            *shape: The shape of each image's draw.

        Returns:
            float32 [N, *shape] in {-1, +1}.
        """
        return self.uniform(*shape).mul_(2).floor_().mul_(2).sub_(1)

    def integers(self, high: int, *shape: int) -> Tensor:
        """Draw uniform integers.

        Args:
            high: The exclusive upper bound.
            *shape: The shape of each image's draw.

        Returns:
            int64 [N, *shape] in [0, `high`).
        """
        return (self.uniform(*shape).double() * high).long()

    def _draw_samples(self, distribution: Distribution, shape: tuple[int, ...]) -> Tensor:
        element_count, device = prod(shape), self.keys.device
        slice_count = max(1, -(-element_count // MAX_SLICE_LENGTH))
        keys = self.keys * _convert_to_int64(_hash_counter(next(self._call_numbers)) | 1)
        # Multiply-shift hashing. The offsets are signed; a negative one counts from the end.
        offsets = keys[:, None] * _get_multipliers(slice_count, device) >> 64 - TABLE_BITS
        first_table, second_table = _get_table_slices(
            distribution, -(-element_count // slice_count), device
        )
        samples = first_table[offsets[0]].add_(second_table[offsets[1]])
        if distribution == "uniform":
            samples.frac_()
        return samples.flatten(1)[:, :element_count].contiguous().view(len(keys), *shape)


class GeneratorStreams(Streams):
    """Draws the noise of a served defense from a NumPy generator, which no client can predict."""

    def __init__(self, generator: np.random.Generator, row_count: int, device: torch.device):
        super().__init__(torch.empty(row_count, device="meta"))
        self.generator, self.device = generator, device

    def __getitem__(self, rows: NDArray[np.integer] | Tensor | slice) -> Streams:
        return GeneratorStreams(self.generator, len(self.keys[rows]), self.device)

    def _draw_samples(self, distribution: Distribution, shape: tuple[int, ...]) -> Tensor:
        method_name = "random" if distribution == "uniform" else "standard_normal"
        samples = getattr(self.generator, method_name)((len(self.keys), *shape), np.float32)
        return torch.as_tensor(samples, device=self.device)


def _hash_counter(counter: Any) -> Any:
    """Return SplitMix64's output number `counter`, for an int or an array."""
    state = counter if isinstance(counter, int) else counter.astype(np.uint64)
    mask = 2**64 - 1
    state = (state + 1) * GOLDEN_GAMMA & mask
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & mask
    state = (state ^ state >> 27) * 0x94D049BB133111EB & mask
    return state ^ state >> 31


def _convert_to_int64(value: int) -> int:
    return value - (value >> 63 << 64)


@cache
@torch.inference_mode(False)
def _get_multipliers(slice_count: int, device: torch.device) -> Tensor:
    """Return odd int64 [2, 1, `slice_count`]: one for each table and each slice of a row."""
    odd_multipliers = _hash_counter(2**32 + np.arange(2 * slice_count)) | 1
    return torch.as_tensor(odd_multipliers.view(np.int64).reshape(2, 1, -1), device=device)


@cache
def _get_table_slices(
    distribution: Distribution, length: int, device: torch.device
) -> list[Tensor]:
    """Return a view [2**TABLE_BITS, `length`] of each table, whose row i starts at offset i."""
    tables = _get_tables(distribution, device)
    return [table.unfold(0, length, 1)[: 2**TABLE_BITS] for table in tables]


@cache
@torch.inference_mode(False)
def _get_tables(distribution: Distribution, device: torch.device) -> Tensor:
    """Return two tables, such that the sum of an entry of each has the `distribution` (mod 1)."""
    generator = np.random.Generator(np.random.SFC64(0))
    shape = 2, 2**TABLE_BITS + MAX_SLICE_LENGTH
    if distribution == "uniform":
        tables = generator.integers(2**UNIFORM_BITS, size=shape) / 2**UNIFORM_BITS
    else:
        tables = generator.standard_normal(shape)
        tables = (tables - tables.mean()) / (tables.std() * 2**0.5)
    return torch.as_tensor(tables.astype(np.float32), device=device)
