"""SignHunter."""

from dataclasses import replace
from functools import cache
from typing import ClassVar, Literal

import torch
from torch import Tensor

from gcdbench.attacks.base import Attack, derive_declaration
from gcdbench.attacks.blocks import get_block_slice
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.random_search import RandomSearch, SearchState
from gcdbench.attacks.state import State


class SignHunterState(SearchState):
    upper_bound: Tensor
    """[N,C,H,W] the point whose signs are all +1."""
    lower_bound: Tensor
    """[N,C,H,W] the point whose signs are all −1."""


class SignHunter(RandomSearch):
    """Flips the perturbation's signs in blocks of decreasing size, and accepts ties.

    Args:
        relative: Compare L − L(clean) as the reference implementation does, with a fresh query of
            the clean image that does not count against the query budget. This matters only against
            a randomized defense, where it weakens the attack.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Al-Dujaili and O'Reilly, 2020.
    """

    norm: Literal["linf"] = "linf"
    relative: bool = False

    state_type: ClassVar[type[State]] = SignHunterState
    needs_clean_scores: ClassVar[bool] = derive_declaration(lambda attack: attack.relative)

    def simplify_for_deterministic_oracle(self) -> Attack:
        return self.model_copy(update={"relative": False})

    def adapt_to_paper_protocol(self) -> Attack:
        return self.model_copy(update={"relative": True})

    def compute_loss(self, answer: Answer) -> Tensor:
        if answer.clean_scores is None:
            return answer.L
        clean_answer = replace(answer, scores=answer.clean_scores)
        return answer.L - clean_answer.L.masked_fill(clean_answer.refused, 0)

    def first(self, s: SignHunterState) -> Tensor:
        s.upper_bound = (s.clean + self.eps).clamp(0, 1)
        s.lower_bound = (s.clean - self.eps).clamp(0, 1)
        return s.upper_bound

    def propose(self, s: SignHunterState) -> Tensor:
        indices = _get_channels_last_indices(s.x.shape[1:], s.x.device)
        block_indices = indices[get_block_slice(len(indices), s.t - 1)]
        x, upper_bound, lower_bound = (
            tensor.flatten(1)[:, block_indices] for tensor in (s.x, s.upper_bound, s.lower_bound)
        )
        flipped_block = torch.where(x == upper_bound, lower_bound, upper_bound)
        return s.x.flatten(1).index_copy(1, block_indices, flipped_block).view_as(s.x)

    def should_accept(self, proposal_loss: Tensor, current_loss: Tensor) -> Tensor:
        return proposal_loss >= current_loss


@cache
def _get_channels_last_indices(shape: torch.Size, device: torch.device) -> Tensor:
    """Return the flat indices of a [C,H,W] image, listed in [H,W,C] order."""
    return torch.arange(shape.numel(), device=device).view(shape).permute(1, 2, 0).flatten()
