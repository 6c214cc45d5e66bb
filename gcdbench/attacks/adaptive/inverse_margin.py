"""InverseMargin: an adaptive attack on defenses that serve a discontinuous map of the margin."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.decision.on_labels import OnLabels, OnLabelsState
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.settings import Count

BISECTION_STEPS, CALIBRATION_POINT_COUNT = 9, 108
SCALE_GROWTH = 1.15  # a further factor in each step before the first adversarial label
MAX_SLOPE_RATIO = 1.3  # a segment is on one branch if its slope is this close to a neighbor's
MAX_EXTRAPOLATION = 0.02  # the distance by which a segment may be extended


class InverseMarginState(OnLabelsState):
    correct_scale: Tensor
    """[N] the largest scale of the perturbation `inner.x` that is known not to be adversarial."""
    adversarial_scale: Tensor
    """[N] the smallest scale that is known to be adversarial."""
    calibration_losses: Tensor
    """[N,CALIBRATION_POINT_COUNT] served losses, from the boundary towards the clean image."""


class InverseMargin(OnLabels):
    """Tabulates the distance to the decision boundary as a function of the served loss.

    A decision-based phase finds a ray that crosses the boundary. The attack records the served loss
    along it, most densely near the boundary, and restarts its search on the inverse of that table.
    `Ruler` interpolates between neighbors on the ray, so it needs a loss that is continuous between
    them. This interpolates between neighbors in the served loss, so the map may switch branches
    arbitrarily often, or at random, if it is injective.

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

    scouting: Count = 20

    state_type: ClassVar[type[State]] = InverseMarginState
    uses_loss: ClassVar[bool] = True
    labels_only: ClassVar[bool] = False

    def start(self, s: Any) -> None:
        super().start(s)
        s.correct_scale, s.adversarial_scale = torch.zeros_like(s.scale), s.scale.clone()
        s.calibration_losses = s.inner.L.new_zeros(len(s.clean), CALIBRATION_POINT_COUNT)

    def ask(self, s: Any) -> Tensor:
        if s.t < self.scouting:
            return super().ask(s)
        if (index := s.t - self.scouting - BISECTION_STEPS) >= CALIBRATION_POINT_COUNT:
            return self.attack.ask(s.inner)
        scale = (
            (s.correct_scale + s.adversarial_scale) / 2
            if index < 0
            else s.correct_scale * (1 - compute_distance(index))
        )
        return s.clean.lerp(s.inner.x, expand_per_image(scale)).clamp_(0, 1)

    def tell(self, s: Any, answer: Answer) -> None:
        if s.t < self.scouting:
            is_accepted = answer.fooled | ~s.has_found_boundary
            s.adversarial_scale = s.scale.where(is_accepted, s.adversarial_scale)
            super().tell(s, answer)
            s.scale = s.scale.where(s.has_found_boundary, SCALE_GROWTH * s.scale)
        elif (index := s.t - self.scouting - BISECTION_STEPS) < 0:
            scale = (s.correct_scale + s.adversarial_scale) / 2
            s.adversarial_scale = scale.where(answer.fooled, s.adversarial_scale)
            s.correct_scale = scale.where(~answer.fooled, s.correct_scale)
        elif index < CALIBRATION_POINT_COUNT:
            s.calibration_losses[:, index] = answer.L
            s.inner.t, s.inner.L = 1, torch.full_like(s.inner.L, -torch.inf)
        else:
            L = -estimate_distance(s.calibration_losses, answer.L)
            # Outside the table the search is a random walk, which no local optimum can trap.
            is_accepted = self.attack.should_accept(L, s.inner.L) | s.inner.L.isinf()
            self.attack.apply_acceptance(s.inner, is_accepted & ~answer.refused, L)
            s.inner.t += 1


def compute_distance(index: Any) -> Any:
    """Return a calibration point's distance from the boundary. The clean image's is 1."""
    return (index / (CALIBRATION_POINT_COUNT - 1)) ** 1.5


def estimate_distance(calibration_losses: Tensor, L: Tensor) -> Tensor:
    """Map served losses to distances, on the table's segments that lie on one branch.

    Between two branches it takes the larger of their extrapolations. That is exact at a fold, and
    at a jump it never lets the search accept a point that only seems near the boundary.

    Args:
        calibration_losses: [N,CALIBRATION_POINT_COUNT] the table.
        L: [N] served losses.

    Returns:
        [N] distances from the boundary, or infinity where the table does not determine one.
    """
    losses, indices = calibration_losses.sort(dim=1, stable=True)
    distances = compute_distance(indices.double())
    slopes = distances.diff() / losses.diff()
    slope_ratios = slopes[:, 1:] / slopes[:, :-1]
    is_collinear = (slope_ratios > 1 / MAX_SLOPE_RATIO) & (slope_ratios < MAX_SLOPE_RATIO)
    is_on_branch = F.pad(is_collinear, (1, 0)) | F.pad(is_collinear, (0, 1))
    offsets = L[:, None] - losses[:, :-1]
    estimates = distances[:, :-1] + offsets * slopes
    is_below, is_above = is_on_branch & (offsets >= 0), is_on_branch & (L[:, None] <= losses[:, 1:])
    segments = torch.arange(slopes.shape[1], device=L.device)
    lower_segment = (segments * is_below).amax(1, keepdim=True)
    upper_segment = segments.where(is_above, slopes.shape[1] - 1).amin(1, keepdim=True)
    upper_segment = upper_segment.where(is_above.any(1, keepdim=True), lower_segment)
    neighbors = torch.cat([lower_segment, upper_segment], 1)
    distance = estimates.gather(1, neighbors).amax(1)
    gaps = (-offsets).maximum(L[:, None] - losses[:, 1:]).clamp_min(0)
    extrapolation = (gaps * slopes.abs()).gather(1, neighbors).amax(1)
    is_known = is_below.any(1) & (extrapolation <= MAX_EXTRAPOLATION)
    return distance.where(is_known, torch.inf)
