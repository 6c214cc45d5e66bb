"""The base class of random search attacks."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State, expand_per_image


class SearchState(State):
    """The state of a `RandomSearch`."""

    x: Tensor
    """[N,C,H,W] the current point."""
    L: Tensor
    """[N] the loss that was served when `x` was accepted."""
    proposal: Tensor
    """[N,C,H,W] the last point queried."""


class RandomSearch(NormAttack):
    """Greedy random search: moves to each proposal that increases the loss.

    Subclasses implement `first` and `propose`. A rejected query is never accepted.

    Args:
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.
    """

    state_type: ClassVar[type[State]] = SearchState
    holds_queried_point: ClassVar[bool] = True

    @abstractmethod
    def first(self, s: Any) -> Tensor:
        """Create the initial point.

        Args:
            s: The state of the batch, without `x` and `L`.

        Returns:
            [N,C,H,W] points in the ε-ball around `s.clean`.
        """

    @abstractmethod
    def propose(self, s: Any) -> Tensor:
        """Sample a candidate near the current point `s.x`.

        Args:
            s: The state of the batch.

        Returns:
            A new [N,C,H,W] tensor of points in the ε-ball. `s.x` must not be modified.
        """

    def compute_loss(self, answer: Answer) -> Tensor:
        """Compute the loss that the search compares.

        Args:
            answer: The response to the points of the last `ask`.

        Returns:
            [N] float64 losses.
        """
        return answer.L

    def should_accept(self, proposal_loss: Tensor, current_loss: Tensor) -> Tensor:
        """Apply the acceptance criterion, by default a strict increase.

        Args:
            proposal_loss: [N] losses of the proposals.
            current_loss: [N] losses of the current points.

        Returns:
            [N] whether each proposal replaces the current point.
        """
        return proposal_loss > current_loss

    def get_current_point(self, s: SearchState) -> Tensor:
        return s.x

    def start(self, s: SearchState) -> None:
        s.x = self.first(s)
        s.L = s.x.new_full((len(s.x),), -torch.inf, dtype=torch.float64)

    def ask(self, s: SearchState) -> Tensor:
        s.proposal = self.propose(s) if s.t else s.x
        return s.proposal

    def tell(self, s: SearchState, answer: Answer) -> None:
        L = self.compute_loss(answer)
        self.apply_acceptance(s, self.should_accept(L, s.L) & ~answer.refused, L)

    def apply_acceptance(self, s: Any, accepted: Tensor, L: Tensor) -> None:
        """Move to the accepted proposals. Wrappers call this with their own criterion.

        Args:
            s: The state of the batch.
            accepted: [N] whether each proposal is accepted.
            L: [N] losses of the proposals.
        """
        s.x = torch.where(expand_per_image(accepted), s.proposal, s.x)
        s.L = torch.where(accepted, L, s.L)
