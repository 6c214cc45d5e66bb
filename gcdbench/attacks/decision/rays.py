"""Ray search (RayS)."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.blocks import get_block_mask
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State, expand_per_image

RADIUS_TOLERANCE = 1e-3


class RaySState(State):
    signs: Tensor
    """[N,C,H,W] the best direction."""
    block_index: Tensor
    """[N] the index of the block under test."""
    candidate_signs: Tensor
    """[N,C,H,W] `signs` with that block flipped."""
    high: Tensor
    """[N] the smallest radius that is known to be adversarial."""
    is_bisecting: Tensor
    """[N] whether a binary search on [low, high] is in progress."""
    low: Tensor
    radius: Tensor
    """[N] the radius of the last query."""


class RayS(NormAttack):
    """Flips blocks of a sign direction, and bisects the radius whenever a flip is adversarial.

    Untargeted only.

    Args:
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Chen and Gu, 2020.
    """

    norm: Literal["linf"] = "linf"

    state_type: ClassVar[type[State]] = RaySState
    can_target: ClassVar[bool] = False
    uses_loss: ClassVar[bool] = False
    labels_only: ClassVar[bool] = True
    probes_outside: ClassVar[bool] = True

    def start(self, s: RaySState) -> None:
        s.signs = torch.ones_like(s.clean)
        s.high = s.clean.new_ones(len(s.clean))
        s.low = torch.zeros_like(s.high)
        s.block_index = torch.zeros_like(s.high, dtype=torch.long)
        s.is_bisecting = torch.zeros_like(s.high, dtype=torch.bool)

    def ask(self, s: RaySState) -> Tensor:
        block_mask = get_block_mask(s.signs[0].numel(), s.block_index).view_as(s.signs)
        s.candidate_signs = torch.where(block_mask, -s.signs, s.signs)
        s.radius = torch.where(s.is_bisecting, (s.low + s.high) / 2, s.high)
        return s.clean.addcmul(expand_per_image(s.radius), s.candidate_signs).clamp_(0, 1)

    def tell(self, s: RaySState, answer: Answer) -> None:
        is_adversarial = answer.fooled
        s.high = torch.where(is_adversarial, s.radius, s.high)
        s.low = torch.where(s.is_bisecting, torch.where(is_adversarial, s.low, s.radius), 0)
        is_improvement = s.is_bisecting | is_adversarial
        has_converged = s.high - s.low < RADIUS_TOLERANCE
        s.signs = torch.where(
            expand_per_image(is_improvement & has_converged), s.candidate_signs, s.signs
        )
        s.is_bisecting = is_improvement & ~has_converged
        s.block_index = s.block_index + ~s.is_bisecting
