"""Weave: random search over texture patches."""

from math import sqrt
from typing import ClassVar, Literal

import torch
from torch import Tensor

from gcdbench.attacks.random_search import RandomSearch, SearchState
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.textures import sample_initial_texture, sample_random_texture
from gcdbench.settings import Count, Positive

AREA_HALVING_STEP = 60  # the step at which the median window area is half of its initial value
LOG_SIDE_STD = 0.35  # the standard deviation of the logarithm of a window's side


class WeaveState(SearchState):
    signs: Tensor
    """[N,C,H,W] the signs of the current perturbation, before clamping to [0,1]."""
    proposal_signs: Tensor
    """[N,C,H,W] the signs of the last proposal."""


class Weave(RandomSearch):
    """Starts from the best of several full-image textures, then resamples one window per step.

    A window receives a constant sign per channel, a random texture, or its own negated signs.
    Intended for deterministic scores.

    Args:
        opening: The number of full-image textures that the initialization queries.
        side: The side of the first windows, as a fraction of the image side.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack, derived from Square (Andriushchenko et al., 2020).
    """

    norm: Literal["linf"] = "linf"
    opening: Count = 20
    side: Positive = 0.25

    state_type: ClassVar[type[State]] = WeaveState

    def first(self, s: WeaveState) -> Tensor:
        s.signs = sample_initial_texture(s)
        return self._apply_signs(s, s.signs)

    def propose(self, s: WeaveState) -> Tensor:
        if s.t < self.opening:
            return self._apply_signs(s, sample_initial_texture(s))
        window_mask, patch_type = self._sample_window(s), s.rng.uniform(1, 1, 1)
        constant_signs = s.rng.signs(s.clean.shape[1], 1, 1)
        # Multiplication by 0/1 masks is several times faster than `where`.
        constant_mask = patch_type < 1 / 2
        texture_mask = ((patch_type >= 1 / 2) & (patch_type < 5 / 6)).float()
        flip_mask = (patch_type >= 5 / 6).float()
        patch = sample_random_texture(s).mul_(texture_mask).add_(constant_signs * constant_mask)
        patch.addcmul_(s.signs, flip_mask, value=-1)
        is_correlated = (patch * s.signs).mul_(window_mask).sum((1, 2, 3), keepdim=True) > 0
        return self._apply_signs(
            s, s.signs.lerp(patch.mul_(1 - 2 * is_correlated.float()), window_mask)
        )

    def apply_acceptance(self, s: WeaveState, accepted: Tensor, L: Tensor) -> None:
        super().apply_acceptance(s, accepted, L)
        s.signs = s.signs.lerp(s.proposal_signs, expand_per_image(accepted.float()))

    def _apply_signs(self, s: WeaveState, signs: Tensor) -> Tensor:
        s.proposal_signs = signs
        return s.clean.add(signs, alpha=self.eps).clamp_(0, 1)

    def _sample_window(self, s: WeaveState) -> Tensor:
        """Sample a [N,1,H,W] 0/1 mask of a square whose expected area decreases with `s.t`."""
        height, width = s.clean.shape[2:]
        area_divisor = 1 + (s.t - self.opening) / AREA_HALVING_STEP
        median_side = self.side * sqrt(height * width / area_divisor)
        radius = (median_side / 2 * (LOG_SIDE_STD * s.rng.normal(1)).exp()).clamp_min(1)
        return sample_window_mask(s, radius)


def sample_window_mask(s: State, radius: Tensor | float) -> Tensor:
    """Sample a [N,1,H,W] 0/1 mask of a square of side 2·`radius`, biased toward the center."""
    height, width = s.clean.shape[2:]
    centers = (size * s.rng.uniform(2).mean(1, keepdim=True) for size in (height, width))
    row_mask, column_mask = (
        (torch.arange(size, device=s.clean.device) + 0.5 - center).abs() <= radius
        for size, center in zip((height, width), centers, strict=True)
    )
    return row_mask.float()[:, None, :, None] * column_mask.float()[:, None, None]
