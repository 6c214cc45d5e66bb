"""Blinded: gradient estimation through augmented queries, against stateful defenses."""

from functools import partial
from itertools import chain, count
from math import cos, exp, sin, sqrt
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.attacks.base import Requirement
from gcdbench.attacks.evasion.gate_simulator import GateSimulator, normalize_rms
from gcdbench.attacks.generator import OneImageAttack, Queries
from gcdbench.attacks.state import State
from gcdbench.settings import Count, Positive

FINE_GRID_SIZE, COARSE_GRID_SIZE, LIGHTING_GRID_SIZE = 24, 8, 4  # cells per side
STRENGTH_GROWTH, STRENGTH_DECAY = 1.08, 0.98  # after a rejected and an accepted query
MAX_STRENGTH = 8.0
MAX_SAMPLING_ATTEMPTS = 4


class BlindedState(State):
    simulator: GateSimulator
    theta: Tensor
    """[1,C,H,W] the learned perturbation, in units of `eps`."""
    augmentation_strength: float = 1.0
    """The magnitude of the augmentation, from 1 to `MAX_STRENGTH`."""
    pair_separation: float = 1.0
    """Controls the distance between the two points of a pair; from 1 to `MAX_STRENGTH`."""
    pair_count: int = 0
    variance: float = 0.0


class Blinded(OneImageAttack):
    """Estimates the gradient on augmented copies of the image, and rarely submits a candidate.

    Both points of an antithetic pair get the same augmentation, so their loss difference is due to
    the probe. The attack simulates the gates that need no model, and perturbs each pair by gradient
    descent until they would accept it. Rejections by the other gates increase the strength of the
    augmentation.

    Args:
        finals: The query counts at which the unaugmented candidate is submitted. After the last, it
            is submitted at each multiple of the last.
        rate: The learning rate per pair.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    norm: Literal["linf"] = "linf"
    finals: Annotated[tuple[Count, ...], Field(min_length=1)] = (290, 990)
    rate: Positive = 0.1

    needs: ClassVar[Requirement] = "refusals"
    probes_outside: ClassVar[bool] = True

    def search(self, state: State) -> Queries[None]:
        simulator = GateSimulator(state.briefing.gates, state.clean)
        s = BlindedState(**vars(state), simulator=simulator, theta=torch.zeros_like(state.clean))
        for submission_step in chain(self.finals, count(2 * self.finals[-1], self.finals[-1])):
            while state.t < submission_step:
                yield from self._estimate_gradient(s)
            project_point = partial(self.threat.project, s.clean)
            candidate = simulator.perturb_to_evade_gates(
                self._build_candidate(s), s.clean[:0], project_point
            )
            yield from _query_loss(s, candidate)

    def _build_candidate(self, s: BlindedState) -> Tensor:
        direction = 2.5 * normalize_rms(s.theta)
        return s.clean.add(direction.clamp_(-1, 1), alpha=self.eps).clamp_(0, 1)

    def _estimate_gradient(self, s: BlindedState) -> Queries[None]:
        u, pair = self._sample_pair(s)
        first_loss = yield from _query_loss(s, pair[:1])
        s.augmentation_strength = _adapt_strength(s.augmentation_strength, first_loss is None)
        if first_loss is None:
            return
        second_loss = yield from _query_loss(s, pair[1:])
        s.pair_separation = _adapt_strength(s.pair_separation, second_loss is None)
        if second_loss is None:
            return
        loss_difference, s.pair_count = first_loss - second_loss, s.pair_count + 1
        s.variance += max(0.05, 1 / s.pair_count) * (loss_difference**2 - s.variance)
        if s.variance:
            step_size = self.rate * loss_difference / sqrt(s.variance)
            s.theta = s.theta.add(u, alpha=step_size).clamp_(-3, 3)

    def _sample_pair(self, s: BlindedState) -> tuple[Tensor, Tensor]:
        """Return a [1,C,H,W] direction and its [2,C,H,W] pair of augmented probes."""
        center, candidate = s.clean + self.eps * s.theta.clamp(-1, 1), self._build_candidate(s)
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            u = _sample_smooth_noise(s, FINE_GRID_SIZE)
            u = u + (s.pair_separation - 1) * _sample_smooth_noise(s, COARSE_GRID_SIZE)
            probes = center + self.eps * torch.cat([u, -u])
            pair = _augment_points(s, probes, s.augmentation_strength).clamp_(0, 1)
            if s.simulator.would_accept(pair, candidate):
                return normalize_rms(u), pair
            if not s.simulator.would_accept_pair(pair):
                s.pair_separation = _adapt_strength(s.pair_separation, True)
        return normalize_rms(u), s.simulator.perturb_to_evade_gates(
            pair, candidate, lambda x: x.clamp(0, 1)
        )


def _query_loss(s: BlindedState, point: Tensor) -> Queries[float | None]:
    """Record and query `point`. Return its loss, or None if the query is rejected."""
    s.simulator.record_query(point)
    answer = yield point
    return None if answer.refused else float(answer.L)


def _adapt_strength(strength: float, is_rejected: bool) -> float:
    factor = STRENGTH_GROWTH if is_rejected else STRENGTH_DECAY
    return min(MAX_STRENGTH, max(1, strength * factor))


def _sample_smooth_noise(s: State, grid_size: int) -> Tensor:
    """Sample [1,C,H,W] smooth noise of about unit magnitude, correlated across channels."""
    noise = s.rng.normal(s.clean.shape[1] + 1, grid_size, grid_size)
    return F.interpolate(noise[:, :1] + noise[:, 1:], s.clean.shape[2:], mode="bilinear")


def _augment_points(s: State, points: Tensor, strength: float) -> Tensor:
    """Apply one random flip, shift, rotation, scale, color mix and lighting to all `points`."""
    channel_count, excess_strength = points.shape[1], strength - 1
    flip_sign, shift_x, shift_y, angle, scale = (2 * s.rng.uniform(5)[0] - 1).tolist()
    flip_sign, max_shift = (1 if flip_sign < 0 else -1), 0.25 + 0.04 * excess_strength
    angle, scale = 0.08 * strength * angle, exp(0.08 * sqrt(strength) * scale)
    scaled_cos, scaled_sin = scale * cos(angle), scale * sin(angle)
    affine_matrix = points.new_tensor(
        [
            [flip_sign * scaled_cos, -scaled_sin, max_shift * shift_x],
            [flip_sign * scaled_sin, scaled_cos, max_shift * shift_y],
        ]
    )
    grid = F.affine_grid(affine_matrix[None], [1, *points.shape[1:]], align_corners=False)
    planes = points.flatten(0, 1)[None]
    warped_points = F.grid_sample(planes, grid, "bicubic", "reflection", False).view_as(points)
    color_matrix = 0.05 * excess_strength * s.rng.normal(channel_count, channel_count)[0]
    color_shift = torch.einsum("dc,nchw->ndhw", color_matrix, warped_points - warped_points.mean())
    return (
        warped_points + color_shift + 0.015 * strength * _sample_smooth_noise(s, LIGHTING_GRID_SIZE)
    )
