"""Curvature-aware Geometric Black-box Attack (CGBA)."""

from itertools import count
from math import cos, pi, sin, sqrt
from typing import Literal

import torch
from torch import Tensor

from gcdbench.attacks.dct import invert_dct
from gcdbench.attacks.decision.boundary import BoundaryAttack, bisect_boundary, query_is_adversarial
from gcdbench.attacks.generator import Queries
from gcdbench.attacks.state import State
from gcdbench.attacks.threat import compute_l2_norm, normalize_l2
from gcdbench.settings import Count, NonNegative, Positive

# The authors' lengths are in units of ImageNet's standard deviation; these are in pixel units.
PIXEL_STD = 0.225
NOISE_STD_STEP = 0.02 * PIXEL_STD
BISECTION_GAP = 1e-4 * PIXEL_STD  # the l2 distance between the ends of the final interval
MAX_ANGLE_TRIALS = 40


class CGBA(BoundaryAttack):
    """Estimates the decision boundary's normal, then searches for the boundary on a semicircle.

    The semicircle joins the clean image to the current boundary point, so each of its points is
    closer to the clean image than that point. Untargeted only.

    Args:
        probes: The number of probes in the first estimate. Round t uses √t times as many.
        sigma: The standard deviation of a probe's DCT coefficients, in pixel units.
        frequency_divisor: The probes span the lowest 1/`frequency_divisor` of the DCT frequencies
            of each axis.
        norm: Only "l2" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Reza et al., 2023, https://arxiv.org/abs/2308.03163.
    """

    norm: Literal["l2"] = "l2"
    eps: NonNegative = 1.0
    probes: Count = 30
    sigma: Positive = 4.5e-5  # 0.0002 * PIXEL_STD
    frequency_divisor: Count = 4

    def get_probe_magnitude(self, input_size: int) -> float:
        return self.sigma / self.frequency_divisor

    def search(self, s: State) -> Queries[None]:
        boundary_point = yield from find_boundary_point(s)
        for round_number in count(1):
            probe_count = int(self.probes * sqrt(round_number))
            normal = yield from self._estimate_normal(s, boundary_point, probe_count)
            boundary_point = yield from search_semicircle(s.clean, boundary_point, normal)

    def _estimate_normal(
        self, s: State, boundary_point: Tensor, probe_count: int
    ) -> Queries[Tensor]:
        """Return an unnormalized [1,C,H,W] estimate, which points to the adversarial side."""
        channel_count, height, width = s.clean.shape[1:]
        frequency_counts = [max(1, size // self.frequency_divisor) for size in (height, width)]
        normal = torch.zeros_like(boundary_point)
        for _ in range(probe_count):
            direction = invert_dct(s.rng.normal(channel_count, *frequency_counts), height, width)
            probe = boundary_point.add(direction, alpha=self.sigma)
            normal.add_(direction, alpha=1 if (yield from query_is_adversarial(probe)) else -1)
        return normal


def find_boundary_point(s: State) -> Queries[Tensor]:
    """Add Gaussian noise of increasing scale until it is adversarial, then bisect its weight."""
    for trial_number in count(1):
        noise = NOISE_STD_STEP * trial_number * s.rng.normal(*s.clean.shape[1:])
        noisy_point = (s.clean + noise).clamp_(0, 1)
        if (yield from query_is_adversarial(noisy_point)):
            break
    distance = max(float(compute_l2_norm(noisy_point - s.clean)), BISECTION_GAP)
    weight = yield from bisect_boundary(
        lambda weight: s.clean.lerp(noisy_point, weight), 1, BISECTION_GAP / distance
    )
    return s.clean.lerp(noisy_point, weight)


def search_semicircle(clean: Tensor, boundary_point: Tensor, normal: Tensor) -> Queries[Tensor]:
    """Return the boundary point on the semicircle from `boundary_point` to `clean`.

    The semicircle lies in the plane that contains `normal`. All tensors are [1,C,H,W].
    """
    diameter = boundary_point - clean
    distance = max(float(compute_l2_norm(diameter)), BISECTION_GAP)
    v = diameter / distance
    w = normalize_l2(normal - (normal * v).sum() * v)

    def build_point(angle: float) -> Tensor:
        offset = distance * cos(angle) * (cos(angle) * v + sin(angle) * w)
        return (clean + offset).clamp_(0, 1)

    for trial_number in range(1, MAX_ANGLE_TRIALS + 1):
        max_angle = pi / 2 * (1 - 2**-trial_number)
        if not (yield from query_is_adversarial(build_point(max_angle))):
            break
    else:
        return boundary_point
    angle_decrease = yield from bisect_boundary(
        lambda decrease: build_point(max_angle - decrease), max_angle, BISECTION_GAP / distance
    )
    return build_point(max_angle - angle_decrease)
