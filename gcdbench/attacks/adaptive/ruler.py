"""Ruler: an adaptive attack that inverts a deterministic transformation of the margin."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.decision.on_labels import OnLabels, OnLabelsState
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.settings import Count

CALIBRATION_POINT_COUNT = 64
CALIBRATION_RANGE = 1.2  # as a multiple of the distance to the decision boundary
MAX_SLOPE_RATIO = 3  # a segment that is steeper, relative to its neighbors, is a discontinuity
MAX_EXTRAPOLATION = 1.5  # the length by which a segment may be extended, in calibration indices
MAX_INDEX_GAIN = 8  # the largest plausible improvement from one proposal, in calibration indices
DISTANCE_PENALTY = 0.05  # the weight of the distance from the current index; extrapolation has 1


class RulerState(OnLabelsState):
    calibration_losses: Tensor
    """[N,CALIBRATION_POINT_COUNT] served losses on the ray from the clean image through `inner.x`.
    """


class Ruler(OnLabels):
    """Calibrates the served loss against the distance to the decision boundary, then inverts it.

    A decision-based phase finds a direction along which the true margin decreases. The attack
    records the served loss at equally spaced points from the clean image to the boundary, and then
    maps each served loss to an index on that curve. This inverts any fixed injective transformation
    of the margin, such as a reversal, a sawtooth or a permutation of intervals.

    Args:
        attack: The wrapped random search.
        scouting: The number of queries in the decision-based phase.
        step: As in `OnLabels`, for the decision-based phase.
        patience: As in `OnLabels`, for the decision-based phase.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    scouting: Count = 100

    state_type: ClassVar[type[State]] = RulerState
    uses_loss: ClassVar[bool] = True
    labels_only: ClassVar[bool] = False

    def start(self, s: Any) -> None:
        super().start(s)
        s.calibration_losses = s.inner.L.new_zeros(len(s.clean), CALIBRATION_POINT_COUNT)

    def ask(self, s: Any) -> Tensor:
        if (calibration_index := s.t - self.scouting) < 0:
            return super().ask(s)
        if calibration_index < CALIBRATION_POINT_COUNT:
            scale = expand_per_image(calibration_index * compute_scale_step(s))
            return s.clean.lerp(s.inner.x, scale).clamp_(0, 1)
        return self.attack.ask(s.inner)

    def tell(self, s: Any, answer: Answer) -> None:
        if (calibration_index := s.t - self.scouting) < 0:
            super().tell(s, answer)
        elif calibration_index < CALIBRATION_POINT_COUNT:
            s.calibration_losses[:, calibration_index] = answer.L
            s.inner.L = 1 / compute_scale_step(s).double()
        else:
            L = invert_calibration(s.calibration_losses, answer.L, current_index=s.inner.L)
            is_accepted = self.attack.should_accept(L, s.inner.L) & ~answer.refused
            self.attack.apply_acceptance(s.inner, is_accepted, L)
            s.inner.t += 1


def compute_scale_step(s: RulerState) -> Tensor:
    """Return the [N] difference in perturbation scale between adjacent calibration points."""
    return CALIBRATION_RANGE * s.scale / (CALIBRATION_POINT_COUNT - 1)


def invert_calibration(calibration_losses: Tensor, L: Tensor, current_index: Tensor) -> Tensor:
    """Map served losses to fractional indices on the piecewise linear calibration curve.

    Args:
        calibration_losses: [N,CALIBRATION_POINT_COUNT] the curve.
        L: [N] served losses.
        current_index: [N] the index of the current point. Among several solutions, those near it
            are preferred.

    Returns:
        [N] indices, or −CALIBRATION_POINT_COUNT where the curve has no plausible solution.
    """
    slopes = calibration_losses.diff()
    slope_windows = F.pad(slopes.abs(), (3, 3), mode="reflect").unfold(1, 7, 1)
    neighbor_slope = slope_windows.sort().values[..., 2]
    is_continuous = (slopes != 0) & (slopes.abs() <= MAX_SLOPE_RATIO * neighbor_slope)
    segment_offset = (L[:, None] - calibration_losses[:, :-1]) / slopes
    extrapolation = ((segment_offset - 0.5).abs() - 0.5).clamp_min(0)
    indices = segment_offset + torch.arange(slopes.shape[1], device=L.device)
    cost = extrapolation + DISTANCE_PENALTY * (indices - current_index[:, None]).abs()
    is_plausible = (
        is_continuous
        & (extrapolation <= MAX_EXTRAPOLATION)
        & (indices < current_index[:, None] + MAX_INDEX_GAIN)
    )
    min_cost, best_segment = cost.where(is_plausible, torch.inf).min(1, keepdim=True)
    best_index = indices.gather(1, best_segment)
    return best_index.where(min_cost.isfinite(), -CALIBRATION_POINT_COUNT)[:, 0]
