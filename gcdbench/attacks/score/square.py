"""Square Attack."""

from bisect import bisect_left
from functools import cache
from itertools import product
from math import sqrt
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from gcdbench.attacks.base import Attack
from gcdbench.attacks.random_search import RandomSearch, SearchState
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.threat import compute_l2_norm, normalize_l2
from gcdbench.settings import Flag, Positive

AREA_HALVING_STEPS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


def compute_window_side(p_init: float, step: int, height: int, width: int) -> int:
    """Return the window side at `step`. The area halves after each of `AREA_HALVING_STEPS`."""
    return round(sqrt(p_init / 2 ** bisect_left(AREA_HALVING_STEPS, step) * height * width))


class Square(RandomSearch):
    """Random search that resamples the perturbation in one square window per step.

    Args:
        p_init: The fraction of the image area that the first windows cover.
        normalize_rows: Give each row of the l2 pattern unit norm, as the paper's code does, instead
            of the whole pattern. `protocol=paper` sets it.
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Andriushchenko et al., 2020.
    """

    p_init: Annotated[Positive, Field(le=1)] = 0.05
    normalize_rows: Flag = False

    def adapt_to_paper_protocol(self) -> Attack:
        return self.model_copy(update={"normalize_rows": self.norm == "l2"})

    def first(self, s: SearchState) -> Tensor:
        channel_count, _, width = s.clean.shape[1:]
        if self.norm == "linf":
            direction = s.rng.signs(channel_count, 1, width)
        else:
            direction = normalize_l2(sample_initial_l2_pattern(s, self.normalize_rows))
        return (s.clean + self.eps * direction).clamp(0, 1)

    def propose(self, s: SearchState) -> Tensor:
        height, width = s.clean.shape[2:]
        side = compute_window_side(self.p_init, s.t - 1, height, width)
        image_side = min(height, width)
        if self.norm == "linf":
            return self._propose_linf(s, max(1, min(side, image_side - 1)))
        return self._propose_l2(s, min(max(3, side) | 1, image_side))

    def _propose_linf(self, s: SearchState, side: int) -> Tensor:
        channel_count = s.x.shape[1]
        uniform_samples = s.rng.uniform(1 + 2 * channel_count, 1)
        position_samples, sign_samples, flip_samples = uniform_samples.split(
            [1, channel_count, channel_count], 1
        )
        window_indices = get_window_indices(s, side, position_samples)
        clean, x = s.clean.flatten(2).gather(2, window_indices), s.x.flatten(2)
        perturbation = torch.where(sign_samples < 0.5, -self.eps, self.eps)
        window_pixels = (clean + perturbation).clamp_(0, 1)
        is_unchanged = (window_pixels == x.gather(2, window_indices)).all((1, 2), keepdim=True)
        # If the proposal equals the current point, flip a non-empty random subset of the signs.
        flip_threshold = flip_samples.amin(1, keepdim=True).clamp_min_(0.5)
        flip_mask = is_unchanged & (flip_samples <= flip_threshold)
        window_pixels = (clean + torch.where(flip_mask, -perturbation, perturbation)).clamp_(0, 1)
        return x.scatter(2, window_indices, window_pixels).view_as(s.x)

    def _propose_l2(self, s: SearchState, side: int) -> Tensor:
        channel_count = s.x.shape[1]
        position_samples = s.rng.uniform(2, 1).split(1, 1)
        w1, w2 = (get_window_indices(s, side, sample) for sample in position_samples)
        pattern = sample_signed_pattern(s, side, self.normalize_rows)
        perturbation = s.x - s.clean
        unused_energy = (self.eps**2 - compute_l2_norm(perturbation)[..., 0] ** 2).clamp_min(0)
        delta = perturbation.flatten(2)
        old_window_delta = delta.gather(2, w1)
        w1_energy = compute_energy(old_window_delta)
        w2_exclusive_energy = compute_energy(delta.scatter_(2, w1, 0).gather(2, w2))
        window_norm = (unused_energy / channel_count + w1_energy + w2_exclusive_energy).sqrt()
        v = pattern.flatten(2) + old_window_delta / (w1_energy.sqrt() + 1e-10)
        new_window_delta = v * window_norm / compute_energy(v).sqrt().clamp_min(1e-30)
        delta.scatter_(2, w2, 0).scatter_(2, w1, new_window_delta)
        return s.clean.add(normalize_l2(delta.view_as(s.x)), alpha=self.eps).clamp_(0, 1)


def compute_energy(window_delta: Tensor) -> Tensor:
    """Return the [N,C,1] sums of squares of [N,C,M] values."""
    return window_delta.square().sum(2, keepdim=True)


def get_window_indices(s: State, side: int, position_samples: Tensor) -> Tensor:
    """Return the [N,C,side²] flat pixel indices of windows at [N,1,1] positions in [0,1)."""
    batch_size, channel_count, height, width = s.clean.shape
    corners, offsets = get_window_grid(height, width, side, s.clean.device)
    corner = corners[(position_samples.double() * len(corners)).long()]
    return (corner + offsets).expand(batch_size, channel_count, -1)


@cache
def get_window_grid(
    height: int, width: int, side: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the flat indices of all top-left corners, and the offsets within a window."""
    pixel_indices = torch.arange(height * width, device=device).view(height, width)
    corners = pixel_indices[: height - side + 1, : width - side + 1]
    return corners.flatten(), pixel_indices[:side, :side].flatten()


def build_bump(height: int, width: int, device: torch.device) -> Tensor:
    """Build R(a,b): concentric rectangles that increase toward the center, with unit l2 norm."""
    rows, columns = (torch.arange(size, device=device) - size // 2 for size in (height, width))
    ring_indices = torch.maximum(rows.abs()[:, None], columns.abs())
    k = torch.arange(max(height, width) // 2 + 1, 0, -1, device=device)
    bump = (1 / k**2).cumsum(0).flip(0)[ring_indices]
    return bump / bump.norm()


@cache
def build_bump_pair(side: int, device: torch.device) -> Tensor:
    """Build B(s): a positive bump above a negative one, with unit l2 norm."""
    if side == 1:
        return torch.ones(1, 1, device=device)
    top_bump, bottom_bump = (
        build_bump(height, side, device) for height in (side // 2, side - side // 2)
    )
    pattern = torch.cat([top_bump, -bottom_bump])
    return pattern / pattern.norm()


def sample_signed_pattern(s: State, side: int, normalize_rows: bool) -> Tensor:
    """Sample [N,C,side,side]: B, transposed with probability 1/2, times a sign per channel."""
    pattern = build_bump_pair(side, s.clean.device)
    if normalize_rows:
        pattern = pattern / pattern.norm(dim=1, keepdim=True)
    oriented_pattern = torch.where(expand_per_image(s.rng.uniform() < 0.5), pattern.T, pattern)
    return oriented_pattern * s.rng.signs(s.clean.shape[1], 1, 1)


def sample_initial_l2_pattern(s: State, normalize_rows: bool) -> Tensor:
    """Sample the [N,C,H,W] initial l2 direction: a centered 5×5 grid of signed patterns."""
    height, width = s.clean.shape[2:]
    grid_size = min(5, height, width)
    side = min(height, width) // grid_size
    top_offsets, left_offsets = (
        (size - grid_size * side) // 2 + side * torch.arange(grid_size) for size in (height, width)
    )
    perturbation = torch.zeros_like(s.clean)
    for top, left in product(top_offsets.tolist(), left_offsets.tolist()):
        pattern = sample_signed_pattern(s, side, normalize_rows)
        perturbation[:, :, top : top + side, left : left + side] = pattern
    return perturbation
