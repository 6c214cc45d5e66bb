"""HopSkipJumpAttack."""

from functools import partial
from itertools import count
from math import sqrt

import torch
from torch import Tensor

from gcdbench.attacks.decision.boundary import (
    BoundaryAttack,
    bisect_boundary,
    find_adversarial_noise,
    query_is_adversarial,
)
from gcdbench.attacks.generator import Queries
from gcdbench.attacks.state import State
from gcdbench.attacks.threat import normalize_l2
from gcdbench.settings import Count

MAX_PROBE_COUNT, MAX_BACKTRACK_STEPS = 10_000, 30


class HopSkipJump(BoundaryAttack):
    """Alternates between projecting onto the decision boundary and stepping along its normal.

    The normal is a Monte Carlo estimate from labels. Untargeted only.

    Args:
        probes: The number of probes in the first estimate. Iteration t uses √t times as many.
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Chen, Jordan and Wainwright, 2020.
    """

    probes: Count = 100

    def get_probe_magnitude(self, input_size: int) -> float:
        return self.eps / input_size**1.5

    def search(self, s: State) -> Queries[None]:
        noise = yield from find_adversarial_noise(s)
        noise_weight = yield from bisect_boundary(partial(s.clean.lerp, noise), 1, 1e-3)
        point = s.clean.lerp(noise, noise_weight)
        for step in count(1):
            boundary_point = yield from self._project_to_boundary(s, point)
            probe_radius = 0.1 if step == 1 else self._compute_distance(s, point) / s.clean.numel()
            probe_count = min(int(self.probes * sqrt(step)), MAX_PROBE_COUNT)
            normal = yield from self._estimate_normal(s, boundary_point, probe_radius, probe_count)
            distance = self._compute_distance(s, boundary_point)
            point = yield from backtrack_step(boundary_point, normal * distance / sqrt(step))

    def _project_to_boundary(self, s: State, point: Tensor) -> Queries[Tensor]:
        """Return the closest adversarial point on the path from `point` to the clean image."""
        perturbation, input_size = point - s.clean, s.clean.numel()

        def interpolate_point(path_position: float) -> Tensor:
            if self.norm == "l2":
                return s.clean + path_position * perturbation
            return s.clean + perturbation.clamp(-path_position, path_position)

        upper_bound = 1 if self.norm == "l2" else self._compute_distance(s, point)
        tolerance = input_size**-1.5 if self.norm == "l2" else upper_bound / input_size**2
        boundary_position = yield from bisect_boundary(interpolate_point, upper_bound, tolerance)
        return interpolate_point(boundary_position)

    def _estimate_normal(
        self, s: State, boundary_point: Tensor, probe_radius: float, probe_count: int
    ) -> Queries[Tensor]:
        """Estimate the normal toward the adversarial side, with length 1 in the attack's norm."""
        shape, decision_sum = s.clean.shape[1:], 0
        offset_sum = torch.zeros_like(boundary_point)
        signed_offset_sum = torch.zeros_like(boundary_point)
        for _ in range(probe_count):
            u = s.rng.normal(*shape) if self.norm == "l2" else 2 * s.rng.uniform(*shape) - 1
            probe = boundary_point.add(normalize_l2(u), alpha=probe_radius).clamp_(0, 1)
            decision = 1 if (yield from query_is_adversarial(probe)) else -1
            offset = probe - boundary_point
            decision_sum += decision
            offset_sum += offset
            signed_offset_sum.add_(offset, alpha=decision)
        normal = signed_offset_sum
        if abs(decision_sum) < probe_count:
            normal = normal - decision_sum / probe_count * offset_sum
        return normalize_l2(normal) if self.norm == "l2" else normal.sign()

    def _compute_distance(self, s: State, point: Tensor) -> float:
        return float(self.threat.distance(s.clean, point))


def backtrack_step(boundary_point: Tensor, step: Tensor) -> Queries[Tensor]:
    """Halve `step` until its end point is adversarial. Return that point, or `boundary_point`."""
    for backtrack_index in range(MAX_BACKTRACK_STEPS + 1):
        point = (boundary_point + step / 2**backtrack_index).clamp_(0, 1)
        if (yield from query_is_adversarial(point)):
            return point
    return boundary_point
