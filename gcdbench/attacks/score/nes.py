"""Natural evolution strategies (NES)."""

from math import ceil
from typing import ClassVar

import torch
from torch import Tensor

from gcdbench.attacks.score.antithetic import AntitheticSamplingAttack, AntitheticState
from gcdbench.attacks.state import State
from gcdbench.settings import Count


class NESState(AntitheticState):
    gradient: Tensor
    """[N,C,H,W] the estimate accumulated from the pairs of the current iteration."""


class NES(AntitheticSamplingAttack):
    """Estimates the gradient from Gaussian antithetic probes, and takes one step per 2q queries.

    Args:
        q: The number of probe pairs per iteration.
        eta: The step size.
        sigma: The standard deviation of the probes.
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Ilyas et al., 2018.
    """

    q: Count = 30

    state_type: ClassVar[type[State]] = NESState

    def get_probe_magnitude(self, input_size: int) -> float:
        return self.sigma

    def count_steps(self, query_count: int) -> int:
        return ceil(query_count / (2 * self.q))

    def start(self, s: NESState) -> None:
        s.x = s.clean
        s.gradient = torch.zeros_like(s.clean)

    def sample_noise(self, s: NESState) -> Tensor:
        return s.rng.normal(*s.clean.shape[1:])

    def compute_probe_direction(self, s: NESState, u: Tensor) -> Tensor:
        return u

    def update_estimate(self, s: NESState, loss_difference: Tensor) -> None:
        s.gradient.addcmul_(loss_difference.float(), s.noise)
        if (s.t + 1) % (2 * self.q) == 0:
            self.take_ascent_step(s, s.gradient)
            s.gradient.zero_()
