"""High-frequency periodic sign patterns, which alias in strided networks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.state import State, expand_per_image

# (vertical, horizontal) cycles per pixel: a checkerboard, columns and rows.
NYQUIST_FREQUENCIES = ((0.5, 0.5), (0, 0.5), (0.5, 0))


def sample_random_texture(s: State) -> Tensor:
    """Sample [N,C,H,W] stripes of ±1 with a random slope; gray with probability 1/2."""
    max_period = max(2, max(s.clean.shape[2:]) / 4)
    periods = (2 * (max_period / 2) ** s.rng.uniform(2)).round()
    frequency = s.rng.signs(2) / periods * (s.rng.integers(6, 2) > 0)
    is_gray = s.rng.uniform(1, 1, 1) < 0.5
    channel_signs = torch.where(is_gray, 1, s.rng.signs(s.clean.shape[1], 1, 1))
    vertical_frequency, horizontal_frequency = map(expand_per_image, frequency.unbind(1))
    phase = expand_per_image(s.rng.uniform())
    return channel_signs * _build_square_wave(s, vertical_frequency, horizontal_frequency, phase)


def sample_initial_texture(s: State) -> Tensor:
    """Return the [N,C,H,W] candidate texture for step `s.t` of the initialization.

    The first six are the gray Nyquist textures in both phases. After those, random textures
    alternate with random 8×8 sign grids, which serve models that are insensitive to textures.
    """
    phase, frequency_index = divmod(s.t, len(NYQUIST_FREQUENCIES))
    if phase > 1 and s.t % 2:
        return sample_random_texture(s)
    if phase > 1:
        return F.interpolate(s.rng.signs(s.clean.shape[1], 8, 8), s.clean.shape[2:], mode="nearest")
    vertical_frequency, horizontal_frequency = NYQUIST_FREQUENCIES[frequency_index]
    texture = _build_square_wave(s, vertical_frequency, horizontal_frequency, phase / 2)
    return texture.expand_as(s.clean)


def _build_square_wave(
    s: State,
    vertical_frequency: Tensor | float,
    horizontal_frequency: Tensor | float,
    phase: Tensor | float,
) -> Tensor:
    rows, columns = (
        torch.arange(size, dtype=s.clean.dtype, device=s.clean.device) for size in s.clean.shape[2:]
    )
    cycles = vertical_frequency * rows[:, None] + horizontal_frequency * columns + phase
    # Faster than the equivalent with `%` and `where`.
    return 1 - 2 * (2 * (cycles - cycles.floor())).floor_().clamp_max_(1)
