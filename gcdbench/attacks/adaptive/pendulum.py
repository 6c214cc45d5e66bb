"""Pendulum: an adaptive attack on defenses that reverse the slope of the loss."""

from typing import ClassVar

import torch
from torch import Tensor

from gcdbench.attacks.losses import Answer
from gcdbench.attacks.random_search import RandomSearch, SearchState
from gcdbench.attacks.state import State
from gcdbench.attacks.wrapper import Wrapper, WrapperState
from gcdbench.settings import Count


class PendulumState(WrapperState):
    inner: SearchState
    direction: Tensor
    """[N] ρ: +1 while maximizing the loss, −1 while minimizing it."""
    failure_count: Tensor
    """[N] the number of consecutive proposals without an improvement."""


class Pendulum(Wrapper):
    """Switches a random search between maximizing and minimizing the loss when it stalls.

    Args:
        attack: The wrapped random search.
        k: The direction reverses after more than `k` consecutive proposals without an improvement.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Dashtbani et al., 2026.
    """

    attack: RandomSearch
    k: Count = 10

    state_type: ClassVar[type[State]] = PendulumState

    def start(self, s: PendulumState) -> None:
        super().start(s)
        s.direction, s.failure_count = torch.ones_like(s.inner.L), torch.zeros_like(s.inner.L)

    def tell(self, s: PendulumState, answer: Answer) -> None:
        L, is_answered = self.attack.compute_loss(answer), ~answer.refused
        loss_change = torch.where(is_answered, L - s.inner.L, 0)
        failure_count = torch.where(s.direction * loss_change > 0, 0, s.failure_count + is_answered)
        should_reverse = failure_count > self.k
        s.direction = torch.where(should_reverse, -s.direction, s.direction)
        s.failure_count = torch.where(should_reverse, 0, failure_count)
        self.attack.apply_acceptance(s.inner, s.direction * loss_change > 0, L)
        s.inner.t += 1
