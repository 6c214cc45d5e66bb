"""Oracle-guided adaptive rejection sampling (OARS), applied to Square."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from gcdbench.attacks.base import Requirement
from gcdbench.attacks.generator import OneImageAttack, Queries
from gcdbench.attacks.score.square import compute_window_side
from gcdbench.attacks.state import State
from gcdbench.settings import Positive

MAX_SMALL_IMAGE_SIDE, MAX_WINDOW_COUNT = 64, 100


class OARSSquare(OneImageAttack):
    """Square that uses rejections to calibrate the number and minimum side of its windows.

    Args:
        p_init: The fraction of the image area that the first windows cover.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Feng et al., 2023.
    """

    norm: Literal["linf"] = "linf"
    p_init: Annotated[Positive, Field(le=1)] = 0.05

    needs: ClassVar[Requirement] = "refusals"

    def search(self, s: State) -> Queries[None]:
        channel_count, height, width = s.clean.shape[1:]
        is_small_image = min(height, width) <= MAX_SMALL_IMAGE_SIDE
        min_window_count, bisection_steps, max_side = (
            (10, 10, 32) if is_small_image else (50, 3, 100)
        )

        def get_scheduled_side(t: int) -> int:
            return compute_window_side(self.p_init, t, height, width)

        point = (s.clean + self.eps * s.rng.signs(channel_count, 1, width)).clamp(0, 1)
        L = (yield point).L
        window_count = yield from _find_min_accepted_value(
            low=min_window_count,
            high=MAX_WINDOW_COUNT,
            bisection_steps=bisection_steps,
            trial_count=5,
            max_rejection_rate=0,
            build_point=partial(self._resample_windows, s, point, get_scheduled_side(0)),
        )
        min_side = yield from _find_min_accepted_value(
            low=1,
            high=max_side,
            bisection_steps=10,
            trial_count=10,
            max_rejection_rate=0.5,
            build_point=partial(self._resample_windows, s, point, window_count=window_count),
        )
        for t in count():
            side = max(get_scheduled_side(t), min_side)
            proposal = self._resample_windows(s, point, side, window_count)
            if (proposal_loss := (yield proposal).L) > L:  # False for a rejected query
                point, L = proposal, proposal_loss

    def _resample_windows(self, s: State, point: Tensor, side: int, window_count: int) -> Tensor:
        """Return a copy of `point` in which each random window has a new sign per channel."""
        channel_count, height, width = point.shape[1:]
        side = max(1, min(side, height - 1, width - 1))
        uniform_samples = s.rng.uniform(window_count, 2 + channel_count)[0].cpu().numpy()
        position_counts = height - side + 1, width - side + 1
        corners = (uniform_samples[:, :2] * position_counts).astype(int).tolist()
        window_deltas = np.where(uniform_samples[:, 2:, None, None] < 0.5, -self.eps, self.eps)
        perturbation = (point - s.clean)[0].cpu().numpy()
        for (top, left), window_delta in zip(corners, window_deltas, strict=True):
            perturbation[:, top : top + side, left : left + side] = window_delta
        return (s.clean + torch.from_numpy(perturbation).to(point.device)).clamp_(0, 1)


def _find_min_accepted_value(
    low: float,
    high: float,
    bisection_steps: int,
    trial_count: int,
    max_rejection_rate: float,
    build_point: Callable[[int], Tensor],
) -> Queries[int]:
    """Bisect for the smallest m at which `build_point(m)` stays within `max_rejection_rate`."""
    for _ in range(bisection_steps):
        middle, rejected_count = (low + high) / 2, 0
        for _ in range(trial_count):
            rejected_count += bool((yield build_point(int(middle))).refused)
        is_accepted = rejected_count <= max_rejection_rate * trial_count
        low, high = (low, middle) if is_accepted else (middle, high)
    return int(high)
