"""Simple Black-box Attack (SimBA)."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from gcdbench.attacks.random_search import RandomSearch, SearchState
from gcdbench.attacks.state import State
from gcdbench.settings import NonNegative, Positive


class SimBAState(SearchState):
    order: Tensor
    """[N,d] a random permutation of the coordinates."""
    attempt_index: Tensor
    """[N,1] 2i for the negative step along coordinate `order[i]`, 2i + 1 for the positive step."""


class SimBA(RandomSearch):
    """Coordinate search that tries a negative step, then a positive one, along each coordinate.

    Args:
        eta: The step size along a coordinate.
        norm: Only "l2" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Guo et al., 2019.
    """

    norm: Literal["l2"] = "l2"
    eps: NonNegative = 1.0
    eta: Positive = 0.2

    state_type: ClassVar[type[State]] = SimBAState

    def get_probe_magnitude(self, input_size: int) -> float:
        return self.eta

    def first(self, s: SimBAState) -> Tensor:
        s.order = s.rng.uniform(s.clean[0].numel()).argsort(dim=1, stable=True)
        s.attempt_index = torch.zeros_like(s.order[:, :1])
        return s.clean

    def propose(self, s: SimBAState) -> Tensor:
        coordinate = s.order.gather(1, s.attempt_index // 2 % s.order.shape[1])
        step = torch.where(s.attempt_index % 2 == 0, -self.eta, self.eta)
        candidate = s.x.flatten(1).scatter_add(1, coordinate, step)
        return self.threat.project(s.clean, candidate.view_as(s.x))

    def apply_acceptance(self, s: SimBAState, accepted: Tensor, L: Tensor) -> None:
        super().apply_acceptance(s, accepted, L)
        if s.t:
            s.attempt_index = (
                torch.where(accepted[:, None], s.attempt_index | 1, s.attempt_index) + 1
            )
