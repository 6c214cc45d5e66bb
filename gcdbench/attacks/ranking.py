"""Rewards from the rank of a loss among the recent ones."""

import torch
from torch import Tensor

from gcdbench.attacks.losses import REFUSED_LOSS, Answer
from gcdbench.attacks.state import State

RANK_WINDOW_SIZE = 8  # the number of recent losses among which a new loss is ranked


class RankingState(State):
    recent_losses: Tensor
    """[N,RANK_WINDOW_SIZE] the latest losses, padded with `REFUSED_LOSS`."""

    def clear_recent_losses(self) -> None:
        shape = len(self.clean), RANK_WINDOW_SIZE
        self.recent_losses = self.clean.new_full(shape, REFUSED_LOSS, dtype=torch.float64)

    def rank_loss(self, answer: Answer) -> Tensor:
        """Record the loss, and return its [N] centered rank, with a standard deviation near 1.

        The rank is invariant to increasing maps of the loss.
        """
        L, losses = answer.L[:, None], self.recent_losses
        valid_mask = losses > REFUSED_LOSS
        rank = ((L - losses).sign() * valid_mask).sum(1) / valid_mask.sum(1).clamp_min(1)
        self.recent_losses = torch.where(
            answer.refused[:, None], losses, torch.cat([L, losses[:, :-1]], 1)
        )
        return 3**0.5 * rank
